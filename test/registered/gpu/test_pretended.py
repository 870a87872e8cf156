"""Each documented launch, and V4 on an H100's other runners, from the command line to tokens on a pretended GPU."""

import functools
import re

import numpy as np
import pytest
import torch

from devtools.ports import free_port
from support.pretend_gpu import checkpoints
from support.pretend_gpu.launches import Launch, documented
from support.pretend_gpu.processes import on_pretended_gpus

pytestmark = [pytest.mark.slow, pytest.mark.each_release]

_NO_ALL_TO_ALL = Launch.of(
    "python -m sglang.launch_server --model-path deepseek-ai/DeepSeek-V4-Flash --tp 8 --ep-size 8 "
    "--cuda-graph-max-bs-decode 128 --enable-eplb --eplb-algorithm incremental --ep-num-redundant-experts 32"
)
LAUNCHES = documented() | {
    "marlin": _NO_ALL_TO_ALL.edited({"--moe-runner-backend": "marlin"}),
    "humming": _NO_ALL_TO_ALL.edited({"--moe-runner-backend": "humming"}),
    "flashinfer_mxfp4, the default": _NO_ALL_TO_ALL.edited({"--attn-dp-size": "8", "--max-running-requests": "1024"}),
    "flashinfer_mxfp4 on FP8 tokens": _NO_ALL_TO_ALL.edited({"--flashinfer-mxfp4-moe-precision": "fp8"}),
}
V4_DECODE = "recipe, v4-flash, decode"
# The quantisation method of each FP4 runner, and the scales that it has besides the weights, in both matrices.
RUNNERS = {
    V4_DECODE: ("Mxfp4HummingMoEMethod", "weight_scale weight_scale_2"),
    "humming": ("Mxfp4HummingMoEMethod", "weight_scale"),
    "marlin": ("Mxfp4MarlinMoEMethod", "weight_scale"),
    "flashinfer_mxfp4, the default": ("Mxfp4FlashinferCutlassMoEMethod", "weight_scale_inv"),
    "flashinfer_mxfp4 on FP8 tokens": ("Mxfp4FlashinferCutlassMoEMethod", "weight_scale_inv humming_residual_scale"),
}
# FP8 activations put a token's logits 5% to 10% from those in float32. A move changes the order of some sums, which
# can be rounded to FP8 the other way: 2% to 4%. Either may tip a router's near-tie, and so a few tokens are far off.
FROM_FLOAT32, FROM_BEFORE, TIPPED = 0.15, 0.08, 0.2


def _having(flag, *values):
    flagged = {name: launch.command.value(flag) for name, launch in LAUNCHES.items()}
    return [name for name, value in flagged.items() if (value in values if values else value)]


def _serve(rank, **launch):
    from support.pretend_gpu.script import serve

    return serve(rank, **launch)


def _lose_experts_on_their_way():
    from sglang_ep.distributed.transport import Transport

    Transport.copy = lambda *_: None


def _try_the_device(rank):
    torch.distributed.init_process_group(store=torch.distributed.HashStore(), rank=0, world_size=1)
    table, total, factors = torch.ones(2, device="cuda"), torch.zeros(2, device="cuda"), [2]
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        total += table * factors[0]
    found = {"captured": total.tolist()}
    table[1], factors[0] = 5, 100
    graph.replay()
    found["replayed"] = total.tolist()

    from sgl_kernel import moe_sum_reduce

    forbidden = {
        "item": lambda: table[0].item(),
        "tolist": table.tolist,
        "mask": lambda: table[table > 1],
        "upload": lambda: torch.tensor([1, 2], device="cuda"),
        "synchronize": torch.cuda.synchronize,
        "mixed": lambda: table + torch.ones(2),
        "no stand-in": lambda: moe_sum_reduce(table, total, 1.0),
    }
    for name, call in forbidden.items():
        with pytest.raises(RuntimeError) as raised, torch.cuda.graph(torch.cuda.CUDAGraph()):
            call()
        found[name] = str(raised.value)
    return found


OLD_DECODE = LAUNCHES[V4_DECODE].edited(
    dict.fromkeys(("--moe-runner-backend", "--eplb-algorithm", "--load-balance-method"))
)
JOBS = {name: {"launch": launch} for name, launch in LAUNCHES.items()} | {
    "no runner named": {"launch": OLD_DECODE},
    "experts lost": {"launch": LAUNCHES[V4_DECODE], "fault": _lose_experts_on_their_way},
}


@pytest.fixture(scope="module")
def checkpoint_of(tmp_path_factory):
    return functools.cache(lambda released: checkpoints.write(released, tmp_path_factory.mktemp(released)))


@pytest.fixture(scope="module")
def outcomes(request, checkpoint_of, tmp_path_factory):
    """By job, for those of the selected tests."""
    tests = [test for test in request.session.items if test.module is request.module]
    wanted, jobs = {test.callspec.params["job"] for test in tests}, {"device": _try_the_device}
    for name, job in JOBS.items():
        if name in wanted:
            own = {"checkpoint": checkpoint_of(job["launch"].released).folder, "folder": tmp_path_factory.mktemp("run")}
            jobs[name] = functools.partial(_serve, **job, **own, port=free_port())
    return on_pretended_gpus(jobs)


@pytest.fixture
def ranks(outcomes, job):
    if isinstance(outcomes[job], Exception):
        raise outcomes[job]
    return outcomes[job]


def _logits(rounds):
    """By token, of all ranks' parts of a round."""
    return {token: row for each in rounds for token, row in each.logits.items()}


def _distances(logits, expected):
    """[tokens that both have]"""
    pairs = [(row, expected[token]) for token, row in logits.items() if token in expected]
    assert len(pairs) >= 5
    return torch.stack([(row - other).norm() / other.norm() for row, other in pairs]).nan_to_num(torch.inf)


def _share_changed(rounds, ranks):
    before = _logits(rank.rounds["start"] for rank in ranks)
    return (_distances(_logits(rounds), before) > FROM_BEFORE).float().mean()


@pytest.mark.parametrize("job", LAUNCHES)
def test_the_start_up_check_passes(ranks):
    assert any(line.startswith("The start-up check passed") for line in ranks[0].log)


@pytest.mark.parametrize("job", LAUNCHES)
def test_sglangs_own_model_file_gives_transformers_logits_and_their_tokens(ranks, job, checkpoint_of):
    launch = LAUNCHES[job]
    expected = dict(enumerate(checkpoint_of(launch.released).logits))
    assert ranks[0].model_file == f"sglang.srt.models.deepseek_v{2 if launch.released == 'v3' else 4}"
    for name in ranks[0].rounds:
        assert _distances(_logits(rank.rounds[name] for rank in ranks), expected).median() < FROM_FLOAT32, name

    start, role = ranks[0].rounds["start"], launch.command.value("--disaggregation-mode")
    likeliest = {token for step in start.steps for token in step.logits.argmax(dim=1).tolist()}
    assert {len(tokens) for tokens in start.outputs.values()} == {1 if role == "prefill" else 5}
    # A decode server is handed a request's first token.
    assert {token for tokens in start.outputs.values() for token in tokens[role == "decode" :]} <= likeliest


@pytest.mark.parametrize("job", LAUNCHES)
def test_the_logits_do_not_change_with_a_rebalance_or_a_mode(ranks):
    rounds = ranks[0].rounds
    start, rebalanced, other = (rounds[name] for name in ("start", "rebalanced", "other mode"))
    assert ({start.mode, other.mode}, rebalanced.mode, rounds["off"].mode) == ({"on", "baseline"}, start.mode, "off")
    for before, after in ((start, rebalanced), (rebalanced, other)):
        assert not np.array_equal(before.placement, after.placement)
    for name in rounds:
        assert _share_changed((rank.rounds[name] for rank in ranks), ranks) <= TIPPED, name


@pytest.mark.parametrize("job", _having("--deepep-mode", "low_latency"))
def test_in_low_latency_they_stay_the_same_to_the_bit(ranks):
    """There a token's own rank adds up its routes, in their own order."""
    for rank in ranks:
        assert rank.rounds["other mode"].outputs == rank.rounds["start"].outputs
        assert not _distances(rank.rounds["other mode"].logits, rank.rounds["start"].logits).any()


@pytest.mark.parametrize("job", LAUNCHES)
def test_they_do_change_if_the_moves_leave_any_one_tensor_behind(ranks):
    assert len(ranks[0].left_behind) >= 4
    for name in ranks[0].left_behind:
        assert _share_changed((rank.left_behind[name] for rank in ranks), ranks) > TIPPED, name


@pytest.mark.parametrize("job", RUNNERS)
def test_an_fp4_runners_tensors_are_moved_as_its_transform_leaves_them(ranks, job):
    method, scales = RUNNERS[job]
    names = {f"{matrix}_{name}" for matrix in ("w13", "w2") for name in ("weight", *scales.split())}
    assert (ranks[0].method, set(ranks[0].left_behind)) == (method, names)


@pytest.mark.parametrize("job", _having("--attn-dp-size"))
def test_a_rank_with_no_requests_steps_with_the_other(ranks):
    busy, idle = ([len(step.tokens) for step in rank.rounds["idle rank"].steps] for rank in ranks)
    assert (min(busy) > 0, idle) == (True, [0] * len(busy))


@pytest.mark.parametrize("job", _having("--cuda-graph-max-bs-decode"))
def test_decode_replays_the_graphs_that_were_captured_before_any_move(ranks, job):
    prefills = not LAUNCHES[job].command.has("--disaggregation-mode")
    for each in (each for rank in ranks for each in rank.rounds.values()):
        assert each.replays >= len(each.steps) - prefills > 0


@pytest.mark.parametrize(
    "job", sorted({*_having("--speculative-algorithm")} & {*_having("--cuda-graph-max-bs-decode")})
)
def test_the_target_verifies_what_the_mtp_layer_should_guess(ranks, job, checkpoint_of):
    expected = checkpoint_of(LAUNCHES[job].released).draft_logits
    # A request's first guess would have come from the prefill server.
    steps = [step for rank in ranks for step in rank.rounds["other mode"].steps[1:]]
    tokens, guesses = torch.cat([step.tokens for step in steps]).view(-1, 2).T
    among_the_best = (expected[tokens].topk(3).indices == guesses[:, None]).any(dim=1)
    assert among_the_best.float().mean() >= 1 - TIPPED


@pytest.mark.parametrize("job", ["no runner named"])
def test_without_its_runner_v4s_decode_recipe_fails_in_deep_gemm(outcomes, job):
    assert "DeepGEMM takes FP4 weights only on Blackwell" in str(outcomes[job])


@pytest.mark.parametrize("job", ["experts lost"])
def test_a_server_stops_if_its_moves_deliver_no_weights(outcomes, job):
    assert re.search(r"layer \d+, row \d+ of rank \d does not hold expert \d+", str(outcomes[job]))


@pytest.mark.parametrize("job", ["device"])
def test_a_replay_follows_the_devices_memory_and_not_the_hosts(ranks):
    assert (ranks[0]["captured"], ranks[0]["replayed"]) == ([0, 0], [2, 10])


@pytest.mark.parametrize("job", ["device"])
def test_what_cuda_forbids_raises(ranks):
    for name in ("item", "tolist", "mask", "upload", "synchronize"):
        assert "during a capture" in ranks[0][name], name
    assert "on the same device" in ranks[0]["mixed"]
    assert "no stand-in for sgl_kernel.moe_sum_reduce" in ranks[0]["no stand-in"]
