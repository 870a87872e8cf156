"""Registers the `portable` attention backend, and has SGLang's DeepSeek files use absorbed MLA with it and with
`torch_native`.

Why: `torch_native` loops over requests in Python, cannot pad a DP batch on the CPU, and fails on the non-absorbed
path.

Drop when: SGLang has a batched attention backend for any CPU.
"""

from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.models.deepseek_common.attention_backend_handler import AttentionBackendRegistry
from sglang.srt.models.deepseek_common.attention_forward_methods.forward_methods import AttnForwardMethod

from sglang_ep.cpu.attention import CpuAttention
from sglang_ep.cpu.platform import ATTENTION_BACKEND


def apply() -> None:
    register_attention_backend(ATTENTION_BACKEND)(CpuAttention)
    for backend in (ATTENTION_BACKEND, "torch_native"):
        AttentionBackendRegistry.register(backend, lambda attention, batch: AttnForwardMethod.MLA)
    # The length of the dummy requests that pad a DP batch.
    TorchNativeAttnBackend.get_cpu_graph_seq_len_fill_value = lambda backend: 1
