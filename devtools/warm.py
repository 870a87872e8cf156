"""What a rank imports, for a fork server to import once. That is most of the time that a server takes to start."""

import importlib

from sglang.srt.environ import envs

# As the model_registry patch has it, or every stock model would be imported.
with envs.SGLANG_EXTERNAL_MODEL_PACKAGE.override("sglang_ep.models.common"):
    importlib.import_module("sglang.srt.models.registry")

for name in (
    "sglang.launch_server",
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.managers.tp_worker",
    "sglang.srt.models.deepseek_v2",
):
    importlib.import_module(name)
