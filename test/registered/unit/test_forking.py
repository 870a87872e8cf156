"""How the launcher starts its children, and the OpenMP state that ranks need."""

import json
import subprocess
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import pytest

from sglang_ep.cpu import processes

# A forked child sees what its parent added to `inherited`, and a spawned one imports the file anew.
PARENT = """
import ctypes, json, multiprocessing, os, signal, threading
from sglang_ep.cpu.processes import ForkedIfSafe

inherited = []

def report(name):
    state = {"forked": bool(inherited), "starts_by": multiprocessing.get_start_method()}
    state["handles_quit"] = signal.getsignal(signal.SIGQUIT) != signal.SIG_DFL
    if inherited:
        signal.alarm(120)
        state["sum"] = torch.ones(2**20).sum().item()
        from sglang_ep.cpu.cores import pin
        pin(os.sched_getaffinity(0), threads=2)
        state["openmp_levels"] = ctypes.CDLL(None).omp_get_max_active_levels()
    print(json.dumps({name: state}), flush=True)

def start(name):
    child = ForkedIfSafe(target=report, args=(name,))
    child.start()
    child.join()

if __name__ == "__main__":
    import torch
    torch.set_num_threads(2)
    inherited.append(torch.ones(2**20).sum())
    signal.signal(signal.SIGQUIT, print)
    start("alone")
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    start("with a thread")
"""


@pytest.fixture(scope="module")
def children(tmp_path_factory):
    script = tmp_path_factory.mktemp("fork") / "parent.py"
    script.write_text(PARENT)
    output = subprocess.run([sys.executable, script], stdout=subprocess.PIPE, check=True, timeout=300).stdout
    return {name: state for line in output.splitlines() for name, state in json.loads(line).items()}


@pytest.mark.slow
def test_a_fork_can_use_openmp_after_its_parent_has(children):
    child = children["alone"]
    assert (child["forked"], child["sum"]) == (True, 2**20)
    assert (child["starts_by"], child["handles_quit"]) == ("spawn", False)


@pytest.mark.slow
def test_a_parent_with_threads_spawns(children):
    assert not children["with a thread"]["forked"]


@pytest.mark.slow
def test_a_pinned_rank_nests_no_threads(children):
    assert children["alone"]["openmp_levels"] == 1


@pytest.mark.parametrize(
    ("module", "file", "expected"),
    [
        ("sglang.launch_server", "sglang/launch_server.py", True),
        (None, "bin/sglang", True),
        (None, "embeds_an_engine.py", False),
        ("ipykernel_launcher", "ipykernel_launcher.py", False),
    ],
)
def test_only_sglangs_own_commands_fork(monkeypatch, module, file, expected):
    main = SimpleNamespace(__spec__=module and ModuleSpec(module, None), __file__=file)
    monkeypatch.setitem(sys.modules, "__main__", main)
    assert processes.is_launcher() == expected
