"""Planted faults, each of which the start-up check must stop and name. All are in the last layer, or in every one."""

import re
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from devtools.runtime import on_ranks
from sglang_ep.balancing.balancer import Balancer
from sglang_ep.balancing.mover import Mover
from sglang_ep.config import LaunchError
from sglang_ep.runtime import EpRuntime
from sglang_ep.runtime.startup import routes
from support.checkpoints import deepseek_v3_config, write_checkpoint
from support.oracle import COPY_EAGERLY, INCREMENTAL, SMALL_MODEL
from support.runner import model_runner

pytestmark = [pytest.mark.slow, pytest.mark.each_release]

# Rank 1's last four placed rows are replicas of experts 0 to 3.
LAST, REPLICA = 3, 8


def in_row(row, name, change):
    def plant(runtime):
        if dist.get_rank():
            change(getattr(runtime.layers[LAST], name)[row])
        return mock.patch.dict({})

    return plant


def in_rows(wrong):
    """wrong: is given the balancer, whether it splits, and its rows in the last layer."""
    rewrite = Balancer.rewrite

    def planted(balancer, layer, ids, tokens, *, split):
        rows = rewrite(balancer, layer, ids, tokens, split=split)
        return wrong(balancer, split, rows) if layer == LAST else rows

    return lambda _: mock.patch.object(Balancer, "rewrite", planted)


def leaving_w2_out_of(method):
    whole = getattr(Mover, method)

    def planted(mover, given):
        tensors_of = mover._tensors_of
        with mock.patch.object(mover, "_tensors_of", lambda layer: tensors_of(layer)[: 1 if layer == LAST else None]):
            whole(mover, given)

    return lambda _: mock.patch.object(Mover, method, planted)


@contextmanager
def a_graph_that_keeps_its_first_answer(_):
    with mock.patch.multiple(routes, has_graphs=lambda _: True, captured=lambda way: mock.Mock(return_value=way())):
        yield


def in_the_shared_column(_):
    with_shared = Balancer.with_shared
    return mock.patch.object(Balancer, "with_shared", lambda *args: with_shared(*args) - torch.tensor([0, 0, 0, 1]))


def exchange_two_lines(weight):
    weight[[0, 1]] = weight[[1, 0]]


IN_A_REPLICA = f"layer {LAST},.* in a replica, row {REPLICA} of rank 1 is no copy of expert 2's home.*rows: "
# fmt: off
FAULTS = {
    "a replica of NaNs": (in_row(REPLICA, "w13_weight", lambda row: row.fill_(torch.nan)), IN_A_REPLICA + "w13_weight"),
    "one NaN": (in_row(REPLICA, "w2_weight", lambda row: row[3, 5].fill_(torch.nan)), IN_A_REPLICA + r"w2_weight\."),
    "a scale that is 1.9% off": (in_row(REPLICA, "w2_weight", lambda row: row.mul_(1.019)), IN_A_REPLICA),
    "two lines exchanged": (in_row(REPLICA, "w13_weight", exchange_two_lines), IN_A_REPLICA),
    "a move that drops w2": (leaving_w2_out_of("commit"), rf"layer {LAST},.* after a trial move, .*rows: w2_weight\."),
    "a slot without w2": (leaving_w2_out_of("fill_slots"), rf"layer {LAST},.* in a prefetch slot, .*rows: w2_weight\."),
    "the next row": (in_rows(lambda _, __, rows: rows + 1), f"layer {LAST},.* a route to expert 0 was sent to row 1 "),
    "the next row in prefill": (in_rows(lambda _, split, rows: rows + split), "in prefill"),
    "the next row in decode": (in_rows(lambda _, split, rows: rows + (not split)), "in decode"),
    "the next row once on": (in_rows(lambda balancer, _, rows: rows + (not balancer.paused)), "in prefill, on rank"),
    "the next slot": (in_rows(lambda balancer, _, rows: rows - (rows % balancer.rows.width >= 10).int()), "elsewhere"),
    "a graph that does not follow the tables": (a_graph_that_keeps_its_first_answer, "replayed from a CUDA graph"),
    "the shared expert's column": (in_the_shared_column, "when the shared expert's was added"),
}
# fmt: on


def outcome(runtime):
    try:
        runtime.check()
    except LaunchError as error:
        return str(error)
    return "passed"


@torch.no_grad()
def plant_each():
    model_runner()
    runtime, found = EpRuntime.current, {}
    tensors = [tensor for layer in runtime.layers for tensor in runtime.tensors_of(layer)]
    whole = [tensor.clone() for tensor in tensors]
    nan_at_home = in_row(3, "w2_weight", lambda row: row[0, 0].fill_(torch.nan))
    for name, (plant, _) in (FAULTS | {"at home": (nan_at_home, "")}).items():
        with plant(runtime), mock.patch.dict(runtime.layers, {LAST: runtime.layers[LAST]}, clear=name == "at home"):
            found[name] = outcome(runtime)
        for tensor, saved in zip(tensors, whole, strict=True):
            tensor.copy_(saved)
    return found | {"none": outcome(runtime)}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    model = write_checkpoint(deepseek_v3_config(), tmp_path_factory.mktemp("v3"))
    flags = ("--tp", "2", *COPY_EAGERLY, *INCREMENTAL, "--enable-waterfill", *SMALL_MODEL)
    return on_ranks(model, flags, plant_each, ranks=2)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_stops_every_rank_and_is_named(ranks, fault):
    (message,) = {found[fault] for found in ranks}
    assert re.search(FAULTS[fault][1], message), message


def test_a_nan_in_a_home_is_blamed_on_its_own_row(ranks):
    assert "expert 13, in row 3 of rank 1, has a NaN or an infinity in w2_weight" in ranks[0]["at home"]


def test_with_no_fault_it_passes(ranks):
    assert [found["none"] for found in ranks] == ["passed"] * 2
