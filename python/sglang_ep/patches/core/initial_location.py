"""Has each rank read `--init-expert-location` with the reader that the launcher checked it with.

Why: SGLang's own fails on a byte-order mark, UTF-16 or an upper-case extension, and trusts what it reads.

Drop when: SGLang checks the file, and reads it however it was saved.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sglang.srt.eplb.expert_location import ExpertLocationMetadata, ModelConfigForExpertLocation
from sglang.srt.runtime_context import get_exec

from sglang_ep.eplb.initial_location import TRIVIAL, read_initial_location
from sglang_ep.patches import hooks
from sglang_ep.traces.placement import SGLANG_KEY


def apply() -> None:
    hooks.around("sglang.srt.eplb.expert_location.compute_initial_expert_location_metadata", _read)


def _read(read_sglangs: Callable[..., Any], model_config: Any, moe_ep_rank: int) -> Any:
    moe, model = get_exec().moe, ModelConfigForExpertLocation.from_model_config(model_config)
    if moe.init_expert_location == TRIVIAL or model is None:
        return read_sglangs(model_config, moe_ep_rank)
    experts = model.num_logical_experts
    key, array = read_initial_location(
        moe.init_expert_location, layers=model.num_layers, experts=experts, slots=experts + moe.ep_num_redundant_experts
    )
    if key == SGLANG_KEY:
        return ExpertLocationMetadata.init_by_mapping(model_config, torch.from_numpy(array), moe_ep_rank=moe_ep_rank)
    # torch can sum no unsigned type but the narrowest.
    return ExpertLocationMetadata.init_by_eplb(
        model_config, torch.from_numpy(array.astype(np.int64) if array.dtype.kind == "u" else array)
    )
