"""The `portable` attention backend: batched over requests, for MHA, GQA and absorbed MLA."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.memory_pool import MLATokenToKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import Tensor

from sglang_ep import compat
from sglang_ep.kernels.cpu.attention import Bucket, decode_attention, extend_attention, plan_buckets
from sglang_ep.kernels.cpu.warm_up import one_compiler_at_a_time, warm_up_attention

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner


class CpuAttention(TorchNativeAttnBackend):
    """Sliding-window, cross and bidirectional layers run on the base class, one request at a time."""

    def __init__(self, model_runner: "ModelRunner") -> None:
        super().__init__(model_runner)
        self._latent = isinstance(self.token_to_kv_pool, MLATokenToKVPool)
        self._buckets: list[Bucket] = []
        self._locations, self._ends = np.empty(0, np.int32), np.empty(0, np.int64)
        with one_compiler_at_a_time():
            warm_up_attention(self.token_to_kv_pool.dtype)

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        super().init_forward_metadata(forward_batch)
        table, requests = self.req_to_token_pool.req_to_token, forward_batch.req_pool_indices
        mode = forward_batch.forward_mode
        if mode.is_target_verify():
            self._plan_runs(forward_batch, forward_batch.seq_lens, forward_batch.spec_info.draft_token_num)
        elif mode.is_decode():
            lengths = forward_batch.seq_lens.long()
            cached = torch.arange(int(lengths.max())) < lengths[:, None]
            self._locations = table[requests, : cached.shape[1]][cached].int().numpy()
            self._ends = lengths.cumsum(0).numpy()
        elif mode.is_extend(include_draft_extend_v2=True):
            self._buckets = plan_buckets(
                table,
                requests,
                forward_batch.extend_prefix_lens.tolist(),
                forward_batch.extend_seq_lens.tolist(),
            )

    def forward_extend(
        self, q: Tensor, k: Any, v: Any, layer: RadixAttention, forward_batch: ForwardBatch, save_kv_cache: bool = True
    ) -> Tensor:
        if not _is_plain_causal(layer):
            return super().forward_extend(q, k, v, layer, forward_batch, save_kv_cache)
        operands = self._operands(q, k, v, layer, forward_batch, save_kv_cache)
        return extend_attention(*operands, self._buckets, layer.scaling, layer.v_head_dim).flatten(1).to(q.dtype)

    def forward_decode(
        self, q: Tensor, k: Any, v: Any, layer: RadixAttention, forward_batch: ForwardBatch, save_kv_cache: bool = True
    ) -> Tensor:
        if not _is_plain_causal(layer):
            return super().forward_decode(q, k, v, layer, forward_batch, save_kv_cache)
        operands = self._operands(q, k, v, layer, forward_batch, save_kv_cache)
        mixed = decode_attention(*operands, self._locations, self._ends, layer.scaling, layer.v_head_dim)
        return mixed.flatten(1).to(q.dtype)

    def _plan_runs(self, forward_batch: ForwardBatch, cached: Tensor, new: int) -> None:
        """Each request has `new` tokens after its `cached` ones."""
        table, requests = self.req_to_token_pool.req_to_token, forward_batch.req_pool_indices
        self._buckets = plan_buckets(table, requests, cached.tolist(), [new] * len(cached))

    def _operands(
        self, q: Tensor, k: Any, v: Any, layer: RadixAttention, forward_batch: ForwardBatch, save_kv_cache: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Cache the new tokens. Returns the queries by head, and the layer's key and value caches."""
        if layer.logit_cap:
            raise NotImplementedError("The portable attention backend does not cap attention logits")
        pool = self.token_to_kv_pool
        if save_kv_cache and k is not None:
            pool.set_kv_buffer(layer, compat.write_location(self, forward_batch.out_cache_loc), k, v)
        keys = pool.get_key_buffer(layer.layer_id)
        # A latent row is the key, and its first columns are the value.
        values = keys if self._latent else pool.get_value_buffer(layer.layer_id)
        return q.reshape(len(q), layer.tp_q_head_num, layer.qk_head_dim), keys, values


def _is_plain_causal(layer: RadixAttention) -> bool:
    return layer.sliding_window_size < 0 and not layer.is_cross_attention and layer.attn_type == AttentionType.DECODER


class DraftStepAttention(CpuAttention):
    """Decodes with the extend kernel, the only one that allows for the padding that SGLang adds after planning."""

    forward_decode = CpuAttention.forward_extend

    def __init__(self, model_runner: "ModelRunner", step: int) -> None:
        super().__init__(model_runner)
        self._step = step

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        self._plan_runs(forward_batch, forward_batch.seq_lens + self._step, 1)


class DraftAttention:
    """A backend for each pass that adds a draft token. The first comes from the pass before, hence `steps` - 1."""

    def __init__(self, model_runner: "ModelRunner", steps: int) -> None:
        self.attn_backends = [DraftStepAttention(model_runner, step) for step in range(steps - 1)]

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata(forward_batch)
