"""Compute what an MoE block should give, with no part of ours between its router and its experts.

"The start-up check" in docs/how-it-works.md lists what stands in for each part.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput, StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import has_per_rank_fused_shared_slots, is_moe_input_scattered_across_dp_ranks
from sglang.srt.runtime_context import get_parallel
from torch.nn.functional import silu

from sglang_ep.balancing.holdings import Holdings
from sglang_ep.balancing.rows import PlacedSlots
from sglang_ep.layers.moe.cpu_method import runs_on_cpu
from sglang_ep.layers.moe.dispatcher import StandardInputDispatcher
from sglang_ep.runtime.startup.block import from_all_ranks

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

    def rewrite(self, layer: int, ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        first = np.unique(self._holdings.placements[layer], return_index=True)[1]
        self._rows = ids.new_tensor(self._holdings.rows.of_slots(PlacedSlots(first)))[ids.long()]
        return self._rows

    def with_shared(self, _: int) -> torch.Tensor:
        rows, width, shared = self._rows, self._holdings.rows.width, self._shared
        own = rows.new_tensor(get_parallel().moe_ep_rank * (width + shared) + width + np.arange(shared))
        return torch.cat((rows + rows // width * shared, own.expand(len(rows), -1)), dim=1)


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
