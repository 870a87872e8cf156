"""Run one of the model's MoE blocks, from its router on, with no attention and no request."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.layers import dp_attention
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import is_moe_input_scattered_across_dp_ranks
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.runtime_context import get_parallel

# What model files call the tokens' ids, which a hash layer routes by.
_TOKEN_IDS = ("input_ids", "input_ids_global")


class Batch(NamedTuple):
    """sizes: each rank's tokens, of which the last `padding` are not real. With no all-to-all they are all the same."""

    prefill: bool
    sizes: list[int]
    padding: int = 0

    @property
    def size(self) -> int:
        return self.sizes[get_parallel().tp_rank]

    @property
    def live(self) -> int:
        return max(self.size - self.padding, 0)


class Block:
    """The module that has a layer's router, its experts and any shared expert. Every rank makes the same calls."""

    def __init__(self, layer: FusedMoE, parents: Mapping[torch.nn.Module, torch.nn.Module]) -> None:
        """parents: for each of the model's modules, the one that has it."""
        self.layer, self._module = layer, parents[layer]
        self._parameters = list(inspect.signature(self._module.forward).parameters.values())[1:]
        # Our model files give the ids only to a hash layer.
        self._takes_token_ids = getattr(parents.get(self._module), "mlp_takes_token_ids", False)

    @property
    def can_run(self) -> bool:
        """Whether its `forward` needs no more than a batch."""
        needed = {
            each.name for each in self._parameters if each.default is each.empty and each.kind != each.VAR_KEYWORD
        }
        return needed <= {"forward_batch", *_TOKEN_IDS}

    @property
    def kind(self) -> tuple[object, ...]:
        """Equal for blocks that run the same code."""
        parts = (type(part) for part in self._module.children())
        return *parts, self._takes_token_ids, type(self.layer.quant_method)

    def __call__(self, hidden: torch.Tensor, token_ids: torch.Tensor, batch: Batch) -> torch.Tensor:
        """Return the real tokens' results on the host, float32 [live, hidden]. hidden may be overwritten."""
        forward_batch = _forward_batch(token_ids, batch)
        offered = dict.fromkeys((*_TOKEN_IDS, *["token_ids"] * self._takes_token_ids), token_ids)
        offered["forward_batch"] = forward_batch
        arguments = {each.name: offered[each.name] for each in self._parameters if each.name in offered}
        with (
            _sizes_of(batch),
            forward_context(ForwardContext(None), forward_batch=forward_batch),
            get_global_expert_distribution_recorder().disable_this_region(),
        ):
            results = self._module(hidden, **arguments)[: batch.live].to("cpu", torch.float32, copy=True)
        if not is_moe_input_scattered_across_dp_ranks():
            # Each rank may have only its own experts' part.
            dist.all_reduce(results, group=get_parallel().tp_group.cpu_group)
        return results


def in_micro_batches(layer: FusedMoE, hidden_states: torch.Tensor, topk_output: StandardTopKOutput) -> torch.Tensor:
    """Do the layer's `forward` as two-batch overlap does, with both halves of the batch under way at once."""
    dispatcher, middle = layer.dispatcher, len(hidden_states) // 2
    for half, own in enumerate((slice(middle), slice(middle, None))):
        routes = StandardTopKOutput(topk_output.topk_weights[own], topk_output.topk_ids[own], None)
        dispatcher.dispatch_a(hidden_states[own], routes, half)
    for half in range(2):
        dispatcher.combine_a(layer.run_moe_core(dispatcher.dispatch_b(half)), half)
    return torch.cat([dispatcher.combine_b(half) for half in range(2)])


def from_all_ranks(own: Any) -> list[Any]:
    group = get_parallel().tp_group.cpu_group
    gathered: list[Any] = [None] * group.size()
    dist.all_gather_object(gathered, own, group)
    return gathered


def _forward_batch(token_ids: torch.Tensor, batch: Batch) -> ForwardBatch:
    mode = ForwardMode.EXTEND if batch.prefill else ForwardMode.DECODE
    forward_batch = ForwardBatch(mode if batch.size else ForwardMode.IDLE, batch.size, token_ids, None, None, None, 0)
    forward_batch.is_extend_in_batch = batch.prefill
    forward_batch.num_token_non_padded = token_ids.new_full((), batch.live, dtype=torch.int32)
    return forward_batch


@contextmanager
def _sizes_of(batch: Batch) -> Iterator[None]:
    """Tell the dispatchers what the scheduler would. Not every batch sets these, so the old values are put back."""
    dp, parallel = dp_attention, get_parallel()
    lengths = dp.get_global_dp_buffer_len(), dp.get_local_dp_buffer_len()
    before, was_prefill = (*lengths, dp.is_dp_max_padding(), dp.get_dp_global_num_tokens()), dp.get_is_extend_in_batch()
    by_replica = torch.tensor(batch.sizes, device="cpu").view(parallel.attn_dp_size, -1).sum(dim=1).tolist()
    dp.set_dp_buffer_len(sum(by_replica), by_replica[parallel.attn_dp_rank], False, by_replica)
    dp.set_is_extend_in_batch(batch.prefill)
    try:
        yield
    finally:
        dp.set_dp_buffer_len(*before)
        dp.set_is_extend_in_batch(was_prefill)
