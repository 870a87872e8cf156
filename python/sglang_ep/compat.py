"""What differs between the SGLang releases that we support. No other module asks which one is installed.

An untested release is taken to be like the nearest tested one.
"""

import pkgutil
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

from packaging.version import Version

from sglang_ep.host import installed_sglang

if TYPE_CHECKING:
    import torch
    from sglang.srt.eplb.expert_location import ExpertLocationMetadata
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.mem_cache.memory_pool import KVWriteLoc
    from sglang.srt.model_executor.model_runner import ModelRunner

_IS_1 = Version(installed_sglang()).major >= 1
# Whether `/server_info`, the log and the dumps have the API keys.
SHOWS_KEYS = not _IS_1
# Whether a tokenizer worker asks for the API keys when it is one of several.
WORKERS_CHECK_KEYS = _IS_1
# The module that opens the files of request dumps and of the crash dump.
DUMP_WRITER = "sglang.srt.observability.request_dump" if _IS_1 else "sglang.srt.managers.tokenizer_manager"

# The functions that map a router's ids and count them for the recorder in one kernel.
MAPS_THAT_RECORD = ["sglang.srt.eplb.expert_location_dispatch.topk_ids_logical_to_physical_and_record"] * _IS_1

# The module under `sglang.srt` that has each name: in 0.5, and in 1.0.
_MOVED = {
    "get_cpu_ids_by_node": ("utils.common", "utils.device"),
    "_CONFIG_REGISTRY": ("utils.hf_transformers.common", "hf_transformers.common"),
    "PrefillAdder": ("managers.schedule_policy", "managers.scheduler_components.prefill_admission"),
    "AddReqResult": ("managers.schedule_policy", "managers.scheduler_components.prefill_admission"),
    "get_config": ("utils.hf_transformers.config", "hf_transformers.config"),
}
# The arguments that only 0.5 has, and those that only 1.0 has, of those that our launch rules read.
_ONLY_IN = ({"enable_pdmux"}, {"cuda_graph_persistence", "training_free_loop"})


def path_of(name: str) -> str:
    return f"sglang.srt.{_MOVED[name][_IS_1]}.{name}"


def find(name: str) -> Any:
    return pkgutil.resolve_name(path_of(name))


def argument(args: object, name: str) -> Any:
    """None for one that only the other release has."""
    return None if name in _ONLY_IN[not _IS_1] else getattr(args, name)


def building_draft() -> bool:
    from sglang.srt.layers.moe import utils

    return bool(utils.is_draft_moe_model() if _IS_1 else utils.get_flags().moe.in_speculative_scope)


def running_draft() -> bool:
    from sglang.srt.layers.moe import utils

    return bool(utils.is_draft_moe_model() if _IS_1 else utils.get_flags().moe.speculative_context)


def model_scope(runner: "ModelRunner") -> AbstractContextManager[object]:
    """In 1.0, a model's backends can be read only within this."""
    return runner.model_context() if _IS_1 else nullcontext()


def write_location(backend: "TorchNativeAttnBackend", locations: "torch.Tensor") -> "KVWriteLoc":
    from sglang.srt.mem_cache import memory_pool

    if not _IS_1:
        return memory_pool.KVWriteLoc(locations, backend.swa_out_cache_loc)
    windows = memory_pool.window_write_locs(backend.runner_ids, backend.swa_out_cache_loc)
    return memory_pool.KVWriteLoc(locations, window_locs=windows)


def maps_changed(metadata: "ExpertLocationMetadata") -> None:
    """1.0 keeps copies of the placement's maps for MegaMoE's fused gate."""
    if _IS_1:
        metadata._refresh_mega_gate_maps()


def protect_like(route: Any, model: Any) -> None:
    """Have a new HTTP route ask for the same key as one of SGLang's."""
    if _IS_1:
        from sglang.srt.utils.auth import AUTH_LEVELS

        AUTH_LEVELS[route.path] = AUTH_LEVELS[model.path]
    else:
        route.endpoint._auth_level = model.endpoint._auth_level
