"""Run an MoE block outside a request, and compute what it should give."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.layers import dp_attention
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput, StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import has_per_rank_fused_shared_slots, is_moe_input_scattered_across_dp_ranks
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.runtime_context import get_parallel
from torch.nn.functional import silu

from sglang_ep.balancing.holdings import Holdings, PlacedSlots
from sglang_ep.kernels.balance import Rewritten
from sglang_ep.layers.moe.cpu_method import runs_on_cpu
from sglang_ep.layers.moe.dispatcher import StandardInputDispatcher

# Run one of the model's MoE blocks, from its router on, with no attention and no request.


# What model files call the tokens' ids, which a hash layer routes by.
_TOKEN_IDS = ("input_ids", "input_ids_global")


class MadeUpBatch(NamedTuple):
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

    def __call__(self, hidden: torch.Tensor, token_ids: torch.Tensor, batch: MadeUpBatch) -> torch.Tensor:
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


def _forward_batch(token_ids: torch.Tensor, batch: MadeUpBatch) -> ForwardBatch:
    mode = ForwardMode.EXTEND if batch.prefill else ForwardMode.DECODE
    forward_batch = ForwardBatch(mode if batch.size else ForwardMode.IDLE, batch.size, token_ids, None, None, None, 0)
    forward_batch.is_extend_in_batch = batch.prefill
    forward_batch.num_token_non_padded = token_ids.new_full((), batch.live, dtype=torch.int32)
    return forward_batch


@contextmanager
def _sizes_of(batch: MadeUpBatch) -> Iterator[None]:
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


# Compute what an MoE block should give, with no part of ours between its router and its experts.
#
# "The start-up check" in docs/how-it-works.md lists what stands in for each part.


# Far above a shared expert's output, and a power of two, so that rounding hardly touches the block's factor.
_LARGE = 1024.0

Forward = Callable[[torch.Tensor, StandardTopKOutput], torch.Tensor]


class NoResultError(Exception):
    """A route that was computed by itself gave nothing."""


class Reference(NamedTuple):
    """Each is [tokens, hidden]. routed: the part of the whole that passes through the layer's experts."""

    whole: torch.Tensor
    routed: torch.Tensor


class FirstSlots:
    """Takes the balancer's place behind the routers."""

    def __init__(self, holdings: Holdings, shared: int) -> None:
        self._holdings, self._shared = holdings, shared

    def rewrite(self, layer: int, ids: torch.Tensor, *_: object, **__: object) -> Rewritten:
        first = np.unique(self._holdings.placements[layer], return_index=True)[1]
        rows = ids.new_tensor(self._holdings.rows.of_slots(PlacedSlots(first)))[ids.long()]
        if not (shared := self._shared):
            return Rewritten(rows, None)
        width = self._holdings.rows.width
        own = rows.new_tensor(get_parallel().moe_ep_rank * (width + shared) + width + np.arange(shared))
        return Rewritten(rows, torch.cat((rows + rows // width * shared, own.expand(len(rows), -1)), dim=1))


def reference_of(layer: FusedMoE, run_block: Callable[[], torch.Tensor]) -> Reference:
    """Run the layer's block a few times, with stand-ins for our parts. Every rank calls this."""
    forward = layer.forward

    def run_with(stand_in: Forward) -> torch.Tensor:
        with patch.object(
            layer, "forward", lambda hidden_states, topk_output, **_: stand_in(hidden_states, topk_output)
        ):
            return run_block()

    unrouted, shared_weight = run_with(partial(_constant, layer, forward, 0)), None
    if has_per_rank_fused_shared_slots(layer.num_fused_shared_experts):
        factor = (run_with(partial(_constant, layer, forward, _LARGE)) - unrouted).mean().item() / _LARGE
        shared_weight = 1 / factor if factor else None

    def plainly(hidden: torch.Tensor, routes: StandardTopKOutput) -> torch.Tensor:
        weights = routes.topk_weights.clone()
        if shared_weight:
            weights[:, -layer.num_fused_shared_experts :] = shared_weight
        compute = forward if runs_on_cpu(layer) else partial(_route_by_route, forward)
        return compute(hidden, routes._replace(topk_weights=weights))

    with ExitStack() as stand_ins:
        if isinstance(layer.dispatcher, StandardInputDispatcher):
            stand_ins.enter_context(patch.object(layer, "dispatcher", _ThroughTheHost(layer.num_local_experts)))
        if runs_on_cpu(layer):
            stand_ins.enter_context(patch.object(layer, "run_moe_core", partial(_in_plain_torch, layer)))
        whole = run_with(plainly)
    # MegaMoE does not call the layer, so all of its result counts as routed.
    return Reference(whole, whole if torch.equal(whole, unrouted) else whole - unrouted)


def _constant(
    layer: FusedMoE, forward: Forward, value: float, hidden: torch.Tensor, routes: StandardTopKOutput
) -> torch.Tensor:
    """Return a constant in place of the experts' result. They run all the same, as single-batch overlap needs.

    This is a prefill server's first batch. It reaches every rank, so that all compile their kernels at the same time:
    a rank with no token would wait in DeepEP for the others, and could run into its time limit.
    """
    ids, ranks = routes.topk_ids, layer.moe_ep_size
    if is_moe_input_scattered_across_dp_ranks():
        turn = torch.arange(ids.numel(), device=ids.device).view(ids.shape) + layer.moe_ep_rank
        ids = (turn % ranks * layer.num_local_experts + turn // ranks % layer.num_local_experts).to(ids.dtype)
    return torch.full_like(forward(hidden, routes._replace(topk_ids=ids)), value)


def _route_by_route(forward: Forward, hidden: torch.Tensor, routes: StandardTopKOutput) -> torch.Tensor:
    weights, total, computed = routes.topk_weights, torch.zeros_like(hidden, dtype=torch.float32), []
    for column in range(weights.shape[1]):
        alone = torch.zeros_like(weights)
        alone[:, column] = 1
        # A runner may write over its tokens, and a dispatcher over the ids.
        result = forward(hidden.clone(), routes._replace(topk_ids=routes.topk_ids.clone(), topk_weights=alone))
        total += weights[:, column, None].float() * result.float()
        computed.append(bool(result.any()))
    if not all(by_any_rank := np.any(from_all_ranks(computed), axis=0)):
        raise NoResultError(f"route {np.argmin(by_any_rank)} of every token gives zeros when it is computed alone")
    return total.to(hidden.dtype)


def _in_plain_torch(layer: FusedMoE, dispatch_output: StandardDispatchOutput) -> StandardCombineInput:
    hidden, routes = dispatch_output.hidden_states, dispatch_output.topk_output
    total, limit = torch.zeros_like(hidden, dtype=torch.float32), layer.moe_runner_config.swiglu_limit or torch.inf
    for row in routes.topk_ids[routes.topk_ids >= 0].unique().tolist():
        tokens, columns = (routes.topk_ids == row).nonzero(as_tuple=True)
        gate, up = (hidden[tokens].float() @ layer.w13_weight[row].float().T).chunk(2, dim=1)
        results = (silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)) @ layer.w2_weight[row].float().T
        total.index_add_(0, tokens, results * routes.topk_weights[tokens, columns, None])
    return StandardCombineInput(total.to(hidden.dtype))


class _ThroughTheHost:
    """A dispatcher for batches of one size on all ranks. width: the rows on each rank."""

    def __init__(self, width: int) -> None:
        self._width, self._group = width, get_parallel().moe_ep_group.cpu_group

    def dispatch(self, hidden_states: torch.Tensor, topk_output: StandardTopKOutput) -> StandardDispatchOutput:
        every: list[Any] = [None] * self._group.size()
        own = [each.cpu() for each in (hidden_states, topk_output.topk_ids, topk_output.topk_weights)]
        dist.all_gather_object(every, own, self._group)
        hidden, ids, weights = (torch.cat(parts).to(hidden_states.device) for parts in zip(*every, strict=True))
        ids = ids - self._group.rank() * self._width
        ids = ids.where((ids >= 0) & (ids < self._width), -1)
        return StandardDispatchOutput(hidden, None, StandardTopKOutput(weights.float(), ids.int(), None))

    def combine(self, combine_input: StandardCombineInput) -> torch.Tensor:
        results = combine_input.hidden_states
        dist.all_reduce(total := results.to("cpu", torch.float32, copy=True), group=self._group)
        return total.chunk(self._group.size())[self._group.rank()].to(results)
