"""DeepEP's buffer over gloo, under SGLang's real dispatcher. It asserts what DeepEP's kernels require."""

from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.nn.functional import pad

from support.fake_gemms import quantise
from support.installed import stands_in

_EVENT = SimpleNamespace(current_stream_wait=lambda: None)
_CONFIG = SimpleNamespace(get_nvl_buffer_size_hint=lambda *_: 1, get_rdma_buffer_size_hint=lambda *_: 0)


def method(name):
    return stands_in("deep_ep/buffers/legacy.py", f"Buffer.{name}")


class Buffer:
    num_sms = 20
    calls = ()
    capture = staticmethod(method("capture")(lambda: _EVENT))
    get_dispatch_config = staticmethod(method("get_dispatch_config")(lambda: _CONFIG))
    get_combine_config = staticmethod(method("get_combine_config")(lambda: _CONFIG))
    # The size says how many experts it is for.
    get_low_latency_rdma_size_hint = staticmethod(
        method("get_low_latency_rdma_size_hint")(lambda num_experts: num_experts)
    )

    @method("__init__")
    def __init__(self, group, num_rdma_bytes, low_latency_mode):
        self.group, self.rank, self.group_size = group, group.rank(), group.size()
        self.low_latency_mode, self._sized_for, Buffer.calls = low_latency_mode, num_rdma_bytes, []

    @method("clean_low_latency_buffer")
    def clean_low_latency_buffer(self, num_experts):
        assert num_experts == self._sized_for

    @method("get_dispatch_layout")
    def get_dispatch_layout(self, topk_idx, num_experts):
        assert topk_idx.dtype == torch.int64
        assert topk_idx.is_contiguous()
        assert num_experts % self.group_size == 0
        assert ((topk_idx >= -1) & (topk_idx < num_experts)).all()
        ranks = topk_idx.div(num_experts // self.group_size, rounding_mode="floor")
        in_rank = (ranks[..., None] == torch.arange(self.group_size)).any(dim=1)
        return in_rank.sum(dim=0), None, torch.bincount(topk_idx[topk_idx >= 0], minlength=num_experts), in_rank, _EVENT

    @method("dispatch")
    def dispatch(self, x, topk_idx, topk_weights, is_token_in_rank, num_tokens_per_expert, expert_alignment):
        self.calls.append("normal")
        parts, local = x if isinstance(x, tuple) else (x,), len(num_tokens_per_expert) // self.group_size
        assert parts[0].dtype == (torch.float8_e4m3fn if isinstance(x, tuple) else torch.bfloat16)
        assert topk_weights.dtype == torch.float32
        assert topk_weights.is_contiguous()
        outgoing = [[tensor[wanted] for tensor in (*parts, topk_idx, topk_weights)] for wanted in is_token_in_rank.T]
        incoming = self._exchange(outgoing)
        *arrived, ids, weights = (torch.cat(pieces) for pieces in zip(*incoming, strict=True))
        here = ids.div(local, rounding_mode="floor") == self.rank
        ids = torch.where(here, ids % local, -1)
        counts = -(-torch.bincount(ids[here], minlength=local) // expert_alignment) * expert_alignment
        handle = (is_token_in_rank, [len(piece[0]) for piece in incoming])
        return (
            tuple(arrived) if isinstance(x, tuple) else arrived[0],
            ids,
            weights * here,
            counts.tolist(),
            handle,
            _EVENT,
        )

    @method("combine")
    def combine(self, x, handle):
        assert x.dtype == torch.bfloat16
        assert x.is_contiguous()
        in_rank, sizes = handle
        total = torch.zeros(len(in_rank), x.shape[1], dtype=torch.float32)
        for wanted, (returned,) in zip(in_rank.T, self._exchange([[part] for part in x.split(sizes)]), strict=True):
            total[wanted] += returned
        return total.bfloat16(), None, _EVENT

    @method("low_latency_dispatch")
    def low_latency_dispatch(self, x, topk_idx, num_max_dispatch_tokens_per_rank, num_experts, use_fp8):
        self.calls.append("low_latency")
        assert (num_experts, x.dtype, topk_idx.dtype) == (self._sized_for, torch.bfloat16, torch.int64)
        assert len(x) <= num_max_dispatch_tokens_per_rank
        assert ((topk_idx >= -1) & (topk_idx < num_experts)).all()
        # As in DeepEP, no shape depends on how many tokens the other ranks have.
        spare, local = (0, 0, 0, num_max_dispatch_tokens_per_rank - len(x)), num_experts // self.group_size
        tokens, ids = self._gather(pad(x, spare)), self._gather(pad(topk_idx, spare, value=-1))
        chosen = (ids[..., None] == self.rank * local + torch.arange(local)).sum(dim=1).T
        assert chosen.max() <= 1, "a token goes to a row at most once"
        order = chosen.argsort(dim=1, descending=True, stable=True).contiguous()
        packed = tokens[order]
        if use_fp8:
            values, scales = quantise(tokens)
            packed = values[order], scales[order].mT.contiguous().mT
        return packed, chosen.sum(dim=1, dtype=torch.int32), (ids,), _EVENT, lambda: None

    @method("low_latency_combine")
    def low_latency_combine(self, x, topk_idx, topk_weights, handle, overlap):
        if overlap:
            self.calls.append("overlapped")
        assert (x.dtype, topk_weights.dtype) == (torch.bfloat16, torch.float32)
        (ids,) = handle
        first = self.rank * len(ids) // self.group_size
        mine = slice(first, first + len(topk_idx))
        assert torch.equal(ids[mine], topk_idx)
        results = torch.zeros(*ids.shape, x.shape[-1], dtype=torch.float32)
        for expert, rows in enumerate(x, start=self.rank * len(x)):
            results[ids == expert] = rows[: (ids == expert).sum()].float()
        dist.all_reduce(results, group=self.group)
        weighted = (results[mine] * topk_weights[..., None]).masked_fill(topk_idx[..., None] < 0, 0)
        return weighted.sum(dim=1).bfloat16(), _EVENT, lambda: None

    def _gather(self, rows):
        every = rows.new_empty(self.group_size * len(rows), rows.shape[1])
        dist.all_gather(list(every.chunk(self.group_size)), rows, group=self.group)
        return every

    def _exchange(self, outgoing):
        """outgoing: a list of tensors for each rank. Returns what each had for this one."""
        everything = [None] * self.group_size
        as_bytes = [
            [(tensor.float() if tensor.itemsize == 1 else tensor, tensor.dtype) for tensor in row] for row in outgoing
        ]
        dist.all_gather_object(everything, as_bytes, group=self.group)
        return [[tensor.to(dtype) for tensor, dtype in source[self.rank]] for source in everything]


def install():
    from sglang.srt.layers.moe.token_dispatcher import deepep

    from support.fake_gemms import per_token_group_quant

    deepep.Buffer, deepep.use_deepep, deepep.sglang_per_token_group_quant_fp8 = Buffer, True, per_token_group_quant
    deepep._is_mnnvl_fabric_supported = lambda: False
