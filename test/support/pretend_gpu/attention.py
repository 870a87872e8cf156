"""Leave attention out: it adds nothing to a token. So a token's logits depend on that token alone, in every batch."""

import torch
from sglang.srt.disaggregation import decode, prefill, utils
from sglang.srt.disaggregation.fake.conn import FakeKVManager
from sglang.srt.distributed import bootstrap
from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend
from sglang.srt.layers.attention.flashattention_backend import FlashAttentionBackend
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.models.deepseek_v2 import DeepseekV2AttentionMLA
from sglang.srt.models.deepseek_v4 import MQALayer

from support.pretend_gpu.streams import nothing

_PLANNING = ("init_forward_metadata", "prepare_forward_metadata", "on_after_cuda_graph", "resolve_prefill_shared")


def install():
    """The weights are still loaded, and the KV cache is still allocated."""
    DeepseekV2AttentionMLA.forward = lambda _, hidden_states, **__: torch.zeros_like(hidden_states)
    MQALayer.forward = lambda _, x, **__: torch.zeros_like(x)
    for backend in (DeepseekV4AttnBackend, FlashAttentionBackend):
        for name in dir(backend):
            if name.startswith(_PLANNING):
                setattr(backend, name, nothing)
    # SGLang's torch form of the pages' allocation is much quicker here than its Triton form.
    PagedTokenToKVPoolAllocator.use_triton_kernels = property(lambda _: False, nothing)
    # With nothing in the cache to hand over, a prefill or a decode server runs alone, on SGLang's own fake transfer.
    prefill.get_kv_class = decode.get_kv_class = lambda _, part: utils.get_kv_class(utils.TransferBackend.FAKE, part)
    FakeKVManager.deferred_bootstrap = None
    bootstrap.maybe_init_shared_mooncake_transfer_engine = nothing
