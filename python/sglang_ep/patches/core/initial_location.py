"""Has each rank read `--init-expert-location` with the reader that the launcher checked it with. If that is the file of
`--eplb-save-placement`, has all ranks take the first one's, fit it to their number of slots, and start in order if it
has none yet.

Why: SGLang's reader fails on a byte-order mark, UTF-16 or an upper-case extension, and trusts what it reads. Each node
saves a file of its own, and ranks that began from different placements would send tokens to the wrong experts.

Drop when: SGLang checks the file, reads it however it was saved, and on one rank.
"""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from sglang.srt.eplb.expert_location import ExpertLocationMetadata, ModelConfigForExpertLocation
from sglang.srt.runtime_context import get_exec, get_parallel, get_server_args

from sglang_ep.config import TRIVIAL_LOCATION, EpConfig
from sglang_ep.formats.placement import SGLANG_KEY
from sglang_ep.launch.initial_location import is_first_boot, read_initial_location
from sglang_ep.patches import hooks
from sglang_ep.planning.placement.simple import resized

logger = logging.getLogger(__name__)


def apply() -> None:
    hooks.around("sglang.srt.eplb.expert_location.compute_initial_expert_location_metadata", _read)


def _read(read_sglangs: Callable[..., Any], model_config: Any, moe_ep_rank: int) -> Any:
    moe, model = get_exec().moe, ModelConfigForExpertLocation.from_model_config(model_config)
    if moe.init_expert_location == TRIVIAL_LOCATION or model is None:
        return read_sglangs(model_config, moe_ep_rank)
    experts = model.num_logical_experts
    given, config, found = moe.init_expert_location, EpConfig.of(get_server_args()), None
    slots = experts + moe.ep_num_redundant_experts
    if not is_first_boot(given, config):
        wanted = None if config.resumes(given) else slots
        found = read_initial_location(given, layers=model.num_layers, experts=experts, slots=wanted)
    if config.resumes(given):
        found = get_parallel().tp_group.broadcast_object(found)
    if found is None:
        logger.warning("%s does not exist yet, so this first boot starts with the experts in order", given)
        return ExpertLocationMetadata.init_trivial(model_config, moe_ep_rank)
    key, array = found
    if key == SGLANG_KEY and array.shape[1] != slots:
        logger.warning(
            "%s has %d slots a layer, and this launch %d. It starts from that placement, with replicas %s",
            *(given, array.shape[1], slots, "added" if slots > array.shape[1] else "dropped"),
        )
        array = resized(array, slots)
    if key == SGLANG_KEY:
        return ExpertLocationMetadata.init_by_mapping(model_config, torch.from_numpy(array), moe_ep_rank=moe_ep_rank)
    # torch can sum no unsigned type but the narrowest.
    return ExpertLocationMetadata.init_by_eplb(
        model_config, torch.from_numpy(array.astype(np.int64) if array.dtype.kind == "u" else array)
    )
