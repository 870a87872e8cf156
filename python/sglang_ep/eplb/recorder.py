"""SGLang's recorder, made safe to use while experts move."""

from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.eplb import expert_distribution
from sglang.srt.runtime_context import get_exec

from sglang_ep.eplb.window import LoadWindow, logical_counts


class LogicalStatAccumulator(expert_distribution._StatAccumulator):
    """Keeps each step's counts by logical expert. SGLang keeps them by slot, and converts all by the latest map."""

    def __init__(self, metadata: Any, rank: int) -> None:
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

    def append(self, forward_pass_id: int, gatherer_key: str, data: dict[str, Any], outputs: dict[str, Any]) -> None:
        expert_distribution._UtilizationRateAccumulatorMixin.append(self, forward_pass_id, gatherer_key, data, outputs)
        physical, placement = data["global_physical_count"], self._live.physical_to_logical_map
        self._global_physical_count_of_buffered_step.append(logical_counts(physical, placement, physical.shape[1]))


class AlwaysCountingRecorder(expert_distribution._ExpertDistributionRecorderReal):
    """Every step goes into the rebalancer's window. Start, stop and dump act only on what the user records."""

    def __init__(self, metadata: Any, rank: int) -> None:
        steps, device = get_exec().moe.eplb_rebalance_num_iterations, metadata.physical_to_logical_map.device
        self.window = LoadWindow(metadata.num_layers, metadata.num_logical_experts, steps, device)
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

    def _on_forward_pass_end(self, forward_pass_id: int, outputs: dict[str, Any]) -> None:
        if not self._record_current_pass:
            return
        for key, gatherer in self._single_pass_gatherers.items():
            data = gatherer.collect()
            self.window.add(data["global_physical_count"], self._expert_location_metadata.physical_to_logical_map)
            if self._user_records:
                self._accumulator.append(forward_pass_id, key, data, outputs)
