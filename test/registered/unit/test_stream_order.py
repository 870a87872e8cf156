"""How weights travel on a GPU: when, on which stream, and with no wait on the host.

The device here is `meta`, which has no values, so that any read back raises. Streams and NCCL are stood in for.
"""

from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sglang_ep.balancing import audit, balancer, rank
from sglang_ep.balancing.audit import Audited
from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.moonep.peer_slots import PeerCopier
from sglang_ep.balancing.observer import Observer
from sglang_ep.balancing.rank import Rank, RankExperts
from sglang_ep.balancing.replay import LocalMessages
from sglang_ep.balancing.sender import WeightSender
from sglang_ep.balancing.timers import StepTimer
from sglang_ep.balancing.windows import summed
from sglang_ep.config import EpConfig, Plan
from sglang_ep.distributed.transport import Transport
from sglang_ep.planning.cost.model import Costs
from sglang_ep.planning.dispatch.plain import slots_of_experts
from sglang_ep.planning.transfers import copy_sources
from sglang_ep.runtime.sglang_eplb import switch_layer
from support.planners import plan_in_one_step

META, LAYERS = torch.device("meta"), 3
# The second rank has all the hot experts.
ROUTES = np.tile([10, 10, 10, 10, 900, 800, 700, 600], (LAYERS, 1))


class Gpu(TorchDispatchMode):
    """Logs what a host would queue, as (what, stream), and each time that it would wait."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.log, self.waits, self.stream, self.in_forward = [], [], "serving", False
        event = SimpleNamespace(wait=lambda: self.queue("wait for the side stream"))
        side = SimpleNamespace(wait_stream=lambda _: self.queue("side stream waits"), record_event=lambda: event)
        for name, stand_in in {"current_stream": object, "stream": self._on_side, "Stream": lambda _: side}.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)
        monkeypatch.setattr(dist, "P2POp", lambda _, tensor, **peer: SimpleNamespace(tensor=tensor, **peer))
        monkeypatch.setattr(dist, "batch_isend_irecv", self._exchange)
        monkeypatch.setattr(dist, "all_reduce", self._all_reduce)

    def queue(self, what):
        self.log.append((what, self.stream, self.in_forward))

    def beside_the_forward_pass(self):
        """The kernels that are on another stream, or that the serving stream does not wait for at once."""
        names = [what for what, *_ in self.log]
        unjoined = [what for what, after in zip(names, [*names[1:], ""], strict=True) if what == "nccl" != after[:4]]
        return unjoined + [what for what, stream, _ in self.log if stream == "side" and what != "copy engine"]

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, str(function)
        devices = {leaf.device for leaf in tree_leaves(args) if torch.is_tensor(leaf)} | {kwargs.get("device")}
        if META in devices:
            self.queue(name)
            crosses = torch.device("cpu") in devices and name.startswith(("aten.copy_", "aten._to_copy"))
            if crosses and not (kwargs.get("non_blocking") or args[2:] == (True,)):
                self.waits.append(name)
        return function(*args, **kwargs)

    @contextmanager
    def _on_side(self, _):
        self.stream = "side"
        yield
        self.stream = "serving"

    def _exchange(self, _):
        self.queue("nccl")
        return [SimpleNamespace(wait=lambda *timeout: (self.queue("nccl joined"), self.waits.extend(timeout)))]

    def _all_reduce(self, tensor, **_):
        if tensor.is_cpu:
            self.waits.append("a collective on the host")
        self.queue("fence")


def build(gpu, monkeypatch, **options):
    """The first of two ranks. Its peer's counts, votes and plans are played here."""
    config = EpConfig(**options, moonep_prefetch_slots=1, plan=Plan(True, True, True))
    tensors = [[torch.empty(5, 6, 7, device=META).mT, torch.empty(5, device=META)] for _ in range(LAYERS)]
    placements, ranks = np.tile(np.arange(8), (LAYERS, 1)), LocalMessages(plan_in_one_step)
    ranks.group = None
    pages = SimpleNamespace(copy=lambda *_: gpu.queue("copy engine"))
    peers = mock.Mock(addresses=dict.fromkeys(np.ndindex(2, LAYERS), (0, 0)))
    sums = mock.Mock(submit=lambda *_: summed(ROUTES), is_first=False, fetch=lambda _: lambda: None)
    for name, stand_in in {
        "GlooMessages": ranks,
        "HostCollectives": sums,
        "pages_for": pages,
        "PeerWeights": peers,
    }.items():
        monkeypatch.setattr(rank, name, lambda *_, stand_in=stand_in: stand_in)
    peers.paged.saved_bytes = 0
    monkeypatch.setattr(balancer, "kernels_for", lambda _: None)
    kernels = mock.Mock(add_checksums=lambda *_: gpu.queue("checksum"))
    monkeypatch.setattr(audit, "audit_kernels_for", lambda _: kernels)
    monkeypatch.setattr(rank, "clock_for", lambda _: lambda *_: gpu.queue("stamp"))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    monkeypatch.setattr(StepTimer, "take_fit", lambda _: None)

    maps = {
        "physical_to_logical_map": placements,
        "logical_to_all_physical_map": [slots_of_experts(placements[0], 8)] * 3,
    }
    metadata = SimpleNamespace(
        **{name: torch.tensor(np.array(rows), device=META) for name, rows in maps.items()},
        **{f"{name}_cpu": torch.tensor(np.array(rows)) for name, rows in maps.items()},
        logical_to_all_physical_map_num_valid=torch.ones(LAYERS, 8, device=META),
        logical_to_rank_dispatch_physical_map=torch.ones(LAYERS, 8, device=META),
        **{"num_logical_experts": 8, "ep_size": 2, "_refresh_mega_gate_maps": lambda: None},
    )
    transport = Transport(mock.Mock(dist.ProcessGroup, rank=lambda: 0, size=lambda: 2), timedelta(seconds=120))
    experts = RankExperts(
        placements, range(LAYERS), tensors.__getitem__, META, lambda *new: switch_layer(metadata, *new, rank=0, nodes=1)
    )
    experts = experts._replace(timed=range(LAYERS), audited=Audited(lambda layer: dict(enumerate(tensors[layer]))))
    return Rank(Deployment(config, 2, 1, Costs(0, 0, 0), interval=8), experts, transport, str, Observer()), ranks


def serve(monkeypatch, **options):
    """Prefill until slots have been filled and experts have moved. Returns the `Gpu`."""
    gpu = Gpu(monkeypatch)
    parts, ranks = build(gpu, monkeypatch, **options)
    parts.audit.weights_loaded()
    gpu.log.clear()
    with gpu:
        for _ in range(16):
            ranks.steps += 1
            parts.before_step("prefill")
            gpu.in_forward = True
            for layer in range(LAYERS):
                parts.before_dispatch(layer)
                gpu.queue("dispatch")
                parts.after_dispatch(layer)
                gpu.queue("experts")
            gpu.in_forward = False
            parts.after_step()
            assert not parts.audit.fault()
    assert any(what == "checksum" for what, *_ in gpu.log)
    assert parts.observer.slots.copies > 0
    assert parts.observer.last_rebalance["moves"] > 0
    return gpu


@pytest.mark.parametrize("memory", ["per-layer", "shared"])
def test_no_kernel_of_ours_runs_beside_the_forward_pass_and_the_host_never_waits(monkeypatch, memory):
    gpu = serve(monkeypatch, moonep_slot_memory=memory)
    assert (gpu.beside_the_forward_pass(), gpu.waits) == ([], [])
    assert {in_forward for what, _, in_forward in gpu.log if what == "nccl"} == {False}
    assert any(what == "copy engine" for what, *_ in gpu.log) == (memory == "shared")


def time_layers(timer):
    for layer, span in np.ndindex(LAYERS, 3):
        if timer.start(layer, span):
            timer.stop(layer, span)


def test_timing_and_a_trial_read_nothing_back_and_never_wait(monkeypatch):
    parts, ranks = build(gpu := Gpu(monkeypatch), monkeypatch)
    parts.controller.requests.ask_trial(600)
    with gpu:
        for _ in range(80):
            ranks.steps += 1
            parts.before_step("prefill")
            time_layers(parts.times.steps)
            parts.after_step()
    assert (gpu.beside_the_forward_pass(), gpu.waits) == ([], [])
    # A pair's two blocks and the steps before them, each with two times and the batch's five sizes.
    assert parts.collectives.gather.call_args.args[0].shape == (2 * 8 + 9, 2 + 5)
    assert sum(what == "stamp" for what, *_ in gpu.log) > 8 * 6 * LAYERS


def test_a_graph_has_the_stamps_of_a_few_layers_and_a_step_that_is_not_timed_has_none(monkeypatch):
    parts, _ = build(gpu := Gpu(monkeypatch), monkeypatch)
    for capturing, stamps in ((False, 0), (True, 6)):
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda capturing=capturing: capturing)
        gpu.log.clear()
        time_layers(parts.times.steps)
        assert len(gpu.log) == stamps


def test_no_peer_reads_an_expert_while_it_is_written(monkeypatch):
    commit = WeightSender.commit
    monkeypatch.setattr(WeightSender, "commit", lambda *args: (marks.append("write"), commit(*args)))
    monkeypatch.setattr(Transport, "fence", lambda *_: marks.append("|"))
    marks = []
    serve(monkeypatch, moonep_slot_memory="shared")
    # The first is at start-up.
    between_fences = "".join(marks[1:]).split("|")
    assert len(between_fences) > 2
    assert [bool(writes) for writes in between_fences] == [bool(index % 2) for index in range(len(between_fences))]


def test_a_kernel_on_the_side_stream_would_be_caught(monkeypatch):
    monkeypatch.setattr(PeerCopier, "_copy", lambda *_: torch.empty(1, device=META).add_(1))
    assert "aten.add_.Tensor" in serve(monkeypatch, moonep_slot_memory="shared").beside_the_forward_pass()


def test_a_transfer_that_the_next_step_does_not_wait_for_would_be_caught(monkeypatch):
    monkeypatch.setattr(Transport, "_exchange", lambda _, *both: dist.batch_isend_irecv(both))
    assert "nccl" in serve(monkeypatch).beside_the_forward_pass()


@pytest.mark.parametrize(
    ("target", "name", "fault"),
    [
        (Transport, "_exchange", lambda *_: dist.batch_isend_irecv([])[0].wait(timedelta(seconds=1))),
        (WeightSender, "stage", lambda *_: torch.empty(1, device=META).copy_(torch.zeros(1))),
        (WeightSender, "stage", lambda *_: dist.all_reduce(torch.zeros(1))),
    ],
    ids=["a timeout", "an upload from pageable memory", "a vote"],
)
def test_a_wait_on_the_host_would_be_caught(monkeypatch, target, name, fault):
    monkeypatch.setattr(target, name, fault)
    assert serve(monkeypatch).waits


def test_a_shared_slots_copies_overlap_the_layer_before_and_its_experts_wait_for_them(monkeypatch):
    log = [
        what
        for what, *_ in serve(monkeypatch, moonep_slot_memory="shared").log
        if not what.startswith(("aten", "stamp", "checksum"))
    ]
    copies, joined = ["side stream waits", "copy engine", "copy engine"], ["dispatch", "wait for the side stream"]
    step = [*copies, *copies, *joined, "experts", *copies, *joined, "experts", *joined, "experts"]
    first = log.index("side stream waits")
    assert log[first : first + len(step)] == step


def test_a_copy_comes_from_its_own_node_and_holders_share_the_sends():
    # Expert 0 is on ranks 0, 1 and 4, in two nodes of four. All other ranks want it.
    resident, wanted = np.array([[0, 0, 1, 2, 0, 3, 4, 5], [-1, -1, 0, 0, -1, 0, 0, 0]])[..., None]
    assert copy_sources(resident, wanted, 4)[:, [0, 2]].tolist() == [[0, 2], [1, 3], [4, 5], [4, 6], [4, 7]]
