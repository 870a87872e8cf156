"""Applies the rest of the series in each of the server's processes, once that has its arguments.

Why: plugins load before the arguments are known. Patching then would touch launches that do not need us, and make the
detokenizer import the whole model runner.

Drop when: SGLang calls plugins with the resolved arguments and the process's role.
"""

from typing import Any

from sglang.srt.environ import envs

from sglang_ep.patches import hooks
from sglang_ep.patches.series import FRONT_END, apply_for, apply_patches


def apply() -> None:
    hooks.after("sglang.srt.runtime_context.publish", _on_publish)


def _on_publish(_: Any, server_args: Any, *, role: str, **__: Any) -> None:
    # SGLang's Rust server runs inside a scheduler.
    if role == "tokenizer" or (role == "scheduler" and envs.SGLANG_RUST_SERVER.get()):
        apply_patches(FRONT_END)
    if role != "detokenizer":
        apply_for(server_args, runs_model=role != "dp_controller")
