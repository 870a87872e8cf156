"""Lets `sglang.Engine` take our flags as keywords, such as `moonep_prefetch_slots=4`.

Why: it passes its keywords to `ServerArgs`, which takes no new fields.

Drop when: SGLang lets a plugin register arguments of its own.
"""

import sys
from typing import Any

from sglang.srt.server_args import ServerArgs

from sglang_ep.config import OPTIONS, EpConfig
from sglang_ep.patches import hooks

_ENGINE = "sglang.srt.entrypoints.engine"


def apply() -> None:
    _extend_engine()
    # Importing the engine here would slow every process. An engine loads the plugins before it reads its keywords.
    hooks.after("sglang.srt.plugins.load_plugins", _extend_engine)


def _extend_engine(*_: object) -> None:
    engine = getattr(sys.modules.get(_ENGINE), "Engine", None)
    if engine and engine.server_args_class is ServerArgs:
        engine.server_args_class = staticmethod(_server_args)


def _server_args(**keywords: Any) -> ServerArgs:
    config = EpConfig(**{name: keywords.pop(name) for name in OPTIONS if name in keywords})
    server_args = ServerArgs(**keywords)
    config.attach_to(server_args)
    return server_args
