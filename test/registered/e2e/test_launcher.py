"""What `python -m sglang.launch_server` prints when it stops a launch."""

import re
import subprocess
import sys
from functools import partial

import pytest

from devtools.ports import free_port
from devtools.server import DP_ATTENTION, READY, serve, start
from support.checkpoints import (
    RELEASED_V3_KEYS,
    deepseek_v3_config,
    deepseek_v4_config,
    granite_config,
    write_checkpoint,
)
from support.oracle import COPY_EAGERLY, REBALANCE_OFTEN, SMALL_MODEL
from support.slot_faults import leave_a_tensor_behind

pytestmark = pytest.mark.slow


def last_line(folder, *flags):
    """The folder has a config and no weights, so a launch that got as far as loading would end otherwise."""
    granite_config().save_pretrained(folder)
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", str(folder), "--host", "127.0.0.1", *flags]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=300)
    assert result.returncode != 0
    return result.stdout.splitlines()[-1]


def test_a_refusal_is_the_last_line(tmp_path):
    flags = ("--tp", "2", "--moe-a2a-backend", "moonep", "--ep-num-redundant-experts", "3")
    line = last_line(tmp_path, *flags)
    assert "MoonEP" in line
    assert "try --ep-num-redundant-experts 2 or 4" in line


def test_a_patch_that_does_not_take_stops_the_launch(tmp_path):
    granite_config().save_pretrained(tmp_path)
    # SGLang as a later release might be: a hook's target is gone.
    gone = partial(exec, "import sglang.srt.layers.rotary_embedding.factory as factory; del factory.get_rope_cpu", {})
    with start(["--model-path", str(tmp_path)], forked=True, prepare=gone) as server:
        server.process.join(300)
        assert server.process.exitcode not in (None, 0)
        assert "patch cpu.layers did not take" in server.log.splitlines()[-1]


def test_a_launch_that_would_move_experts_wrongly_stops_unless_its_check_is_skipped(tmp_path):
    model = write_checkpoint(deepseek_v4_config(), tmp_path)
    flags = (*DP_ATTENTION, *COPY_EAGERLY, *SMALL_MODEL, *REBALANCE_OFTEN, "--eplb-algorithm", "incremental")
    with start(["--model-path", str(model), *flags], forked=True, prepare=leave_a_tensor_behind) as server:
        server.process.join(300)
        assert server.process.exitcode not in (None, 0)
        assert READY not in server.log
        assert re.search(r"check failed \w+ a rebalance, with .*deepep.* in layer \d, .*: w2_weight\. ", server.log)
    with serve(model, (*flags, "--ep-skip-startup-check"), forked=True, prepare=leave_a_tensor_behind) as server:
        assert "start-up check" not in server.log


def test_compile_deep_gemm_takes_our_flags_and_runs_a_server_with_their_rows(tmp_path):
    model = write_checkpoint(deepseek_v3_config(**RELEASED_V3_KEYS), tmp_path)
    flags = f"--host 127.0.0.1 --port {free_port()} --moe-a2a-backend moonep --moonep-prefetch-slots 3".split()
    command = [sys.executable, "-m", "sglang_ep.cli", "compile-deep-gemm", "--model-path", model, *flags, *SMALL_MODEL]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, start_new_session=True)
    assert "MoonEP: 3 prefetch slots" in result.stderr
    assert "compilation finished successfully" in result.stdout
