"""Planted faults that give wrong tokens. The start-up check must stop each, or else the audit within 100 steps."""

import itertools
import re
from array import array
from contextlib import ExitStack, nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from sglang.srt.layers.moe.topk import TopK

from devtools.runtime import on_ranks
from sglang_ep.balancing.audit import AuditError
from sglang_ep.balancing.balancer import Balancer
from sglang_ep.balancing.controller import Controller
from sglang_ep.balancing.rank import Rank
from sglang_ep.balancing.sender import WeightSender
from sglang_ep.config import LaunchError
from sglang_ep.distributed.transport import Transport
from sglang_ep.layers.moe import all_to_all, cpu_method
from sglang_ep.models.common.decoder import SparseBlock
from sglang_ep.runtime import EpRuntime
from support.checkpoints import deepseek_v3_config, random_prompts, write_checkpoint
from support.oracle import COPY_EAGERLY, EXACT, INCREMENTAL, KEEP_MOVING, SHARED, SMALL_MODEL
from support.runner import model_runner

pytestmark = [pytest.mark.slow, pytest.mark.each_release]

# The start-up check compares the last layer's results. Rank 1's last four placed rows are experts 0 to 3.
MIDDLE, LAST, REPLICA = 2, 3, 8


def wrapping(owner, name, wrapper):
    """wrapper: is given the real function, and then the call's arguments."""
    real = getattr(owner, name)
    return lambda _: mock.patch.object(owner, name, lambda *args, **options: wrapper(real, *args, **options))


def in_row(row, name, change, layer=MIDDLE):
    def plant(runtime):
        if dist.get_rank():
            change(getattr(runtime.layers[layer], name)[row])
        return nullcontext()

    return plant


def in_rows(wrong, layer=LAST):
    """wrong: is given the balancer's rows, the balancer and whether in prefill. It says which rows become the next."""

    def rewrite(real, balancer, index, ids, tokens, *, prefill):
        rows, with_shared = rewritten = real(balancer, index, ids, tokens, prefill=prefill)
        if index == layer:
            own = (with_shared if balancer.source.shared else rows)[:, 0]
            own.copy_(torch.where((own >= 0) & wrong(rows, balancer, prefill), (own + 1) % 24, own))
        return rewritten

    return wrapping(Balancer, "rewrite", rewrite)


def lowering_the_shared_row(real, *args, **options):
    rewritten = real(*args, **options)
    return rewritten._replace(with_shared=rewritten.with_shared - torch.tensor([0, 0, 0, 3]) * is_later())


def in_routes(change):
    return wrapping(
        all_to_all, "dispatch", lambda real, transport, routes, width: real(transport, change(routes), width)
    )


def in_results(change):
    return wrapping(all_to_all, "combine", lambda real, *args: change(real(*args)))


def in_the_runner(change):
    def run(real, hidden, layout, *weights):
        return real(hidden, change(layout), *weights)

    return wrapping(cpu_method, "run_experts", run)


def weighing_the_shared_expert_wrongly(real, *args):
    routes = real(*args)
    routes.topk_weights[:, -1] *= 1.1
    return routes


def leaving_w2_out_of(method):
    def without(real, mover, given):
        tensors_of = mover._tensors_of
        with mock.patch.object(mover, "_tensors_of", lambda layer: tensors_of(layer)[:1]):
            real(mover, given)

    return wrapping(WeightSender, method, without)


def filling_a_slot_only_once(runtime):
    filled = set()

    def fill(real, mover, copies):
        new = {layer: own[[(layer, *copy[2:]) not in filled for copy in own.tolist()]] for layer, own in copies.items()}
        filled.update((layer, *copy[2:]) for layer, own in copies.items() for copy in own.tolist())
        real(mover, new)

    return wrapping(WeightSender, "fill_slots", fill)(runtime)


def keeping_a_table_through_a_move(real, balancer, layers, placements):
    turns = balancer.turns[layers].copy()
    real(balancer, layers, placements)
    balancer.set_turns(layers, turns)


def switching_the_next_layer(real, rank, layers, placements):
    real(rank, layers % LAST + 1, placements)
    rank.discard_staged()


def receiving_in_another_order(real, transport, sends, receives):
    real(transport, sends, receives[2:] + receives[:2])


def forgetting_the_slots_on_one_rank(real, balancer, layers, prefetched):
    real(balancer, layers, np.full_like(prefetched, -1) if dist.get_rank() else prefetched)


def exchange_two_lines(weight):
    weight[[0, 1]] = weight[[1, 0]]


def beyond(count):
    return lambda tensor: torch.arange(len(tensor)) >= count


def is_later(*_):
    return EpRuntime.current.controller.steps > 1


DIFFERS = rf"in layer {LAST}, \d+ of rank \d's .* differ from a plain computation.*expert \d+ in row \d+ of rank"
NO_REPLICA = (
    f"in layer {MIDDLE}, row {REPLICA} of rank 1 does not hold expert 2 as loaded. These of its tensors differ: "
)
NOT_ARRIVED = r"in layer \d, row \d+ of rank \d does not hold expert \d+ after a move or a copy\. "
MISROUTED = r"in layer \d, rank \d sent a route for expert \d+ to row \d+ of rank \d, which holds "
# fmt: off
# These are stopped at start-up, and also if they begin only once the server serves.
AT_ANY_TIME = {
    "a move that drops w2": (leaving_w2_out_of("commit"), NOT_ARRIVED + "These of its tensors differ: w2_weight"),
    "a slot without w2": (leaving_w2_out_of("fill_slots"), NOT_ARRIVED + "These of its tensors differ: w2_weight"),
    "a slot that is not filled again": (filling_a_slot_only_once, NOT_ARRIVED),
    "a switch that is one layer off": (wrapping(Rank, "switch", switching_the_next_layer), NOT_ARRIVED),
    "receives in another order": (wrapping(Transport, "copy", receiving_in_another_order), NOT_ARRIVED),
    "a table from before a move": (wrapping(Balancer, "place", keeping_a_table_through_a_move), MISROUTED),
    "ranks with different maps": (
        wrapping(Balancer, "set_prefetched", forgetting_the_slots_on_one_rank), r"in layer \d, the ranks do not agree"),
    "the next row in prefill": (in_rows(lambda _, __, prefill: prefill), MISROUTED),
    "the next row in decode": (in_rows(lambda _, __, prefill: not prefill), MISROUTED),
    "the next row after the first step": (in_rows(is_later), MISROUTED),
}
AT_START_UP = AT_ANY_TIME | {
    "a replica of NaNs": (in_row(REPLICA, "w13_weight", lambda row: row.fill_(torch.nan)), NO_REPLICA + "w13_weight"),
    "a scale that is 1.9% off": (in_row(REPLICA, "w2_weight", lambda row: row.mul_(1.019)), NO_REPLICA + "w2_weight"),
    "two lines exchanged": (in_row(REPLICA, "w13_weight", exchange_two_lines), NO_REPLICA),
    "one rank's shared expert": (
        in_row(-1, "w2_weight", lambda row: row[3, 5].add_(1)), "row 12 of rank 1 does not hold the shared expert"),
    "a NaN in an expert's only row": (
        in_row(3, "w2_weight", lambda row: row[0, 0].fill_(torch.nan), LAST),
        "expert 13 in row 3 of rank 1 has a NaN or an infinity in w2_weight"),
    "the next row as the baseline": (in_rows(lambda _, balancer, __: balancer.paused), "as the baseline.*" + MISROUTED),
    "the next row for one token": (in_rows(lambda rows, *_: torch.tensor(len(rows) == 1)), MISROUTED),
    "the next row past 1,024 tokens": (in_rows(lambda rows, *_: beyond(1024)(rows)), MISROUTED),
    "the router takes the worst experts after the first step": (
        wrapping(TopK, "forward", lambda real, own, hidden, scores: real(own, hidden, scores * (1 - 100 * is_later()))),
        "the routers chose other experts"),
    "combine returns zeros": (in_results(torch.zeros_like), DIFFERS),
    "combine doubles": (in_results(lambda results: 2 * results), DIFFERS),
    "combine is wrong for one token": (in_results(lambda results: results * (len(results) != 1)), DIFFERS),
    "combine is wrong past 512 tokens": (in_results(lambda results: results * ~beyond(512)(results)[:, None]), DIFFERS),
    "combine is wrong after the first step": (in_results(lambda results: results.roll(int(is_later()), 0)), DIFFERS),
    "weights are applied twice": (in_routes(lambda routes: routes._replace(weights=routes.weights**2)), DIFFERS),
    "the runner applies weights twice": (in_the_runner(lambda own: own._replace(weight_of=own.weight_of**2)), DIFFERS),
    "only the first route is computed": (
        in_routes(lambda routes: routes._replace(ids=routes.ids.masked_fill(beyond(1)(routes.ids.T), -1))), DIFFERS),
    "the token beside the padding is lost": (
        in_routes(lambda routes: routes._replace(ids=routes.ids.where(routes.ids.roll(-1, 0) >= 0, -1))), DIFFERS),
    "a slot is taken for the first row": (
        in_routes(lambda routes: routes._replace(ids=routes.ids - (routes.ids % 13 == 10) * 10)), "slots.*" + DIFFERS),
    "the shared expert's weight": (wrapping(SparseBlock, "_with_shared", weighing_the_shared_expert_wrongly), DIFFERS),
    "the shared expert's row": (
        wrapping(Balancer, "rewrite", lowering_the_shared_row), "sent a route for the shared expert to row 9"),
}
WHILE_SERVING = AT_ANY_TIME | {
    "the next row in one layer": (in_rows(lambda *_: True, MIDDLE), f"in layer {MIDDLE}, rank . sent a route"),
    "slots outlast an update": (wrapping(Controller, "empty_slots", lambda *_: None), NOT_ARRIVED),
}
IN_A_STEP = {"a copy that is not made": (
    lambda runtime: mock.patch.object(runtime.rank.copier, "_copy"), NOT_ARRIVED)}
# With no balancer, SGLang's map chooses the rows.
IN_SGLANGS_MAP = {"maps that do not follow a move": (
    lambda runtime: mock.patch.object(runtime.rank, "experts", runtime.rank.experts._replace(switched=lambda *_: None)),
    MISROUTED)}
# fmt: on
LAUNCHES = {
    "moonep": ((*COPY_EAGERLY, "--enable-waterfill"), AT_START_UP, WHILE_SERVING),
    "shared": ((*COPY_EAGERLY, *SHARED), IN_A_STEP, IN_A_STEP),
    "exact": ((*COPY_EAGERLY, *EXACT), IN_A_STEP, IN_A_STEP),
    "static": (("--moe-a2a-backend", "deepep", "--ep-dispatch-algorithm", "static"), IN_SGLANGS_MAP, IN_SGLANGS_MAP),
}


def requests_of(step):
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.sampling.sampling_params import SamplingParams

    # Few words, and others in each batch, make loads that call for slots and moves.
    prompts = [[2 + step // 8 * 5 + token % 4 for token in each] for each in random_prompts([30, 20], seed=step)]
    requests = [Req(str(n), "", array("q", prompt), SamplingParams(temperature=0)) for n, prompt in enumerate(prompts)]
    for request in requests:
        request.full_untruncated_fill_ids, request.extend_end = request.origin_input_ids, len(request.origin_input_ids)
        request.prefix_len, request.logprob_start_len = 0, -1
    return requests


def serve(runner, runtime):
    """Take up to 100 steps, with a weight update in the middle. Every rank stops once any has been told to."""
    from sglang.benchmark.one_batch import decode, extend

    for step in range(100):
        if step == 50:
            runtime.weights_changed()
            for tensor in itertools.chain(*map(runtime.tensors_of, runtime.layers)):
                tensor[: runtime.rows.placed].mul_(-1)
        # A server's launcher would end the other rank. Here both finish the step first.
        with mock.patch.object(EpRuntime, "stop_on_mismatch"):
            if step % 4 == 0:
                runner.req_to_token_pool.clear()
                runner.token_to_kv_pool_allocator.clear()
                tokens, _, batch = extend(requests_of(step), runner)
            else:
                tokens, _ = decode(tokens, batch, runner)
        if stopped := next(filter(None, from_both(runtime.stop_on_mismatch)), None):
            return stopped
    runtime.rank.collectives.afterwards(int).result()
    return runtime.observer.audit | {"moves": runtime.observer.moves}


def from_both(function):
    try:
        function()
        own = None
    except (AuditError, LaunchError) as error:
        own = str(error)
    dist.all_gather_object(both := [None, None], own)
    return both


def outcome(plant, serving):
    from sglang.srt.runtime_context import get_resources

    # Each fault leaves the weights and the maps in another state, so the next starts from the checkpoint.
    get_resources().expert_location_metadata = None
    runner = model_runner()
    runtime = EpRuntime.current
    with ExitStack() as planted:
        if not serving:
            planted.enter_context(plant(runtime))
            return from_both(runtime.check)
        runtime.check()
        planted.enter_context(plant(runtime))
        return serve(runner, runtime)


@torch.no_grad()
def plant_each(launch):
    _, at_start_up, while_serving = LAUNCHES[launch]
    found = {(name, False): outcome(plant, False) for name, (plant, _) in at_start_up.items()}
    found |= {(name, True): outcome(plant, True) for name, (plant, _) in while_serving.items()}
    return found | {"none": outcome(nullcontext, True)}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    model = write_checkpoint(deepseek_v3_config(), tmp_path_factory.mktemp("v3"))
    common = ("--tp", "2", *INCREMENTAL, *KEEP_MOVING, *SMALL_MODEL, "--chunked-prefill-size", "4096")
    # Several experts travel at once, so that their order matters.
    common += ("--eplb-max-moves-per-step", "4")
    return {name: on_ranks(model, (*common, *own[0]), plant_each, name, ranks=2)[0] for name, own in LAUNCHES.items()}


@pytest.mark.parametrize(("launch", "fault"), [(name, fault) for name in LAUNCHES for fault in LAUNCHES[name][1]])
def test_the_start_up_check_stops_every_rank_and_names_the_fault(outcomes, launch, fault):
    (message,) = set(outcomes[launch][fault, False])
    assert re.search(f"start-up check failed.*{LAUNCHES[launch][1][fault][1]}", str(message)), message


@pytest.mark.parametrize(("launch", "fault"), [(name, fault) for name in LAUNCHES for fault in LAUNCHES[name][2]])
def test_the_audit_stops_a_fault_that_begins_later(outcomes, launch, fault):
    message = outcomes[launch][fault, True]
    assert re.search(f"audit stops the server.*{LAUNCHES[launch][2][fault][1]}", str(message)), message


@pytest.mark.parametrize("launch", LAUNCHES)
def test_with_no_fault_it_counts_what_it_has_checked_and_stops_nothing(outcomes, launch):
    counts = outcomes[launch]["none"]
    assert min(counts["experts"], counts["routes"], counts["moves"]) > 0, counts
