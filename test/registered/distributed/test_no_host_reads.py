"""What `balanced` adds to a layer, through SGLang's own router and recorder, on the branch that CUDA takes.

The tensors are on the `meta` device, which has no values, so any read back to the host raises.
"""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import triton
from torch.utils._python_dispatch import TorchDispatchMode

from devtools.runtime import load_model, model_config, on_ranks
from support.checkpoints import RELEASED_V3_KEYS, deepseek_v3_config, write_checkpoint

pytestmark = pytest.mark.slow

FLAGS = ("--tp", "2", "--enable-eplb", "--eplb-algorithm", "incremental", "--ep-num-redundant-experts", "4")
BACKENDS = {"deepep": ("--moe-a2a-backend", "deepep"), "none": ("--ep-size", "2")}
# These launch nothing.
FREE = ("aten.empty", "aten.new_empty")


class Spy(TorchDispatchMode):
    """Lists torch's operations, collectives among them, and Triton's launches."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not str(function).startswith(FREE):
            self.seen.append(str(function))
        return function(*args, **kwargs or {})

    def watch(self, function):
        with self, mock.patch.object(triton.JITFunction, "run", lambda jit, *_, **__: self.seen.append(jit.__name__)):
            try:
                function()
            except (RuntimeError, NotImplementedError) as error:
                self.seen.append(f"raised {error}")
        return self.seen


def run_all():
    from sglang.srt.eplb import expert_distribution, expert_location
    from sglang.srt.layers.moe import topk
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
    from sglang.srt.model_executor.forward_context import ForwardContext, forward_context

    from sglang_ep.balancing.audit import Audit, Audited
    from sglang_ep.balancing.balancer import Balancer
    from sglang_ep.kernels.balance import Source
    from sglang_ep.planning.cost.crossings import Links
    from sglang_ep.runtime import EpRuntime

    metadata = expert_location.compute_initial_expert_location_metadata(model_config(), dist.get_rank())
    expert_location.set_global_expert_location_metadata(metadata)
    recorder = expert_distribution.ExpertDistributionRecorder.init_new(metadata, dist.get_rank())
    expert_distribution.set_global_expert_distribution_recorder(recorder)
    runtime = EpRuntime.current = EpRuntime(load_model(), model_config())
    served, meta = runtime.balancer, torch.device("meta")
    balancer = runtime.balancer = runtime.rank.balancer = Balancer(
        served.placements, served.rows, served.source, None, meta
    )
    topk._is_cuda = True
    parts = Audited(dict), balancer, [], dist.get_rank(), meta, None
    audit = runtime.audit = Audit(*parts, shared=0, slots_in_step=False)
    # Layer 1 is not sampled in a phase's first step.
    audit.before_step("decode")

    hidden, weights, ids = (
        torch.empty(40, 8, device=meta),
        torch.empty(40, 2, device=meta),
        torch.empty(40, 2, device=meta).int(),
    )
    router = topk.TopK(2, layer_id=1, custom_routing_function=lambda **_: (weights, ids))
    router.bind_runner_backend(None)
    live = torch.empty((), dtype=torch.int32, device=meta)

    def route(mode):
        batch = ForwardBatch.__new__(ForwardBatch)
        vars(batch).update(forward_mode=mode, num_token_non_padded=live)
        with forward_context(ForwardContext(SimpleNamespace()), forward_batch=batch), recorder.with_current_layer(1):
            router.forward_native(hidden, hidden)

    seen = {
        mode.name: Spy().watch(lambda mode=mode: route(mode))
        for mode in (ForwardMode.EXTEND, ForwardMode.DECODE, ForwardMode.TARGET_VERIFY)
    }
    runtime.balancer = runtime.rank.balancer = Balancer(
        served.placements, served.rows, Source(0, 2, crossing=1), 0, meta, top_k=2, links=Links(1)
    )
    seen["joint"] = Spy().watch(lambda: route(ForwardMode.EXTEND))
    runtime.balancer = runtime.rank.balancer = balancer
    with mock.patch.object(audit, "every_step", True):
        seen["audited"] = Spy().watch(lambda: route(ForwardMode.DECODE))
    faults = {"read": lambda: ids.max().item(), "copy": ids.cpu, "collective": lambda: dist.all_reduce(on_host)}
    on_host = torch.zeros(1)
    for name, fault in faults.items():
        with mock.patch.object(balancer, "rewrite", lambda *_, fault=fault, **__: (fault(), (ids, None))[1]):
            seen[name] = Spy().watch(lambda: route(ForwardMode.EXTEND))
    return seen


@pytest.fixture(scope="module", params=BACKENDS)
def seen(request, tmp_path_factory):
    checkpoint = write_checkpoint(deepseek_v3_config(**RELEASED_V3_KEYS), tmp_path_factory.mktemp("v3"))
    return on_ranks(checkpoint, (*FLAGS, *BACKENDS[request.param]), run_all, ranks=2)[0]


def test_a_layer_takes_two_launches_in_prefill_and_one_in_decode_and_nothing_else(seen):
    assert seen["EXTEND"] == ["count_routes", "split_routes"]
    assert seen["joint"] == ["choose_jointly"]
    assert seen["DECODE"] == seen["TARGET_VERIFY"] == ["_look_up"]


def test_the_audit_adds_one_launch_to_a_layer_that_it_samples(seen):
    assert seen["audited"] == ["_look_up", "_check_routes"]


def test_a_host_read_or_a_collective_would_be_seen(seen):
    assert seen["read"][-1].startswith("raised")
    assert seen["copy"][-1].startswith("raised")
    assert seen["collective"] == ["c10d.allreduce_.default"]
