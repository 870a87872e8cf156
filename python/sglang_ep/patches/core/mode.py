"""Has `/set_internal_state` take `ep_mode`: 0 for off, 1 for shadow and 2 for on. Unless it is on, holds SGLang's own
EPLB still too.

Why: that route reaches every rank under SGLang's API keys, but takes only numbers, and only for a fixed list of names.

Drop when: SGLang lets a plugin register a control request.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.managers.scheduler_components import internal_state

from sglang_ep.config import MODES, ON, SHADOW
from sglang_ep.patches import hooks
from sglang_ep.runtime import EpRuntime


def apply() -> None:
    hooks.after(f"{internal_state.__name__}.SchedulerInternalStateController._update_handlers", _add_handler)
    hooks.around("sglang.srt.eplb.eplb_manager.EPLBManager.on_forward_pass_end", _only_when_on)


def _add_handler(handlers: dict[str, object], *_: object) -> None:
    if runtime := EpRuntime.current:

        def validate(key: str, value: Any) -> None:
            if value not in range(len(MODES)):
                raise internal_state.UpdateRejected(f"{key} is one of {dict(enumerate(MODES))}, got {value}")
            if MODES[int(value)] == SHADOW and not runtime.config.measures:
                raise internal_state.UpdateRejected("This launch balances nothing, so there is nothing to shadow")

        handlers["ep_mode"] = internal_state._UpdateHandler(
            validate, lambda _, value: runtime.controller.ask(MODES[int(value)])
        )


def _only_when_on(advance: Callable[[object], None], manager: object) -> None:
    if not EpRuntime.current or EpRuntime.current.controller.mode == ON:
        advance(manager)
