"""What a running server tells and takes over HTTP.

Makes `/server_info` report `moonep`, `balanced`, our flags, and under `sglang_ep` our version, the live mode and the
options in effect. Adds to each scheduler's state the balance so far, and the folder that the recorder dumps to.

Why: they resolve to `deepep` and `dynamic`, which is not what runs, and our flags are not fields of `ServerArgs`. No
reply says where a dump went.

Drop when: SGLang knows `moonep`, and lets a plugin add to `/server_info`.

Has `/set_internal_state` take `ep_mode`: 0 for off, 2 for on and 3 for baseline. And `ep_trial`: the
most seconds that a trial may take, or 0 to end one. While the mode is off, holds SGLang's own EPLB still too.

Why: that route reaches every rank under SGLang's API keys, but takes only numbers, and only for a fixed list of names.

Drop when: SGLang lets a plugin register a control request.

Adds `POST /ep/dump_load`, which dumps the recorder as `/dump_expert_distribution_record` does and under the same
key, and answers with the load as a `.npz` file. Only a server that has an admin key adds its sample of tokens.

Why: SGLang leaves its dump on the server's own disk, in a format that needs torch.

Drop when: SGLang's route returns what it has dumped.

Lets the HTTP server's process ask the schedulers for their samples of tokens, for `POST /ep/dump_load`.

Why: SGLang has no request for a plugin's own data. This one is its request for the schedulers' state, with an id that
`/server_info` never gives it.

Drop when: SGLang lets a plugin register a control request.
"""

import asyncio
import fcntl
import io
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from fastapi import Response
from sglang.srt.environ import envs
from sglang.srt.managers.io_struct import GetInternalStateReq, GetInternalStateReqOutput
from sglang.srt.managers.multi_tokenizer_mixin import get_main_process_id
from sglang.srt.managers.scheduler_components import internal_state
from sglang.srt.runtime_context import get_exec, get_parallel, get_serving
from sglang.srt.server_args import ServerArgs

from sglang_ep import compat
from sglang_ep.balancing.balancer import without_order
from sglang_ep.config import BALANCED, LOAD_ROUTE, LONGEST_TRIAL, MODE_NUMBERS, MOONEP, OFF, OPTIONS, EpConfig
from sglang_ep.formats.load import LOAD_KEY, SAMPLE_KEY, DumpError, Dumps
from sglang_ep.patches import hooks
from sglang_ep.patches.core.front_end import http_app
from sglang_ep.runtime import EpRuntime
from sglang_ep.runtime.status import status_of

_STATES = f"{internal_state.__name__}.SchedulerInternalStateController"
_KEY = "sglang_ep"
# In the HTTP server's process: what the first scheduler has just said, for the top level of the same reply.
_live: dict[str, object] = {}
_MODES = {number: mode for mode, number in MODE_NUMBERS.items()}
_SAMPLE_REQUEST = "sglang_ep_sample"


def apply() -> None:
    hooks.after("sglang.srt.server_args.ServerArgs.resolved_dict", _add_flags)
    hooks.after(f"{_STATES}.get_internal_state", _add_state)
    hooks.around("sglang.srt.managers.tokenizer_control_mixin.TokenizerControlMixin.get_internal_state", _keep_state)

    hooks.after(f"{_STATES}._update_handlers", _add_handler)
    hooks.around("sglang.srt.eplb.eplb_manager.EPLBManager.on_forward_pass_end", _unless_off)

    hooks.after("sglang.srt.managers.tokenizer_manager.TokenizerManager.__init__", _add_load_route)

    hooks.after(f"{_STATES}.get_internal_state", _add_sample)


async def _keep_state(ask: Callable[..., Awaitable[list[dict]]], *args: object) -> list[dict]:
    states = await ask(*args)
    if states and _KEY in states[0]:
        # They come in the order in which they answered.
        first = min(states, key=lambda state: (state[_KEY]["rank"], state[_KEY]["replica"]))
        _live.update({key: first[key] for key in (_KEY, "ep_mode")})
    return states


def _add_flags(resolved: dict[str, object], server_args: ServerArgs) -> None:
    config = EpConfig.of(server_args)
    resolved.update({name: getattr(config, name) for name in OPTIONS} | _live)
    if config.plan.requests:
        resolved["load_balance_method"] = BALANCED
    if config.plan.moonep:
        resolved["moe_a2a_backend"] = MOONEP
    if server_args.ep_dispatch_algorithm == BALANCED or (config.plan.balanced and not config.plan.moonep):
        resolved["ep_dispatch_algorithm"] = BALANCED


def _add_state(reply: GetInternalStateReqOutput, *_: object) -> None:
    state, folder = reply.internal_state, Path(envs.SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR.get())
    state["expert_distribution_recorder_dir"] = str(folder.absolute())
    if not (runtime := EpRuntime.current):
        return
    runtime.rank.collectives.catch_up()
    state[_KEY], state["ep_mode"] = status_of(runtime), runtime.controller.requests.mode
    if runtime.config.measures:
        state["balance"] = {phase: asdict(balance) for phase, balance in runtime.observer.totals.items()}
    if runtime.balancer:
        state[MOONEP] = asdict(runtime.observer.slots)
    if tables := runtime.controller.tables:
        state["decode_table"] = {"steps": tables.steps, "plans": tables.plans}


def _add_handler(handlers: dict[str, object], *_: object) -> None:
    if runtime := EpRuntime.current:
        requests = runtime.controller.requests
        handlers["ep_mode"] = internal_state._UpdateHandler(
            _check_mode, lambda _, value: requests.ask_mode(_MODES[value])
        )
        handlers["ep_trial"] = internal_state._UpdateHandler(
            partial(_check_trial, runtime),
            lambda _, value: requests.ask_trial(value) if value else requests.end_trial(),
        )


def _check_mode(key: str, value: Any) -> None:
    if value not in list(_MODES):
        raise internal_state.UpdateRejected(f"{key} is one of {_MODES}, got {value}")


def _check_trial(runtime: EpRuntime, key: str, value: Any) -> None:
    if not 0 <= value <= LONGEST_TRIAL:
        raise internal_state.UpdateRejected(f"{key} is from 0 to {LONGEST_TRIAL} seconds, got {value}")
    if why := runtime.why_no_trial:
        raise internal_state.UpdateRejected(f"This server cannot run a trial: {why}")


def _unless_off(advance: Callable[[object], None], manager: object) -> None:
    if not EpRuntime.current or EpRuntime.current.controller.serving != OFF:
        advance(manager)


def _add_load_route(_: None, manager: Any, *__: object, **___: object) -> None:
    if not (app := http_app()):
        return
    one_at_a_time = asyncio.Lock()

    async def dump_load() -> Response:
        # With no recorder, a dump would end the schedulers.
        if not (mode := get_exec().moe.expert_distribution_recorder_mode):
            return Response("The recorder is off: launch with --expert-distribution-recorder-mode stat", 400)
        folder, parallel = Path(envs.SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR.get()), get_parallel()
        async with one_at_a_time, _one_worker_at_a_time():
            dumps = Dumps(folder, mode, parallel.tp_size, parallel.dp_size)
            await manager.dump_expert_distribution_record()
            # Routes can give away a prompt. With no admin key, this route is open to every client.
            sample = await _fetch_sample(manager) if get_serving().admin_api_key else None
            return await asyncio.to_thread(_load_reply, dumps, sample)

    app.add_api_route(LOAD_ROUTE, dump_load, methods=["POST"])
    routes = {getattr(route, "path", None): route for route in app.routes}
    compat.protect_like(routes[LOAD_ROUTE], routes["/dump_expert_distribution_record"])


@asynccontextmanager
async def _one_worker_at_a_time() -> AsyncIterator[None]:
    """A dump is told from others only by when its file appears."""
    if get_serving().tokenizer_worker_num == 1:
        yield
        return
    # The launcher leaves its arguments in this file, which only its own workers open.
    with Path(f"/dev/shm/multi_tokenizer_args_{get_main_process_id()}").open("rb") as shared:
        await asyncio.to_thread(fcntl.flock, shared, fcntl.LOCK_EX)
        yield


def _load_reply(dumps: Dumps, sample: np.ndarray | None) -> Response:
    try:
        trace, files = dumps.read()
    except DumpError as error:
        return Response(str(error), 409)
    named: dict[str, Any] = {LOAD_KEY: trace.counts, "files": [str(file) for file in dumps.tidy(files)]}
    if sample is not None:
        named[SAMPLE_KEY] = sample
    np.savez_compressed(content := io.BytesIO(), **named)
    return Response(content.getvalue(), media_type="application/octet-stream")


async def _fetch_sample(manager: Any) -> np.ndarray | None:
    """Return all ranks' sample, [tokens, layers, top_k] with -1 for none. A row is another token in each layer."""
    replies = await manager.get_internal_state_communicator(GetInternalStateReq(rid=_SAMPLE_REQUEST))
    parts = [np.load(io.BytesIO(part)) for reply in replies for part in reply.internal_state.get(_SAMPLE_REQUEST, ())]
    if not parts or not (tokens := without_order(np.concatenate(parts, axis=1)).swapaxes(0, 1)).size:
        return None
    tokens = tokens[(tokens >= 0).any(axis=(1, 2))]
    return tokens if len(tokens) else None


def _add_sample(reply: GetInternalStateReqOutput, _: object, request: GetInternalStateReq) -> None:
    if request.rid != _SAMPLE_REQUEST or not (runtime := EpRuntime.current) or not runtime.balancer:
        return
    np.save(own := io.BytesIO(), without_order(runtime.balancer.sample.cpu().numpy().copy()))
    # Of the ranks that share attention, only the first one's reply is sent.
    group = get_parallel().attn_tp_group.cpu_group
    reply.internal_state[_SAMPLE_REQUEST] = parts = [b""] * group.size()
    dist.all_gather_object(parts, own.getvalue(), group)
