"""Has `/set_internal_state` take `ep_mode`: 0 for off, 2 for on and 3 for baseline. And `ep_trial`: the
most seconds that a trial may take, or 0 to end one. While the mode is off, holds SGLang's own EPLB still too.

Why: that route reaches every rank under SGLang's API keys, but takes only numbers, and only for a fixed list of names.

Drop when: SGLang lets a plugin register a control request.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from sglang.srt.managers.scheduler_components import internal_state

from sglang_ep.config import LONGEST_TRIAL, MODE_NUMBERS, OFF
from sglang_ep.patches import hooks
from sglang_ep.runtime import EpRuntime

_MODES = {number: mode for mode, number in MODE_NUMBERS.items()}


def apply() -> None:
    hooks.after(f"{internal_state.__name__}.SchedulerInternalStateController._update_handlers", _add_handler)
    hooks.around("sglang.srt.eplb.eplb_manager.EPLBManager.on_forward_pass_end", _unless_off)


def _add_handler(handlers: dict[str, object], *_: object) -> None:
    if runtime := EpRuntime.current:
        requests = runtime.controller.requests
        handlers["ep_mode"] = internal_state._UpdateHandler(
            _check_mode, lambda _, value: requests.ask_mode(_MODES[value])
        )
        handlers["ep_trial"] = internal_state._UpdateHandler(
            partial(_check_trial, runtime),
            lambda _, value: requests.ask_trial(value) if value else requests.end_trial(),
        )


def _check_mode(key: str, value: Any) -> None:
    if value not in list(_MODES):
        raise internal_state.UpdateRejected(f"{key} is one of {_MODES}, got {value}")


def _check_trial(runtime: EpRuntime, key: str, value: Any) -> None:
    if not 0 <= value <= LONGEST_TRIAL:
        raise internal_state.UpdateRejected(f"{key} is from 0 to {LONGEST_TRIAL} seconds, got {value}")
    if why := runtime.why_no_trial:
        raise internal_state.UpdateRejected(f"This server cannot run a trial: {why}")


def _unless_off(advance: Callable[[object], None], manager: object) -> None:
    if not EpRuntime.current or EpRuntime.current.controller.serving != OFF:
        advance(manager)
