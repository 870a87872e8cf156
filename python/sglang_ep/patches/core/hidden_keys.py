"""Keeps the API keys and the TLS key's password out of `/server_info`, the log and request dumps, in any launch.

Why: SGLang 0.5 shows them with its other arguments, so any client could take the admin key, and with it the sample of
tokens. SGLang 1.0 hides them itself.

Drop when: SGLang 0.5 is no longer supported.
"""

import re

from sglang.srt.server_args import ServerArgs

from sglang_ep import compat
from sglang_ep.patches import hooks

_SECRETS, _HIDDEN = ("api_key", "admin_api_key", "ssl_keyfile_password"), "<redacted>"


def apply() -> None:
    if compat.SHOWS_KEYS:
        hooks.after("sglang.srt.server_args.ServerArgs.resolved_dict", _hide)
        hooks.assign("sglang.srt.server_args.ServerArgs.launch_command", property(_command))


def _hide(resolved: dict[str, object], _: ServerArgs) -> None:
    resolved.update({name: _HIDDEN for name in _SECRETS if resolved[name]})


def _command(server_args: ServerArgs) -> str | None:
    """It goes by their values, since a flag may be abbreviated. `sglang.Engine` gives a value as its `repr`."""
    command: str | None = getattr(server_args, "_launch_command", None)
    secrets = filter(None, (getattr(server_args, name) for name in _SECRETS))
    for secret in sorted(secrets, key=len, reverse=True):
        spellings = f"{re.escape(secret)}|{re.escape(repr(secret))}"
        command = command and re.sub(rf"(?<=[ =])({spellings})(?![^ ,)])", _HIDDEN, command)
    return command
