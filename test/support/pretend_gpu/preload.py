"""Importing this module makes a process one that ranks can fork from: SGLang is imported, and sees an H100."""

import gc
import importlib

from devtools.forks import skip_libraries_in_hooks
from support.pretend_gpu import card

# Otherwise each rank would import these for itself.
_LATE_IMPORTS = (
    "numba.np.arraymath",
    "numba.np.linalg",
    "sglang.srt.managers.tp_worker",
    "sglang.srt.speculative.eagle_worker_v2",
    "support.pretend_gpu.script",
)


def _preload():
    card.install()
    from numba.core.registry import cpu_target

    from sglang_ep.check import on_gpus

    on_gpus._import_once()
    from sglang.srt.models import deepseek_nextn
    from sglang.srt.models.registry import ModelRegistry
    from sglang.srt.plugins import load_plugins

    from support.pretend_gpu import attention, kernels, nccl, streams

    for name in _LATE_IMPORTS:
        importlib.import_module(name)
    # `_import_once` has registered the targets. To find the draft, the registry would import every model that it has.
    ModelRegistry.models["DeepseekV3ForCausalLMNextN"] = deepseek_nextn.DeepseekV3ForCausalLMNextN
    for part in (streams, nccl, kernels, attention):
        part.install()
    skip_libraries_in_hooks()
    load_plugins()
    cpu_target.target_context.refresh()
    gc.freeze()


_preload()
