"""Compiled code is found on a read-only host, and is never stale or broken."""

import os
import pickle
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numba
import pytest

import sglang_ep
from sglang_ep.balancing.warm_up import warm_up_ahead
from support.read_only import can_mount_read_only, mount_read_only

SCRIPT = """
from sglang_ep import plan_step
from sglang_ep.planning.checks import _copy_within as compiled, whole_matrix
assert whole_matrix("counts", [[1]], "", 0).tolist() == [[1]]
print("loaded" if compiled.stats.cache_hits else "compiled")
"""


@pytest.fixture
def package(tmp_path):
    warm_up_ahead()
    source, target = Path(sglang_ep.__file__).parent, tmp_path / "sglang_ep"
    # Most of the package's size is compiled code that the script does not load.
    shutil.copytree(source, target, copy_function=shutil.copy, ignore=shutil.ignore_patterns("*.nb?", "*.pyc"))
    for file in source.glob("planning/__pycache__/checks.*.nb?"):
        shutil.copy(file, target / "planning/__pycache__")
    return target


def run(package, read_only=False, **variables):
    if read_only and not can_mount_read_only(package.parent):
        pytest.skip("This user may not mount")
    env = {"PYTHONPATH": str(package.parent), "HOME": str(package.parent), "PATH": os.environ["PATH"]} | variables
    prepare = partial(mount_read_only, package.parent) if read_only else None
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=env, preexec_fn=prepare, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip(), done.stderr


def test_a_read_only_host_loads_what_is_there_and_compiles_what_is_not(package):
    assert run(package, read_only=True) == ("loaded", "")
    shutil.rmtree(package / "planning/__pycache__")
    outcome, warning = run(package, read_only=True)
    assert (outcome, "NUMBA_CACHE_DIR" in warning) == ("compiled", True)


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_truncated_file_is_rebuilt(package, suffix):
    for file in package.glob(f"planning/__pycache__/checks.*.{suffix}"):
        file.write_bytes(file.read_bytes()[:100])
    assert [run(package)[0] for _ in range(2)] == ["compiled", "loaded"]


def test_what_a_read_only_install_lacks_is_kept_in_the_home_folder(package, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    assert run(package, read_only=True, HOME=str(home)) == ("loaded", "")
    with (package / "planning/checks.py").open("a") as file:
        file.write("# changed\n")
    assert [run(package, read_only=True, HOME=str(home)) for _ in range(2)] == [("compiled", ""), ("loaded", "")]


def test_an_older_versions_index_is_not_opened(package):
    """An index has the classes of its function's arguments, which an upgrade may have moved."""
    for file in package.glob("planning/__pycache__/checks.*.nbi"):
        file.write_bytes(pickle.dumps(numba.__version__) + b"csglang_ep.moved\nArguments\n.")
    with (package / "planning/checks.py").open("a") as file:
        file.write("# changed\n")
    assert run(package) == ("compiled", "")


def test_a_change_in_an_imported_file_is_noticed(package):
    with (package / "planning/split.py").open("a") as file:
        file.write("# changed\n")
    assert run(package)[0] == "compiled"
