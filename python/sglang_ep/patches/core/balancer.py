"""Under `balanced` and `moonep`, has every router's expert ids rewritten by the balancer, in place of SGLang's map.
Shows the audit the ids and their rows, whichever of the two has chosen them.

Why: SGLang's dispatch algorithms are a fixed list, and its map is given neither the layer nor the padding.

Drop when: SGLang lets a plugin register a dispatch algorithm.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import has_per_rank_fused_shared_slots
from sglang.srt.runtime_context import get_exec

from sglang_ep import compat
from sglang_ep.config import BALANCED
from sglang_ep.patches import hooks
from sglang_ep.runtime import EpRuntime
from sglang_ep.runtime.ep_runtime import current_batch, has_prefill

_TOPK = "sglang.srt.layers.moe.topk"
# By layer, a draft's routed rows, where its router must know them to leave room for each rank's shared expert.
_draft_rows: dict[int, int | None] = {}
# By layer, the rows with the shared expert's, until the same router's Waterfill takes them: the map returns one tensor.
for_waterfill: dict[int, torch.Tensor] = {}


class Routing(NamedTuple):
    """Travels through SGLang's routers in place of its `ExpertLocationDispatchInfo`, whose first two fields these are.

    layer: None for a draft's, whose ids stay as they are. live: the tokens that are not padding.
    sglangs: the `ExpertLocationDispatchInfo`, if there is no balancer and so SGLang's map chooses the rows.
    """

    ep_dispatch_algorithm: str
    num_physical_experts: int
    layer: int | None
    live: torch.Tensor | None
    sglangs: object = None


def apply() -> None:
    hooks.around(f"{_TOPK}.resolve_routing_inputs", _resolve)
    hooks.around("sglang.srt.eplb.expert_location_dispatch.topk_ids_logical_to_physical", _map)
    # On CUDA this calls the map under torch.compile, and then masks the padding in a further kernel.
    hooks.around(f"{_TOPK}._biased_grouped_topk_postprocess", _map)
    for fused in compat.MAPS_THAT_RECORD:
        hooks.around(fused, _map_and_record)
    hooks.around("sglang.srt.layers.moe.mega_gate.run_mega_gate", _gate_without_map)
    hooks.after("sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.__init__", _note_draft)


def _note_draft(_: None, layer: FusedMoE, *__: object, **___: object) -> None:
    if layer.is_draft:
        interleaved = has_per_rank_fused_shared_slots(layer.num_fused_shared_experts)
        _draft_rows[layer.layer_id] = layer.num_global_routed_experts if interleaved else None


def _resolve(resolve: Callable[..., Any], *, layer_id: int, is_draft: bool, **inputs: object) -> tuple[object, object]:
    runtime = EpRuntime.current
    if not runtime or not runtime.balancer:
        live, info = resolve(layer_id=layer_id, is_draft=is_draft, **inputs)
        if runtime and runtime.audit and info:
            return live, Routing(info.ep_dispatch_algorithm, info.num_physical_experts, layer_id, live, info)
        return live, info
    # As a draft, since SGLang then looks up only the padding.
    live, _ = resolve(layer_id=layer_id, is_draft=True, **inputs)
    if is_draft:
        return live, Routing(BALANCED, rows, None, live) if (rows := _draft_rows.get(layer_id)) else None
    # `fake` acts on the router's scores, and so goes on working under `moonep`.
    algorithm = "fake" if get_exec().moe.ep_dispatch_algorithm == "fake" else BALANCED
    return live, Routing(algorithm, runtime.rows.total, layer_id, live)


def _map(
    sglangs: Callable[..., torch.Tensor], ids: torch.Tensor, info: object, *args: object, **options: object
) -> torch.Tensor:
    if not isinstance(info, Routing):
        return sglangs(ids, info, *args, **options)
    if info.layer is None:
        return sglangs(ids, None, *args, **options)
    if info.sglangs:
        return _audited(ids, sglangs(ids, info.sglangs, *args, **options), info.layer, info.live)
    rows = _rewrite(ids, info.layer, info.live)
    return rows.long() if options.get("cast_to_int64") else rows


def _map_and_record(
    sglangs: Callable[..., torch.Tensor | None], ids: torch.Tensor, info: object, *args: object, **options: object
) -> torch.Tensor | None:
    """It returns None for any algorithm but `static`, and the router then calls the plain map."""
    if not isinstance(info, Routing) or not info.sglangs or info.layer is None:
        return sglangs(ids, info, *args, **options)
    rows = sglangs(ids, info.sglangs, *args, **options)
    return None if rows is None else _audited(ids, rows, info.layer, info.live)


@torch.compiler.disable
def _rewrite(ids: torch.Tensor, layer: int, live: torch.Tensor | None) -> torch.Tensor:
    runtime, batch = EpRuntime.current, current_batch()
    assert runtime
    assert runtime.balancer
    prefill = runtime.rank.balances_batch(batch is None or has_prefill(batch))
    rows, with_shared = runtime.balancer.rewrite(layer, ids, runtime.tokens(len(ids), live), prefill=prefill)
    if with_shared is not None:
        for_waterfill[layer] = with_shared
    _audited(ids, rows if with_shared is None else with_shared, layer, live)
    return rows


@torch.compiler.disable
def _audited(ids: torch.Tensor, rows: torch.Tensor, layer: int, live: torch.Tensor | None) -> torch.Tensor:
    audit = EpRuntime.current and EpRuntime.current.audit
    if audit and audit.samples(layer):
        audit.check_routes(layer, ids, rows, live)
    return rows


def _gate_without_map(
    gate: Callable[..., object],
    moe: object,
    hidden: object,
    input_ids: object,
    buf: object = None,
    forward_batch: object = None,
) -> object:
    """Given MegaMoE's buffer, the fused gate would map the ids itself and write them there."""
    return gate(moe, hidden, input_ids, None, forward_batch)
