"""The expert distribution recorder.

Has the recorder take its counts from the balancer's kernel. With no balancer, has it count each route once, at the
router under `--deepep-mode auto`. Keeps a draft model's passes and routes out of it.

Why: its own counting is eight more kernels a layer, and raises in `auto` mode. With no all-to-all, every rank routes
every token, padding too, and the recorder sums over ranks. Each of a draft's passes would take a step of EPLB's
window, and V4's draft gives routes with no layer index, which raises.

Drop when: SGLang counts each route once in the kernel that maps it, in every mode, and ignores the draft's runner.

Has the recorder file each step's counts under the experts that its slots held at that step. Under EPLB, keeps what
the recorder's HTTP endpoints record apart from what EPLB counts. Has one rank write a dump, where several would.

Why: it converts all steps by the placement at the time of the dump, which is wrong if any layer has changed since. And
the endpoints and EPLB share one ring, so a start or a dump discards what the next rebalance would have seen, and a
stop leaves it blind.

Drop when: SGLang converts each step as it records it, and keeps EPLB's counts apart.
"""

import copy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.eplb import expert_distribution
from sglang.srt.eplb.expert_location import ExpertLocationMetadata
from sglang.srt.runtime_context import get_exec, get_server_args

from sglang_ep import compat
from sglang_ep.config import LEAST_RECORDED_STEPS, EpConfig
from sglang_ep.patches import hooks
from sglang_ep.runtime import EpRuntime
from sglang_ep.runtime.sglang_eplb import logical_counts

_RECORDER = "sglang.srt.eplb.expert_distribution"


def apply() -> None:
    hooks.around(f"{_RECORDER}._SinglePassGatherer.init_new", _gatherer)
    for name in ("_SelectExpertsSinglePassGatherer", "_DetailSinglePassGatherer"):
        hooks.around(f"{_RECORDER}.{name}.on_select_experts", _record_own_routes)
    hooks.after(f"{_RECORDER}.should_record_forward_pass", lambda wanted, _: wanted and not compat.running_draft())
    hooks.around(f"{_RECORDER}._ExpertDistributionRecorderReal._on_hook", _unless_draft)
    # A kernel that is given this counts every token, which with no all-to-all are not all the rank's own.
    hooks.around(f"{_RECORDER}._ExpertDistributionRecorderReal.get_current_pass_count_buffer", _if_all_tokens_count)

    hooks.assign("sglang.srt.eplb.expert_distribution._StatAccumulator", LogicalStatAccumulator)
    hooks.around("sglang.srt.eplb.expert_distribution.ExpertDistributionRecorder.init_new", _recorder)


class BalancerCounts(expert_distribution._SinglePassGatherer):
    def reset(self) -> None:
        """The runtime clears the counts before each step."""

    def collect(self) -> dict[str, torch.Tensor]:
        counts = EpRuntime.current.rank.step_counts() if EpRuntime.current else None
        assert counts
        return {"global_physical_count": counts.routed}


def _if_all_tokens_count(buffer: Callable[..., object], *args: object) -> object:
    return None if EpRuntime.current and EpRuntime.current.same_tokens else buffer(*args)


def _unless_draft(record: Callable[..., None], *args: object, **kwargs: object) -> None:
    if not compat.running_draft():
        record(*args, **kwargs)


def _gatherer(sglangs: Callable[..., object], metadata: ExpertLocationMetadata, rank: int) -> object:
    moe = get_exec().moe
    if moe.expert_distribution_recorder_mode in ("stat", "per_pass"):
        if EpConfig.of(get_server_args()).plan.balanced:
            return BalancerCounts(metadata, rank)
        if moe.moe_a2a_backend == "deepep" and moe.deepep_mode == "auto":
            return expert_distribution._SelectExpertsSinglePassGatherer(metadata, rank)
    return sglangs(metadata, rank)


def _record_own_routes(record: Callable[..., None], gatherer: object, layer_idx: int, topk_ids: torch.Tensor) -> None:
    if layer_idx is None:
        raise RuntimeError("Expert routes came with no layer index. Run each layer inside `with_current_layer`.")
    if runtime := EpRuntime.current:
        if runtime.balancer:
            topk_ids = runtime.balancer.as_routed(layer_idx, topk_ids)
        _, first, counted = runtime.tokens(len(topk_ids))
        if counted is not None:
            # A mask and not a slice, since a graph is replayed for any number of real tokens.
            own = torch.arange(len(topk_ids) - first, device=topk_ids.device) < counted
            topk_ids = torch.where(own[:, None], topk_ids[first:], -1)
    record(gatherer, layer_idx=layer_idx, topk_ids=topk_ids)


def _recorder(sglangs: Callable[..., object], metadata: ExpertLocationMetadata, rank: int) -> object:
    moe = get_exec().moe
    config = EpConfig.of(get_server_args())
    if config.plan.incremental or (config.measures and not config.plan.balanced and not moe.enable_eplb):
        return AlwaysCountingRecorder(metadata, rank)
    if moe.enable_eplb and moe.expert_distribution_recorder_mode in ("stat", "stat_approx"):
        return SharedRecorder(metadata, rank)
    return sglangs(metadata, rank)


class LogicalStatAccumulator(expert_distribution._StatAccumulator):
    """Keeps each step's counts by logical expert. SGLang keeps them by slot, and converts all by the latest map."""

    def __init__(self, metadata: ExpertLocationMetadata, rank: int) -> None:
        super().__init__(metadata, rank)
        self._live = metadata
        # The ring has a column for each slot. The first ones now are the experts, and the rest stay zero.
        in_order = torch.arange(metadata.num_physical_experts) % metadata.num_logical_experts
        self._expert_location_metadata = SimpleNamespace(
            physical_to_logical_map=in_order.to(metadata.physical_to_logical_map).expand(metadata.num_layers, -1),
            num_layers=metadata.num_layers,
            num_logical_experts=metadata.num_logical_experts,
            ep_size=metadata.ep_size,
        )

    def append(self, forward_pass_id: int, gatherer_key: str, data: dict[str, Any], outputs: dict[str, object]) -> None:
        expert_distribution._UtilizationRateAccumulatorMixin.append(self, forward_pass_id, gatherer_key, data, outputs)
        physical, placement = data["global_physical_count"], self._live.physical_to_logical_map
        self._global_physical_count_of_buffered_step.append(logical_counts(physical, placement, physical.shape[1]))

    def dump(self, output_mode: str) -> object:
        # SGLang writes on expert rank 0, and with no expert parallelism every rank is that.
        return super().dump("object" if torch.distributed.get_rank() else output_mode)

    def twin(self, steps: int) -> "LogicalStatAccumulator":
        """One with an empty ring of its own, which reports no balancedness."""
        twin, ring = copy.copy(self), self._global_physical_count_of_buffered_step.get_all()
        twin._enable = False
        twin._global_physical_count_of_buffered_step = expert_distribution._Buffer.init_new(
            ring.shape[1:], steps, ring.dtype, ring.device
        )
        return twin


class SharedRecorder(expert_distribution._ExpertDistributionRecorderReal):
    """SGLang's EPLB keeps its ring. The user's is another, which exists from a start until a dump after a stop."""

    def __init__(self, metadata: ExpertLocationMetadata, rank: int) -> None:
        self._users: LogicalStatAccumulator | None = None
        self._user_records = False
        super().__init__(metadata, rank)
        self._recording = True

    def start_record(self) -> None:
        # Until then, the call is SGLang's own.
        if self._recording:
            steps = get_exec().moe.expert_distribution_recorder_buffer_size
            self._users = None
            self._users = self._accumulator.twin(steps if steps < 0 else max(steps, LEAST_RECORDED_STEPS))
            self._user_records = True

    def stop_record(self) -> None:
        self._user_records = False

    def dump_record(self, output_mode: str = "file") -> object:
        if output_mode == "object":
            return super().dump_record(output_mode)
        # With no start, the user gets the steps since the last rebalance, and EPLB keeps them.
        (self._users or self._accumulator).dump(output_mode)
        if self._users and self._user_records:
            self._users.reset()
        else:
            self._users = None
        return None

    def _on_forward_pass_end(self, forward_pass_id: int, outputs: dict[str, object]) -> None:
        for key, gatherer in self._single_pass_gatherers.items() if self._record_current_pass else ():
            data = _collect(gatherer)
            self._accumulator.append(forward_pass_id, key, data, outputs)
            if self._users and self._user_records:
                self._users.append(forward_pass_id, key, data, outputs)


class AlwaysCountingRecorder(expert_distribution._ExpertDistributionRecorderReal):
    """Every step is counted for the runtime. Start, stop and dump act only on what the user records."""

    def __init__(self, metadata: ExpertLocationMetadata, rank: int) -> None:
        self._user_records = True
        super().__init__(metadata, rank)
        self._recording = True

    @property
    def recording(self) -> bool:
        return self._user_records

    def start_record(self) -> None:
        self._reset()
        self._user_records = True

    def stop_record(self) -> None:
        self._user_records = False

    def _on_forward_pass_end(self, forward_pass_id: int, outputs: dict[str, object]) -> None:
        if not self._record_current_pass:
            return
        for key, gatherer in self._single_pass_gatherers.items():
            data = _collect(gatherer)
            if self._user_records:
                self._accumulator.append(forward_pass_id, key, data, outputs)


def _collect(gatherer: Any) -> dict[str, torch.Tensor]:
    data = gatherer.collect()
    if (runtime := EpRuntime.current) and runtime.config.measures and not runtime.balancer:
        runtime.recorded(data["global_physical_count"])
    return data
