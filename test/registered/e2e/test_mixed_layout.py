"""A small Granite on four ranks, DP attention with TP inside, from a wheel that is installed outside the checkout."""

import base64
import pickle
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from devtools.server import serve
from support.checkpoints import granite_config, random_prompts, write_checkpoint
from support.oracle import (
    COPY_EAGERLY,
    EXACT,
    REBALANCE_OFTEN,
    SMALL_MODEL,
    Oracle,
    rebalances,
    recorded_counts,
    serve_through_slots,
)

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
UV = (sys.executable, "-m", "uv", "--quiet")

# The threshold is one that no batch meets, so that it is worked out and every rebalance still happens.
FLAGS = (
    *("--tp", "4", "--attn-dp-size", "2", "--chunked-prefill-size", "128", "--page-size", "4"),
    *(
        "--expert-balancedness-report-mode",
        "server_log",
        "--eplb-min-rebalancing-utilization-threshold",
        "0.999",
    ),
)


def install(requirement, folder):
    """A new environment with only `requirement` of its own. SGLang, at 10 GB, is borrowed from this one."""
    python = folder / "bin" / "python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    subprocess.run([*UV, "pip", "install", "--python", python, "--no-deps", requirement], check=True)
    (next(folder.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    script = "import sglang_ep.patches as patches; print(patches.__file__)"
    assert subprocess.check_output([python, "-c", script], cwd=folder, text=True).startswith(str(folder))
    return python


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(granite_config(), tmp_path_factory.mktemp("granite"), dtype=torch.float32)


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return Oracle(checkpoint)


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    wheels = tmp_path_factory.mktemp("wheels")
    subprocess.run([*UV, "build", "--wheel", "--out-dir", wheels, ROOT], check=True)
    python = install(next(wheels.glob("*.whl")), tmp_path_factory.mktemp("venv"))
    # Compiling it all again is test_image.py's job.
    for cache in (ROOT / "python").rglob("*.nb[ic]"):
        copy = next(python.parents[1].glob("lib/*/site-packages")) / cache.relative_to(ROOT / "python")
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(cache, copy)
    load = tmp_path_factory.mktemp("load") / "dump.pt"
    torch.save({"logical_count": torch.arange(3 * 8).view(1, 3, 8) ** 2}, load)
    every_step = (*COPY_EAGERLY, *EXACT, "--deepep-mode", "normal")
    flags = (*FLAGS, *every_step, *REBALANCE_OFTEN, *SMALL_MODEL, "--init-expert-location", str(load))
    with serve(checkpoint, flags, python=str(python)) as running:
        yield running


def test_greedy_tokens_equal_transformers_across_rebalances(server, oracle):
    before = rebalances(server)
    oracle.check(server, random_prompts([1, 7, 33, 150, 301]), 16)
    assert rebalances(server) - before >= 3 * 4
    serve_through_slots(server, oracle)


def test_a_prefix_hit(server, oracle):
    prefix, tail = random_prompts([92, 11], seed=1)
    replies = [oracle.check(server, [prefix + tail[:length]], 3)[0] for length in (0, 5, 11)]
    assert replies[-1]["meta_info"]["cached_tokens"] >= len(prefix)


def test_padding_is_not_counted(server, oracle):
    (prompt,) = random_prompts([1], seed=2)
    before = server.balance("mean_load")
    oracle.check(server, [prompt], 1)
    assert (server.balance("mean_load") - before) * 4 == oracle.counts(prompt).sum()
    assert torch.equal(recorded_counts(server, prompt), oracle.counts(prompt))


def test_once_experts_have_moved_a_ranks_tensors_cannot_be_written_directly(server, checkpoint):
    oracle, prompts = Oracle(checkpoint), random_prompts([40, 41], seed=3)
    oracle.check(server, prompts, 12)
    rows = torch.zeros_like(oracle.model.model.layers[0].block_sparse_moe.experts.down_proj[:3])
    payload = base64.b64encode(pickle.dumps([("model.layers.0.mlp.experts.w2_weight", rows)])).decode()
    server.post("/begin_weight_update")
    with pytest.raises(RuntimeError, match="the experts are not in order"):
        server.post("/update_weights_from_tensor", serialized_named_tensors=[payload] * 4, load_format="direct")
    server.post("/end_weight_update")
    oracle.check(server, prompts, 2)


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
def test_an_install_from_a_git_url_registers_both_entry_points(tmp_path):
    install(f"sglang-ep @ git+{ROOT.as_uri()}", tmp_path)
    entry_points = next(tmp_path.glob("lib/*/site-packages/sglang_ep-*/entry_points.txt")).read_text()
    assert "[sglang.srt.plugins]" in entry_points
    assert "[sglang.srt.platforms]" in entry_points
