"""`simulate` against a server's own ranks, on the same tokens and under default flags."""

import json

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import DeepseekV3Config

from devtools.layer import CPU, new_group
from devtools.ranks import run_ranks
from sglang_ep.balancing.deployment import Arguments, Deployment
from sglang_ep.balancing.observer import Observer
from sglang_ep.balancing.rank import Rank, RankExperts
from sglang_ep.config import EpConfig, Plan
from sglang_ep.distributed.transport import Transport
from sglang_ep.kernels.balance import Tokens
from sglang_ep.planning.placement.simple import eplb_rule
from support.command import result_of
from support.planners import finish_plans

RANKS, REDUNDANT, LAYERS, EXPERTS, TOP_K, STEPS, BATCH = 4, 4, 2, 32, 3, 64, 256


def tokens_of_task(count, seed):
    """A task has a few topics, each of which likes its own experts. Returns [tokens, layers, top_k]."""
    rng = np.random.default_rng(seed)
    liking = rng.normal(0, 2.5, (LAYERS, EXPERTS)) + rng.normal(0, 1.5, (6, LAYERS, EXPERTS))
    return np.argsort(liking[rng.integers(6, size=count)] + rng.gumbel(size=(count, LAYERS, EXPERTS)))[..., -TOP_K:]


def serve(placement, steps, waterfill):
    """Be one rank of a server with replicas and `--eplb-algorithm incremental`. steps: [steps, ranks, tokens, ...]."""
    arguments, config = Arguments(RANKS, enable_waterfill=waterfill), EpConfig(plan=Plan(True, incremental=True))
    weights = {layer: [torch.zeros(placement.shape[1] // RANKS, 2)] for layer in range(LAYERS)}
    rank = Rank(
        Deployment.of(arguments, config, on_cpu=True),
        RankExperts(placement, range(LAYERS), weights.get, CPU, top_k=TOP_K),
        Transport(dist.group.WORLD),
        new_group,
        observer := Observer(),
        plan_baseline=lambda load: eplb_rule(load.sum(axis=0), ranks=RANKS, redundant=REDUNDANT),
    )
    for batch in torch.from_numpy(steps[:, dist.get_rank()]):
        rank.before_step("prefill", BATCH, 1 / RANKS)
        for layer in range(LAYERS):
            rank.balancer.rewrite(layer, batch[:, layer], Tokens(), prefill=True)
        rank.after_step()
        # As with a real model, whose step takes longer than these plans do.
        finish_plans(rank)
    rank.collectives.afterwards(int).result()
    return observer.moves, observer.totals["prefill"]


@pytest.mark.parametrize("waterfill", [False, True], ids=["no shared expert", "Waterfill"])
def test_simulate_has_the_moves_the_balance_and_the_transfers_of_a_server(waterfill, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes = {"num_hidden_layers": LAYERS, "n_routed_experts": EXPERTS, "num_experts_per_tok": TOP_K}
    DeepseekV3Config(**sizes, first_k_dense_replace=0, n_group=1, n_shared_experts=int(waterfill)).save_pretrained(".")
    later = np.concatenate([tokens_of_task(STEPS * RANKS * BATCH // 2, seed) for seed in (0, 1)])
    np.savez("fitted.npz", topk_ids=tokens_of_task(4000, 0), num_experts=EXPERTS)
    np.savez("later.npz", topk_ids=later, num_experts=EXPERTS)

    layout = "fitted.npz", "--ranks", RANKS, "--redundant", REDUNDANT, "--model", "config.json"
    # The CPU platform's price for a transfer is V3's, whatever the model.
    price = Deployment.of(Arguments(RANKS), EpConfig(), on_cpu=True).costs.crossing
    result_of("plan", *layout, "--crossing-cost", price, *["--shared"] * waterfill, "-o", "plan.json")
    placement = np.array(json.loads((tmp_path / "plan.json").read_text())["physical_to_logical_map"])
    steps = later.reshape(STEPS, RANKS, BATCH, LAYERS, TOP_K)
    moves, served = run_ranks(RANKS, serve, placement, steps, waterfill)[0]

    options = "--score", "later.npz", "--gpu", "cpu", "--phase", "prefill", "--step-tokens", BATCH
    rows = result_of("simulate", *layout, *options, "--prefetch-slots", 0)["layouts"][0]["sweep"]
    (row,) = (row for row in rows if row["method"] == "balanced")
    assert row["waterfill"] == waterfill
    assert row["moves_while_served"] == moves > 0
    # `simulate` leaves out the shared expert's even share, so that rows with and without Waterfill compare.
    even_share = STEPS * LAYERS * BATCH * waterfill
    balance = (served.mean_load - even_share) / (served.peak_as_computed - even_share)
    assert row["balancedness"] == pytest.approx(balance, abs=1e-12)
    assert row["crossings_per_token"] == pytest.approx(served.crossings_as_computed / served.tokens, abs=1e-12)
