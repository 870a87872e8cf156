"""Writes request dumps and the crash dump for their owner alone, and with no key in them.

Why: they hold prompts, and SGLang lets every user of the host read them. SGLang 0.5 also adds its arguments and its
command line, keys included.

Drop when: SGLang creates them with mode 0600, and 0.5 is no longer supported.
"""

import importlib
import os
from functools import partial
from typing import Any

from sglang.srt.runtime_context import get_server_args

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


def _as_fields(server_args: Any, _: object) -> dict[str, object]:
    """SGLang dumps this form too, under `--enable-watermark` and from 1.0 on."""
    return server_args if isinstance(server_args, dict) else server_args.resolved_dict()
