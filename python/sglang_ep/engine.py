"""What `sglang-ep status` and `sglang-ep mode` do, for an `sglang.Engine`, which has no HTTP server."""

from operator import itemgetter
from typing import Any

from sglang_ep.config import MODE_NUMBERS, MODES


def engine_status(engine: Any) -> dict[str, Any]:
    """Return what `/server_info` has under `sglang_ep`. Raises ValueError if the engine has none of our options."""
    states = engine.get_server_info()["internal_states"]
    if not all("sglang_ep" in state for state in states):
        raise ValueError("the engine does not run an MoE model with any of sglang-ep's options")
    return min((state["sglang_ep"] for state in states), key=itemgetter("rank", "replica"))


def set_engine_mode(engine: Any, mode: str) -> None:
    """Set the mode from the next step on. Raises ValueError if it is unknown, or the engine does not take it."""
    from sglang.srt.managers.io_struct import SetInternalStateReq

    if mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}, got {mode!r}")
    request = SetInternalStateReq(server_args={"ep_mode": MODE_NUMBERS[mode]})
    if not all(engine.loop.run_until_complete(engine.tokenizer_manager.set_internal_state(request))):
        raise ValueError(f"the engine did not take the mode {mode}; its log says why")
