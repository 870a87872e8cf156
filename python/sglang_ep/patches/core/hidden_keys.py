"""Keeps the API keys and the TLS key's password out of the launcher's process title, `/server_info`, the gRPC server's
`GetServerInfo` and the log.

Why: any user of the host can read a title, and SGLang logs that of a process that holds its port. SGLang 0.5 also shows
the keys with its other arguments, so any client could take the admin key, and with it the sample of tokens.

Drop when: SGLang rewrites its launcher's title, and 0.5 is no longer supported.
"""

import ctypes
import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang.srt.server_args import ServerArgs

from sglang_ep import compat
from sglang_ep.patches import hooks

_ARGS = "sglang.srt.server_args.ServerArgs"
_SECRETS, _HIDDEN = ("api_key", "admin_api_key", "ssl_keyfile_password"), "<redacted>"
_TITLE = Path("/proc/self/cmdline")


def apply() -> None:
    hooks.before(f"{_ARGS}.resolve_once", _hide_in_title)
    if compat.SHOWS_KEYS:
        hooks.after(f"{_ARGS}.resolved_dict", _hide_in_fields)
        hooks.around(f"{_ARGS}.__repr__", _hide_in_repr)
        hooks.assign(f"{_ARGS}.launch_command", property(_launch_command))
        hooks.before(f"{_ARGS}.resolve_once", _hide_from_grpc)


def without_keys(command: str, server_args: ServerArgs) -> str:
    """It goes by their values, since a flag may be abbreviated. `sglang.Engine` gives a value as its `repr`."""
    for secret in sorted(_secrets(server_args).values(), key=len, reverse=True):
        spellings = f"{re.escape(secret)}|{re.escape(repr(secret))}"
        command = re.sub(rf"(?<=[ =])({spellings})(?![^ ,)])", _HIDDEN, command)
    return command


def _secrets(server_args: ServerArgs) -> dict[str, str]:
    return {name: secret for name in _SECRETS if (secret := getattr(server_args, name))}


def _hide_in_title(server_args: ServerArgs) -> None:
    """Writes over C's `argv`, of which Python has a copy. `setproctitle` may do nothing once `environ` has changed."""
    if not _secrets(server_args) or not _TITLE.exists():
        return
    start = ctypes.c_size_t.in_dll(ctypes.CDLL(None), "program_invocation_name").value
    title = ctypes.string_at(start, len(_TITLE.read_bytes()))
    for secret in map(os.fsencode, _secrets(server_args).values()):
        for found in re.finditer(rb"(?<=[\0=])%s(?=\0)" % re.escape(secret), title):
            ctypes.memset(start + found.start(), ord("*"), len(secret))


def _hide_in_fields(fields: dict[str, object], server_args: object) -> None:
    if isinstance(server_args, ServerArgs):
        fields.update(dict.fromkeys(_secrets(server_args), _HIDDEN))


def _hide_in_repr(describe: Callable[[ServerArgs], str], server_args: ServerArgs) -> str:
    text = describe(server_args)
    for name, secret in _secrets(server_args).items():
        text = text.replace(f"{name}={secret!r}", f"{name}={_HIDDEN!r}")
    return text


def _launch_command(server_args: ServerArgs) -> str | None:
    command: str | None = getattr(server_args, "_launch_command", None)
    return command and without_keys(command, server_args)


def _hide_from_grpc(server_args: Any) -> None:
    if _secrets(server_args) and (server_args.smg_grpc_mode or server_args.grpc_mode):
        _hide_in_asdict()


@functools.cache
def _hide_in_asdict() -> None:
    """The gRPC server is another package, which lists the fields for itself. The ranks need no key in that mode."""
    hooks.after("msgspec.structs.asdict", _hide_in_fields)
