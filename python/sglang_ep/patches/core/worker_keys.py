"""Has each of several tokenizer workers ask for `--admin-api-key` on the control routes, as a lone one does.

Why: SGLang 0.5 accepts the key with `--tokenizer-worker-num`, and then checks it nowhere. Any client could replace the
weights, or take the sample of tokens.

Drop when: SGLang 0.5 is no longer supported.
"""

from sglang.srt.runtime_context import get_serving
from sglang.srt.utils import auth

from sglang_ep import compat
from sglang_ep.patches import hooks
from sglang_ep.patches.http_server import http_app


def apply() -> None:
    if not compat.WORKERS_CHECK_KEYS:
        hooks.after("sglang.srt.managers.multi_tokenizer_mixin.TokenizerWorker.__init__", _check_keys)


def _check_keys(*_: object, **__: object) -> None:
    if (app := http_app()) and (key := get_serving().admin_api_key):
        # The app is starting up, and has built its stack of middleware. It builds another for the first request.
        app.middleware_stack = None
        auth.add_api_key_middleware(app, api_key=get_serving().api_key, admin_api_key=key)
