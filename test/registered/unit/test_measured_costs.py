"""From a step's times to where its time goes, to costs, and to plans that use them."""

import itertools
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from sglang_ep.balancing.balancer import Balancer, StepCounts
from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.holdings import Rows
from sglang_ep.balancing.telemetry import SPANS, divide, parts_of
from sglang_ep.balancing.timers import StepTimer
from sglang_ep.config import EpConfig, Plan
from sglang_ep.formats.load import read_trace
from sglang_ep.formats.trace import RecordedCosts, RecordedLaunch
from sglang_ep.formats.writing import write_load
from sglang_ep.kernels.balance import Source, Tokens
from sglang_ep.layers.moe.layout import shape_of
from sglang_ep.planning.cost.crossings import Links
from sglang_ep.planning.cost.measured import Measured, Work, fit_costs, rank_shares
from sglang_ep.planning.cost.model import Costs, gpu_costs
from sglang_ep.planning.cost.model_shape import MODELS
from sglang_ep.planning.dispatch.joint_choice import crossing_price
from sglang_ep.planning.dispatch.replica_table import plan_table
from sglang_ep.planning.loads import rank_loads
from sglang_ep.planning.placement.rebalance import RebalancePolicy
from sglang_ep.planning.traffic.layer_traffic import TimeModel
from support.command import refusal, result_of
from support.replaying import skewed_routes
from support.topics import load_of, topic_tokens

SLOW = (1.0, 1.3, 1.0, 1.0)


def steps(slowness=(1,) * 4, shares=1, sizes=(500, 4000), fixed=300, crossing_us=14, noise=0.1, seed=0, count=64):
    """A route takes 2 us, and a rank's reads as long as `fixed` routes. Each rank has noise that lasts a few steps."""
    rng, ranks = np.random.default_rng(seed), len(slowness)
    lasting = np.repeat(rng.normal(0, noise / 2, (count // 4, ranks)), 4, axis=0)
    for size, own in zip(rng.uniform(*sizes, count), lasting, strict=True):
        routes, whole_host = size * np.ones(ranks) * shares, np.exp(rng.normal(0, noise))
        times = 2 * (routes + fixed) * slowness * np.exp(own + rng.normal(0, noise / 2, ranks)) * whole_host
        yield Work(times, routes, np.full(ranks, 8), (200 + size / 4 * crossing_us) * whole_host, size / 4)


def fit(old=None, moves=(), **options):
    return fit_costs(list(steps(**options)), [], moves, old or Measured())


def test_a_step_is_divided_into_compute_waiting_and_links_and_a_late_rank_is_none_of_them():
    # The links take 5 us each way, and the first rank waits 40 us more for the second to arrive.
    spans = np.array([[[45, 10, 25], [5, 30, 5]]], float)
    step = divide("prefill", 200, spans, np.array([[[3, 0], [4, 5]]]), np.array([6]), layers=2)
    shares = {"compute": 0.2, "waiting": 0.1, "links": 0.1, "other": 0.6}
    assert parts_of([step.parts] * 3) == pytest.approx({"steps": 3, "step_ms": 0.2, **shares})
    assert [np.asarray(each).tolist() for each in step.work] == [[10, 30], [3, 9], [1, 2], 10, 6]


@pytest.mark.parametrize("seed", range(5))
def test_the_costs_are_found_apart_from_the_fixed_parts(seed):
    found = fit(slowness=SLOW, moves=[1800, 1700, 9000, 1750] * 4, seed=seed, noise=0.05)
    assert found.slowness == pytest.approx(SLOW, abs=0.05)
    assert (found.slowness[0], *found.slowness[2:]) == (1, 1, 1)
    assert (found.route_us, found.crossing, found.move) == pytest.approx((2, 7, 875), rel=0.2)


def test_nothing_is_sure_after_a_few_steps_or_from_a_few_moves():
    assert fit(slowness=SLOW, count=28) == Measured()
    assert fit(moves=[1800] * 7).move == 0


def test_noise_changes_no_figure():
    first = fit(noise=0)
    assert {fit(first, seed=seed, noise=0.15) for seed in range(100)} == {first}


def test_a_rank_that_is_slow_for_a_while_is_not_named():
    both = [*steps(count=16), *steps(slowness=(1, 2, 1, 1), count=48)]
    assert fit_costs(both, [], [], Measured()).slowness == ()


@pytest.mark.parametrize("sizes", [(500, 4000), (1000, 1000)], ids=["sizes vary", "one size"])
def test_a_light_rank_is_not_taken_for_slow_though_its_reads_are_spread_over_fewer_routes(sizes):
    assert fit(slowness=(1, 1), shares=np.array([1.5, 0.5]), sizes=sizes, fixed=1000).slowness == ()


@pytest.mark.parametrize("sizes", [(500, 4000), (1000, 1000)], ids=["sizes vary", "one size"])
def test_a_slow_rank_stays_named_once_it_has_fewer_routes_and_is_cleared_when_it_recovers(sizes):
    named = fit(slowness=(1, 1.3), sizes=sizes, noise=0.03)
    shares = rank_shares(2, named.slowness)
    assert named.slowness == pytest.approx((1, 1.3), abs=0.03)
    for seed in range(10):
        assert fit(named, slowness=(1, 1.3), shares=shares, sizes=sizes, seed=seed).slowness == named.slowness
    assert fit(named, slowness=(1, 1), shares=shares, sizes=sizes, noise=0.03).slowness == ()


def test_a_network_that_becomes_slow_raises_the_price():
    assert fit(fit(), crossing_us=42).crossing == pytest.approx(21, rel=0.2)


def test_a_decode_server_names_a_slow_rank_too_and_has_no_price_for_a_crossing():
    found = fit_costs([], list(steps(slowness=SLOW, sizes=(200, 2000), fixed=1500, noise=0.03)), [], Measured())
    assert (found.slowness, found.decode_route_us) == (pytest.approx(SLOW, abs=0.03), pytest.approx(2, rel=0.4))
    assert found.crossing == found.prefill_route_us == 0


def test_a_rank_with_all_the_prompts_is_not_slow_for_its_fused_shared_expert():
    deployment, sent = Deployment(EpConfig(), 2, 1, Costs(0, 0, 0), shared_at_home=1), []
    collectives = SimpleNamespace(ranks=2, submit=lambda tensors, then: sent.append((tensors, then)))
    ticks, steps = itertools.count(), []

    def stamp(times, index, sign):
        times[index] += sign * next(ticks)

    for rank, tokens in enumerate((400, 0)):
        timer = StepTimer(deployment, (1, [0]), rank, stamp, collectives, torch.device("cpu"))
        for _ in range(3):
            timer.before_step("prefill", tokens)
        for span in SPANS:
            timer.start(0, span)
            timer.stop(0, span)
        timer.after_step(StepCounts(*torch.full((3, 1, 4), tokens)), steps.append)
    (first, then), (second, _) = sent
    then(*((own + other).numpy() for own, other in zip(first, second, strict=True)))
    assert steps[0].work.routes.tolist() == [1200, 800]


@pytest.mark.parametrize(("name", "packed"), [("v4-flash", 2), ("v3", 1)])
def test_a_server_starts_from_the_costs_of_the_model_that_it_has_loaded(name, packed):
    model, layer = MODELS[name], torch.nn.Module()
    vars(layer).update(hidden_size=model.hidden, intermediate_size_per_partition=model.width, num_local_experts=2)
    vars(layer).update(top_k=model.top_k + 1, num_fused_shared_experts=1)
    layer.weights = torch.empty((2, 3 * model.width, model.hidden // packed), dtype=torch.uint8)
    assert gpu_costs(1, shape_of(layer)) == gpu_costs(1, model)
    assert (gpu_costs(1, model).move < gpu_costs().move / 2) == (name != "v3")


def test_a_flag_that_is_given_wins():
    measured, estimates = Measured(2, 0, 7, 900, SLOW), Costs(1, 1, 32, crossing=1)
    deployment = Deployment(EpConfig(plan=Plan(balanced=True)), 4, 1, estimates, links=Links(1))
    assert deployment.using(measured).costs == estimates._replace(crossing=7, move=900, slowness=SLOW)
    assert deployment.using(measured).time_model == TimeModel(4, 1, 7, 0, SLOW)
    assert deployment.using(Measured()).costs == estimates
    given = EpConfig(ep_crossing_cost=1, eplb_move_cost=32, ep_rank_speeds="equal")
    assert replace(deployment, config=given).using(measured).costs == estimates


@pytest.mark.parametrize("crossing", [0, 0.06], ids=["split", "joint"])
def test_the_kernels_give_a_slow_rank_fewer_routes(crossing):
    ids, placement, loads = torch.from_numpy(skewed_routes(4096)[:, 0]), np.arange(20)[None] % 16, 0
    for rank in range(2):
        source = Source(rank, 2, crossing=crossing_price(crossing))
        balancer = Balancer(placement, Rows(2, 10), source, rank, ids.device, links=Links(1))
        balancer.set_costs(Costs(0, 0, 0, crossing=crossing, slowness=(1, 1.3)))
        loads += (balancer.rewrite(0, ids[rank::2], Tokens(), prefill=True).rows // 10).flatten().bincount()
    assert float(loads[0] / loads[1]) == pytest.approx(1.3, abs=0.06)


def test_decodes_table_gives_a_slow_rank_fewer_routes():
    (table,) = plan_table(np.full((1, 2), 2000), np.array([[0, 1, 0, 1]]), 2, 1, slowness=(1, 1.3))
    assert (table < 2).sum() / (table >= 2).sum() == pytest.approx(1.3, abs=0.06)


@pytest.mark.parametrize("by_time", [False, True])
def test_with_no_replica_a_slow_rank_gets_the_lighter_experts(by_time):
    rng, current = np.random.default_rng(0), np.arange(32)[None]
    tokens = np.argsort(rng.gumbel(size=(8000, 1, 32)) + rng.normal(0, 0.7, 32))[..., -4:]
    model = TimeModel(4, 1, 0.1, slowness=SLOW) if by_time else None
    policy, load = RebalancePolicy(4, 1, time_model=model, slowness=SLOW), load_of(tokens)[None]
    decision = policy.decide(policy.plan(load, current, tokens.swapaxes(0, 1) if by_time else None), current, 10)
    times = rank_loads(load, decision.placement, 4).ravel() * SLOW
    assert times.max() < 1.03 * times.min()
    again = policy.plan(load, decision.placement, tokens.swapaxes(0, 1) if by_time else None)
    assert policy.decide(again, decision.placement, 10).skipped


def recorded(path, figures=(2, 0, 7, 900), slowness=(1,) * 4):
    tokens = topic_tokens(4000, layers=2)
    counts = np.stack([load_of(part) for part in np.split(tokens, 8)])
    write_load(path, counts, tokens, RecordedCosts(np.array(figures, float), np.array(slowness, float), 2))
    return path


@pytest.mark.parametrize("suffix", [".npz", ".json", ".pt"])
def test_the_costs_are_kept_with_the_load(tmp_path, suffix):
    costs = read_trace(recorded(tmp_path / f"load{suffix}", slowness=SLOW)).costs
    assert (Measured.of(costs.figures, costs.slowness), costs.nodes) == (Measured(2, 0, 7, 900, SLOW), 2)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("measured_costs", [1, 2]),
        ("measured_costs", [1, 0, -1, 0]),
        ("measured_slowness", [1, 0, 1, 1]),
        ("measured_nodes", [3]),
        ("measured_nodes", None),
    ],
)
def test_costs_that_make_no_sense_are_refused_by_name(tmp_path, key, value):
    content = json.loads(recorded(path := tmp_path / "load.json").read_text()) | {key: value}
    path.write_text(json.dumps({name: each for name, each in content.items() if each is not None}))
    assert f"`{key}`" in refusal("simulate", path)


@pytest.mark.parametrize("suffix", [".npz", ".json", ".pt"])
def test_a_recording_keeps_its_phase_its_model_and_its_platform(tmp_path, suffix):
    config = {"num_hidden_layers": 2, "hidden_size": 256, "moe_intermediate_size": 128, "vocab_size": 100}
    config |= {"num_experts": 16, "num_experts_per_tok": 2, "num_attention_heads": 2, "long": "x" * 10**5}
    # By their size alone, these steps would be decode's.
    steps = np.random.default_rng(0).multinomial(2 * 2 * 50, np.full(16, 1 / 16), (8, 2))
    write_load(path := tmp_path / f"load{suffix}", steps, launch=RecordedLaunch("tiny", config, "prefill", True, 2, 1))
    result = result_of("simulate", path, "--redundant", 0, "--prefetch-slots", 0)
    (layout,) = result["layouts"]
    assert (result["model"]["name"], result["gpu"]) == ("tiny", "cpu")
    assert [layout[key] for key in ("phase", "ranks", "tokens_per_rank")] == ["prefill", 2, 50]


@pytest.mark.parametrize(("prefills", "phases"), [(None, "decode"), (8, "prefill and decode"), (17, "prefill")])
def test_the_steps_that_a_server_has_counted_as_prefills_are_its_largest(tmp_path, prefills, phases):
    steps = np.random.default_rng(0).multinomial([[1600], [32]] * 8, np.full(16, 1 / 16), (16, 2))
    write_load(path := tmp_path / "load.npz", steps, launch=RecordedLaunch("", None, None, True, 2, 1, prefills))
    (layout,) = result_of("simulate", path, "--redundant", 0, "--prefetch-slots", 0)["layouts"]
    assert layout["phase"] == phases


def test_simulate_uses_them_for_that_layout_unless_a_gpu_is_named(tmp_path):
    def layout(path, *options):
        sizes = ("--phase", "prefill", "--redundant", 4, "--prefetch-slots", 0)
        return result_of("simulate", path, *sizes, *options)["layouts"][0]

    def plain_ms(layout):
        return next(row["estimated_ms_per_step"] for row in layout["sweep"] if row["method"] == "eplb")

    used = layout(path := recorded(tmp_path / "load.npz"))
    assert (used["ranks"], used["nodes"], used["measured_costs"]["crossing"]) == (4, 2, 7)
    assert [used["cost_model"][name] for name in ("route_us", "crossing_us", "move_us")] == pytest.approx([2, 14, 1800])
    assert plain_ms(layout(recorded(tmp_path / "slow.npz", slowness=(1, 2, 1, 1)))) > 1.1 * plain_ms(used)
    for options in (("--ranks", 2), ("--ranks", 4, "--gpu", "h100")):
        assert layout(path, *options)["measured_costs"] is None
