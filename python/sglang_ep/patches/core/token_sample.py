"""Lets the HTTP server's process ask the schedulers for their samples of tokens, for `POST /ep/dump_load`.

Why: SGLang has no request for a plugin's own data. This one is its request for the schedulers' state, with an id that
`/server_info` never gives it.

Drop when: SGLang lets a plugin register a control request.
"""

import io
from typing import Any

import numpy as np
import torch.distributed as dist
from sglang.srt.managers.io_struct import GetInternalStateReq, GetInternalStateReqOutput
from sglang.srt.runtime_context import get_parallel

from sglang_ep.balancing.balancer import without_order
from sglang_ep.patches import hooks
from sglang_ep.runtime import EpRuntime

_KEY = "sglang_ep_sample"


def apply() -> None:
    states = "sglang.srt.managers.scheduler_components.internal_state.SchedulerInternalStateController"
    hooks.after(f"{states}.get_internal_state", _add_sample)


async def fetch_sample(manager: Any) -> np.ndarray | None:
    """Return all ranks' sample, [tokens, layers, top_k] with -1 for none. A row is another token in each layer."""
    replies = await manager.get_internal_state_communicator(GetInternalStateReq(rid=_KEY))
    parts = [np.load(io.BytesIO(part)) for reply in replies for part in reply.internal_state.get(_KEY, ())]
    if not parts or not (tokens := without_order(np.concatenate(parts, axis=1)).swapaxes(0, 1)).size:
        return None
    tokens = tokens[(tokens >= 0).any(axis=(1, 2))]
    return tokens if len(tokens) else None


def _add_sample(reply: GetInternalStateReqOutput, _: object, request: GetInternalStateReq) -> None:
    if request.rid != _KEY or not (runtime := EpRuntime.current) or not runtime.balancer:
        return
    np.save(own := io.BytesIO(), without_order(runtime.balancer.sampler.tokens.cpu().numpy().copy()))
    # Of the ranks that share attention, only the first one's reply is sent.
    group = get_parallel().attn_tp_group.cpu_group
    reply.internal_state[_KEY] = parts = [b""] * group.size()
    dist.all_gather_object(parts, own.getvalue(), group)
