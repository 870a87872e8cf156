"""Run a function with Triton's interpreter on. That takes a new process: Triton chooses when it is imported."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import cloudpickle


def interpreted(function: Callable[..., Any], *args: Any) -> Any:
    """Any ranks that the function starts have the interpreter on too."""
    environment = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    with TemporaryDirectory() as folder:
        file = Path(folder) / "work"
        file.write_bytes(cloudpickle.dumps((function, args)))
        subprocess.run([sys.executable, "-m", __name__, file], env=environment, check=True)
        return cloudpickle.loads(file.read_bytes())


if __name__ == "__main__":
    work = Path(sys.argv[1])
    called, arguments = cloudpickle.loads(work.read_bytes())
    work.write_bytes(cloudpickle.dumps(called(*arguments)))
