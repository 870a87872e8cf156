"""The balancer's Numba kernels, against `split_routes` and against what the rows hold."""

import numpy as np
import pytest
import torch

from sglang_ep import route_tokens, split_routes
from sglang_ep.planning.cost.crossings import unit_of
from sglang_ep.planning.dispatch.plain import static_targets
from sglang_ep.planning.dispatch.replica_table import TURNS
from support.kernel_cases import CASES, JOINT_CASES, Case, build, run


def live_routes(case, ids):
    return (
        (ids >= 0)
        & (ids < case.experts)
        & (torch.arange(len(ids)) < (len(ids) if case.live is None else case.live))[:, None]
    )


@pytest.mark.parametrize("split", [False, True], ids=["table", "split"])
@pytest.mark.parametrize("name", CASES | JOINT_CASES)
def test_a_route_goes_to_a_row_of_its_expert_and_is_counted_there(name, split):
    case = (CASES | JOINT_CASES)[name]
    balancer, ids, tokens = build(case)
    given, rows = ids.clone(), balancer.rewrite(1, ids, tokens, prefill=split).rows
    assert torch.equal(ids, given)
    assert (rows.shape, rows.dtype) == (ids.shape, ids.dtype)
    live, real = live_routes(case, ids), case.tokens if case.live is None else case.live
    assert balancer.held[1].ravel()[rows[live].numpy()].tolist() == ids[live].tolist()
    assert torch.equal(rows[:real][~live[:real]], ids[:real][~live[:real]]), "an id that is no expert's has changed"
    assert (rows[real:] == -1).all()

    first, counted = case.counted or (0, case.tokens)
    window, counts = slice(first, first + counted), balancer.step_counts()
    assert torch.equal(counts.computed[1], rows[window][live[window]].bincount(minlength=balancer.rows.total).int())
    assert torch.equal(counts.by_expert[1], ids[window][live[window]].bincount(minlength=case.experts).int())
    assert not counts.computed[0].any()


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.paused and not case.slowness])
def test_split_routes_states_what_the_kernel_does(name):
    case = CASES[name]
    balancer, ids, tokens = build(case)
    rows, live = balancer.rewrite(1, ids, tokens, prefill=True).rows, live_routes(case, ids)
    done = np.zeros((case.experts, case.ranks), np.int64)
    np.add.at(done, (ids[live].numpy(), rows[live].numpy() // balancer.rows.width), 1)
    stated = split_routes(
        done.sum(axis=1), balancer.held[1], rank=None if case.rank < 0 else case.rank, nodes=case.nodes
    )
    assert np.array_equal(done, stated)


@pytest.mark.parametrize("split", [False, True], ids=["table", "balanced"])
@pytest.mark.parametrize("name", [name for name, case in (CASES | JOINT_CASES).items() if case.rank >= 0])
def test_the_crossings_and_the_shared_experts_are_counted_where_they_go(name, split):
    case = (CASES | JOINT_CASES)[name]
    balancer, ids, tokens = build(case)
    rows, with_shared = balancer.rewrite(1, ids, tokens, prefill=split)
    live, width = live_routes(case, ids), balancer.rows.width
    static = static_targets(balancer.placements[1], case.ranks, case.nodes)[case.rank] // balancer.rows.placed
    if case.dynamic:
        replicas = (np.flatnonzero(balancer.placements[1] == expert) for expert in range(case.experts))
        static = np.array([slots[case.rank % len(slots)] for slots in replicas]) // balancer.rows.placed
    to = [(row[own] // width).tolist() for row, own in zip(rows, live, strict=True)]
    plain, by_rank = [static[each[own].numpy()].tolist() for each, own in zip(ids, live, strict=True)], [0] * case.ranks
    if case.shared:
        spaced, columns = with_shared.tensor_split([case.top_k], dim=1)
        assert torch.equal(spaced, torch.where(live, rows + rows // width * case.shared, rows))
        for ranks, own in zip(to, columns.tolist(), strict=True):
            rank = own[0] // (width + case.shared)
            assert own == [rank * (width + case.shared) + width + n if ranks else -1 for n in range(case.shared)]
            assert not ranks or rank == case.rank or (split and not case.paused)
            by_rank[rank] += case.shared * bool(ranks)
            ranks += [rank] * bool(ranks)

    def crossings(each_token):
        unit, distinct = unit_of(case.ranks, case.nodes), set if split and case.once else list
        return sum(len(distinct(r // unit for r in own if r // unit != case.rank // unit)) for own in each_token)

    expected = [sum(map(bool, to)), crossings(plain), crossings(to), *by_rank]
    assert balancer.step_counts().traffic[1].tolist() == expected


@pytest.mark.parametrize("shared", [0, 1])
@pytest.mark.parametrize("cost", [0, 0.5, 6.4])
@pytest.mark.parametrize("nodes", [1, 2])
def test_route_tokens_states_what_the_balancer_does(nodes, cost, shared):
    case = Case(700, 4, 24, 6, 12, rank=4, nodes=nodes, prefetch=1, crossing=cost, shared=shared)
    balancer, ids, tokens = build(case)
    ids[ids == case.experts] = -1
    rows, with_shared = balancer.rewrite(1, ids, tokens, prefill=True)
    done = (with_shared if shared else rows) // (balancer.rows.width + shared)
    stated = route_tokens(ids, balancer.held[1], rank=4, nodes=nodes, shared=bool(shared), crossing_cost=cost)
    assert np.array_equal(done, stated)


def test_a_graph_that_has_the_joint_choice_gives_plain_dispatch_during_a_pause():
    case = JOINT_CASES["joint, paused"]
    rows, *_, with_shared = run(case, split=True)
    balancer, ids, _ = build(case)
    live, static = live_routes(case, ids), static_targets(balancer.placements[1], case.ranks, 1)[case.rank]
    assert rows[live].tolist() == static[ids[live]].tolist()
    assert set((with_shared[:, -1] // (balancer.rows.width + 1)).tolist()) == {case.rank}


@pytest.mark.parametrize("case", [CASES["paused"], JOINT_CASES["joint, paused, dynamic"]], ids=["split", "joint"])
def test_a_graph_that_is_paused_under_dynamic_dispatch_rotates_the_replicas_by_token(case):
    (rows, *_), (balancer, ids, _) = run(case, split=True), build(case)
    replicas = [np.flatnonzero(balancer.placements[1] == expert) for expert in range(case.experts)]
    assert max(map(len, replicas)) > 2
    for token, route in live_routes(case, ids).nonzero().tolist():
        own = replicas[ids[token, route]]
        assert rows[token, route] == own[(token + max(case.rank, 0)) % len(own)]


def test_as_routed_is_what_static_or_dynamic_dispatch_would_have_done():
    for name in ("odd sizes", "the same tokens on every rank"):
        case = CASES[name]
        balancer, ids, tokens = build(case)
        balancer.rewrite(1, ids, tokens, prefill=True)
        by_expert, routed, *_ = (part[1].numpy() for part in balancer.step_counts())
        placement = balancer.placements[1]
        assert np.array_equal(np.bincount(placement, routed), by_expert)
        if case.rank < 0:
            assert (np.abs(routed - (by_expert / np.bincount(placement))[placement]) < 1).all()
        else:
            assert np.array_equal(routed[static_targets(placement, case.ranks, case.nodes)[case.rank]], by_expert)


def test_a_move_and_a_new_table_are_written_where_a_graph_reads():
    balancer, ids, tokens = build(CASES["padding"])
    addresses = [tensor.data_ptr() for tensor in balancer._layers[1]]
    moved = balancer.placements[1, ::-1].copy()
    balancer.place(np.array([1]), moved[None])
    live = live_routes(CASES["padding"], ids)
    for split in (True, False):
        assert moved[balancer.rewrite(1, ids, tokens, prefill=split).rows[live]].tolist() == ids[live].tolist()
    first_slots = np.unique(moved, return_index=True)[1]
    balancer.set_turns(np.array([1]), first_slots[None, :, None].repeat(TURNS, axis=2))
    assert balancer.rewrite(1, ids, tokens, prefill=False).rows[live].tolist() == first_slots[ids[live]].tolist()
    assert addresses == [tensor.data_ptr() for tensor in balancer._layers[1]]


@pytest.mark.parametrize("case", [Case(9, 2, 8, 2, 0), Case(9, 2, 256, 160, 224)], ids=["no replicas", "too wide"])
def test_where_the_split_cannot_run_the_table_serves(case):
    torch.testing.assert_close(run(case, split=True)[:2], run(case, split=False)[:2])
