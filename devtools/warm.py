"""What a rank imports, for a fork server to import once. That is most of the time that a server takes to start."""

import gc
import importlib

from numba.core.registry import cpu_target
from sglang.srt.environ import envs

from devtools.forks import skip_libraries_in_hooks
from sglang_ep.models import MODEL_FILES
from sglang_ep.patches import series

# As the model_registry patch has it, or every stock model would be imported.
with envs.SGLANG_EXTERNAL_MODEL_PACKAGE.override("sglang_ep.models.common"):
    importlib.import_module("sglang.srt.models.registry")

# Importing a patch does not apply it.
_PATCHES = (*series.ENTRY, *series.ANY_HOST, *series.BALANCER, *series.OUR_MODEL_FILES, *series.CPU_PLATFORM)
for name in (
    "sglang.launch_server",
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.managers.tp_worker",
    "sglang.srt.models.deepseek_v2",
    "sglang_ep.launch.resolve",
    *MODEL_FILES.values(),
    *(f"sglang_ep.patches.{patch}" for patch in _PATCHES),
):
    importlib.import_module(name)

skip_libraries_in_hooks()
# Numba does this before it loads its first function.
cpu_target.target_context.refresh()
# Otherwise each fork's collector would walk, and so copy, every object.
gc.freeze()
