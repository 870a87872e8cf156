"""Makes `/server_info` report `moonep`, `balanced`, our flags, and under `sglang_ep` our version, the live mode and the
options in effect. Adds to each scheduler's state the balance so far, and the folder that the recorder dumps to.

Why: they resolve to `deepep` and `dynamic`, which is not what runs, and our flags are not fields of `ServerArgs`. No
reply says where a dump went.

Drop when: SGLang knows `moonep`, and lets a plugin add to `/server_info`.
"""

from collections.abc import Awaitable, Callable
from dataclasses import asdict
from pathlib import Path

from sglang.srt.environ import envs
from sglang.srt.managers.io_struct import GetInternalStateReqOutput
from sglang.srt.server_args import ServerArgs

from sglang_ep.config import BALANCED, MOONEP, OPTIONS, EpConfig
from sglang_ep.patches import hooks
from sglang_ep.runtime import EpRuntime
from sglang_ep.runtime.status import status_of

_KEY = "sglang_ep"
# In the HTTP server's process: what the first scheduler has just said, for the top level of the same reply.
_live: dict[str, object] = {}


def apply() -> None:
    hooks.after("sglang.srt.server_args.ServerArgs.resolved_dict", _add_flags)
    hooks.after(
        "sglang.srt.managers.scheduler_components.internal_state.SchedulerInternalStateController.get_internal_state",
        _add_state,
    )
    hooks.around("sglang.srt.managers.tokenizer_control_mixin.TokenizerControlMixin.get_internal_state", _keep_state)


async def _keep_state(ask: Callable[..., Awaitable[list[dict]]], *args: object) -> list[dict]:
    states = await ask(*args)
    if states and _KEY in states[0]:
        # They come in the order in which they answered.
        first = min(states, key=lambda state: (state[_KEY]["rank"], state[_KEY]["replica"]))
        _live.update({key: first[key] for key in (_KEY, "ep_mode")})
    return states


def _add_flags(resolved: dict[str, object], server_args: ServerArgs) -> None:
    config = EpConfig.of(server_args)
    resolved.update({name: getattr(config, name) for name in OPTIONS} | _live)
    if config.plan.requests:
        resolved["load_balance_method"] = BALANCED
    if config.plan.moonep:
        resolved["moe_a2a_backend"] = MOONEP
    if server_args.ep_dispatch_algorithm == BALANCED or (config.plan.balanced and not config.plan.moonep):
        resolved["ep_dispatch_algorithm"] = BALANCED


def _add_state(reply: GetInternalStateReqOutput, *_: object) -> None:
    state, folder = reply.internal_state, Path(envs.SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR.get())
    state["expert_distribution_recorder_dir"] = str(folder.absolute())
    if not (runtime := EpRuntime.current):
        return
    runtime.rank.collectives.catch_up()
    state[_KEY], state["ep_mode"] = status_of(runtime), runtime.controller.requests.mode
    if runtime.config.measures:
        state["balance"] = {phase: asdict(balance) for phase, balance in runtime.observer.totals.items()}
    if runtime.balancer:
        state[MOONEP] = asdict(runtime.observer.slots)
    if tables := runtime.controller.tables:
        state["decode_table"] = {"steps": tables.steps, "plans": tables.plans}
