"""The platform class that SGLang finds through our entry point.

SGLang builds it while it is still importing itself, so the heavy imports are inside the methods.
"""

from typing import TYPE_CHECKING

import torch
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs

ATTENTION_BACKEND = "portable"


class CpuPlatform(CpuDeviceMixin, SRTPlatform):
    _enum = PlatformEnum.OOT

    def get_device(self, device_id: int | None = None) -> str:
        return "cpu"

    def get_default_attention_backend(self) -> str:
        return ATTENTION_BACKEND

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        """SGLang has already renamed NEXTN to EAGLE when it calls this."""
        return algorithm == "EAGLE"

    def get_compile_backend(self, mode: str | None = None) -> str:
        return "eager"

    def get_torch_profiler_activity_str(self) -> str:
        return "CPU"

    def get_torch_profiler_activity(self) -> torch.profiler.ProfilerActivity:
        return torch.profiler.ProfilerActivity.CPU

    def init_backend(self) -> None:
        # SGLang wraps small helpers in torch.compile. Tracing them stalls requests, and needs a C++ compiler.
        torch.compiler.set_stance("force_eager")

    def apply_server_args_defaults(self, server_args: "ServerArgs") -> None:
        if server_args.attention_backend not in (ATTENTION_BACKEND, "torch_native"):
            raise RuntimeError(
                "sglang-ep's CPU platform is active, but its patches are not. "
                "If SGLANG_PLUGINS is set, it must list sglang_ep."
            )

    def post_load_model(self, model: torch.nn.Module) -> None:
        from sglang_ep.cpu.tuning import tune_model

        tune_model(model)
