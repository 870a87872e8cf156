"""Adds `POST /ep/dump_load`, which dumps the recorder as `/dump_expert_distribution_record` does and under the same
key, and answers with the load as a `.npz` file. Only a server that has an admin key adds its sample of tokens.

Why: SGLang leaves its dump on the server's own disk, in a format that needs torch.

Drop when: SGLang's route returns what it has dumped.
"""

import asyncio
import fcntl
import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import numpy as np
from fastapi import Response
from sglang.srt.environ import envs
from sglang.srt.managers.multi_tokenizer_mixin import get_main_process_id
from sglang.srt.runtime_context import get_exec, get_parallel, get_serving

from sglang_ep import compat
from sglang_ep.config import LOAD_ROUTE
from sglang_ep.formats.load import LOAD_KEY, SAMPLE_KEY, DumpError, Dumps
from sglang_ep.patches import hooks
from sglang_ep.patches.core.token_sample import fetch_sample
from sglang_ep.patches.http_server import http_app


def apply() -> None:
    hooks.after("sglang.srt.managers.tokenizer_manager.TokenizerManager.__init__", _add_route)


def _add_route(_: None, manager: Any, *__: object, **___: object) -> None:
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
            sample = await fetch_sample(manager) if get_serving().admin_api_key else None
            return await asyncio.to_thread(_reply, dumps, sample)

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


def _reply(dumps: Dumps, sample: np.ndarray | None) -> Response:
    try:
        trace, files = dumps.read()
    except DumpError as error:
        return Response(str(error), 409)
    named: dict[str, Any] = {LOAD_KEY: trace.counts, "files": [str(file) for file in dumps.tidy(files)]}
    if sample is not None:
        named[SAMPLE_KEY] = sample
    np.savez_compressed(content := io.BytesIO(), **named)
    return Response(content.getvalue(), media_type="application/octet-stream")
