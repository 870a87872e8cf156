"""What the processes that take requests keep from other users and clients.

Writes request dumps and the crash dump for their owner alone, and with no key in them.

Why: they hold prompts, and SGLang lets every user of the host read them. SGLang 0.5 also adds its arguments and its
command line, keys included.

Drop when: SGLang creates them with mode 0600, and 0.5 is no longer supported.

Has each of several tokenizer workers ask for `--admin-api-key` on the control routes, as a lone one does.

Why: SGLang 0.5 accepts the key with `--tokenizer-worker-num`, and then checks it nowhere. Any client could replace the
weights, or take the sample of tokens.

Drop when: SGLang 0.5 is no longer supported.
"""

import importlib
import os
import sys
from functools import partial
from typing import Any

from sglang.srt.runtime_context import get_server_args, get_serving
from sglang.srt.utils import auth

from sglang_ep import compat
from sglang_ep.patches import hooks
from sglang_ep.patches.core.hidden_keys import without_keys


def apply() -> None:
    writer = importlib.import_module(compat.DUMP_WRITER)
    # Only for that module, which writes no other file. A change of the umask would reach every thread.
    vars(writer)["open"] = partial(open, opener=partial(os.open, mode=0o600))
    if compat.SHOWS_KEYS:
        hooks.after(f"{writer.__name__}.TokenizerManager._server_args_for_dump", _as_fields)
        join = writer.redact_watermark_command_line
        hooks.assign(
            f"{writer.__name__}.redact_watermark_command_line",
            lambda *args: without_keys(join(*args), get_server_args()),
        )

    if not compat.WORKERS_CHECK_KEYS:
        hooks.after("sglang.srt.managers.multi_tokenizer_mixin.TokenizerWorker.__init__", _check_keys)


def _as_fields(server_args: Any, _: object) -> dict[str, object]:
    """SGLang dumps this form too, under `--enable-watermark` and from 1.0 on."""
    return server_args if isinstance(server_args, dict) else server_args.resolved_dict()


def _check_keys(*_: object, **__: object) -> None:
    if (app := http_app()) and (key := get_serving().admin_api_key):
        # The app is starting up, and has built its stack of middleware. It builds another for the first request.
        app.middleware_stack = None
        auth.add_api_key_middleware(app, api_key=get_serving().api_key, admin_api_key=key)


def http_app() -> Any:
    """None under `sglang.Engine`, which has no HTTP server."""
    return getattr(sys.modules.get("sglang.srt.entrypoints.http_server"), "app", None)
