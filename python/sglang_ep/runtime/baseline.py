"""What plain SGLang would run in place of this launch's balancing."""

import numpy as np
import torch
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.eplb import eplb_algorithms
from sglang.srt.eplb.expert_location import ModelConfigForExpertLocation, get_global_expert_location_metadata
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.runtime_context import get_exec, get_parallel, get_server_args

from sglang_ep.config import EpConfig


def baseline_dispatch(config: EpConfig) -> str:
    if not config.plan.balanced:
        return "static" if get_exec().moe.ep_dispatch_algorithm == "static" else "dynamic"
    if config.ep_baseline_dispatch != "auto":
        return config.ep_baseline_dispatch
    asked = get_server_args().ep_dispatch_algorithm
    return "dynamic" if asked == "dynamic" or get_moe_a2a_backend().is_none() else "static"


class SglangsPlanner:
    """A `PlanBaseline` that calls SGLang's own algorithm, on the host."""

    def __init__(self, config: EpConfig, model_config: ModelConfig) -> None:
        metadata, nodes = get_global_expert_location_metadata(), get_parallel().nnodes
        groups = ModelConfigForExpertLocation.from_model_config(model_config).num_groups
        self.algorithm = eplb_algorithms.compute_algorithm(
            raw_algorithm=config.ep_baseline_algorithm, num_groups=groups, num_nodes=nodes
        )
        self._layout = {
            "num_physical_experts": metadata.num_physical_experts,
            "num_local_physical_experts": metadata.num_local_physical_experts,
            "num_groups": groups,
            "num_nodes": nodes,
        }

    def __call__(self, load: np.ndarray) -> np.ndarray:
        counts = torch.from_numpy(load)
        placement, *_ = eplb_algorithms.rebalance_experts(
            tokens_per_expert=counts, algorithm=self.algorithm, **self._layout
        )
        return placement.numpy().astype(np.int64)
