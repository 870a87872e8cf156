"""Has every process that is sent the server's arguments load sglang-ep as it unpickles them.

Why: SGLang loads plugins in only some of its processes. It leaves out the tokenizer workers of 0.5 and of
`sglang.Engine`, an encoder's ranks, and Ray's actors, which would then show the keys and ignore our flags.

Drop when: SGLang loads plugins wherever it publishes its arguments.
"""

from collections.abc import Callable
from typing import Any

from sglang_ep.patches import hooks
from sglang_ep.patches.series import install

Recipe = tuple[Callable[..., Any], tuple[Any, ...]]


def apply() -> None:
    hooks.after("sglang.srt.server_args.ServerArgs.__reduce__", _with_plugin)


def _with_plugin(recipe: Recipe, _: object) -> Recipe:
    return _install_and_rebuild, recipe


def _install_and_rebuild(rebuild: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    install()
    return rebuild(*arguments)
