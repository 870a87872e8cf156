"""SGLang's `compile_deep_gemm`, with plugins loaded: by itself it would reject our flags."""

import runpy
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from sglang_ep.cli.terminal import CommandError


def run(flags: Sequence[str]) -> None:
    if not find_spec("sglang"):
        raise CommandError("compile-deep-gemm needs SGLang: install the `serve` extra")
    from sglang.srt.plugins import load_plugins

    sys.argv[1:] = flags
    load_plugins()
    # As the main module, since the server that it spawns looks for a function there.
    runpy.run_module("sglang.compile_deep_gemm", run_name="__main__", alter_sys=True)
