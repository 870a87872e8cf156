"""Makes `/server_info` report `moonep`, `balanced` and our flags, and adds to each scheduler's state the balance so
far, and the folder that the recorder dumps to.

Why: they resolve to `deepep` and `dynamic`, which is not what runs, and our flags are not fields of `ServerArgs`. No
reply says where a dump went.

Drop when: SGLang knows `moonep`, and lets a plugin add to `/server_info`.
"""

from dataclasses import asdict
from pathlib import Path

from sglang.srt.environ import envs
from sglang.srt.managers.io_struct import GetInternalStateReqOutput
from sglang.srt.runtime_context import get_exec
from sglang.srt.server_args import ServerArgs

from sglang_ep.config import BALANCED, MOONEP, OPTIONS, EpConfig
from sglang_ep.eplb.meter import DECODE, PREFILL
from sglang_ep.layers.moe.moonep.copies import PrefetchTotals
from sglang_ep.patches import hooks
from sglang_ep.runtime import EpRuntime


def apply() -> None:
    hooks.after("sglang.srt.server_args.ServerArgs.resolved_dict", _add_flags)
    hooks.after(
        "sglang.srt.managers.scheduler_components.internal_state.SchedulerInternalStateController.get_internal_state",
        _add_state,
    )


def _add_flags(resolved: dict[str, object], server_args: ServerArgs) -> None:
    config = EpConfig.of(server_args)
    resolved.update({name: getattr(config, name) for name in OPTIONS})
    if config.plan.moonep:
        resolved["moe_a2a_backend"] = MOONEP
    if server_args.ep_dispatch_algorithm == BALANCED or (config.plan.balanced and not config.plan.moonep):
        resolved["ep_dispatch_algorithm"] = BALANCED


def _add_state(reply: GetInternalStateReqOutput, *_: object) -> None:
    state, folder = reply.internal_state, Path(envs.SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR.get())
    state["expert_distribution_recorder_dir"] = str(folder.absolute())
    if not (runtime := EpRuntime.current) or not runtime.meter:
        return
    totals = runtime.meter.totals()
    state["balance"] = {phase: asdict(balance) for phase, balance in totals.items()}
    if runtime.balancer:
        # This key has the steps that DeepEP runs in normal mode.
        planned = totals[PREFILL] + totals[DECODE] if get_exec().moe.deepep_mode == "normal" else totals[PREFILL]
        state[MOONEP] = asdict(planned) | asdict(runtime.moonep.totals if runtime.moonep else PrefetchTotals())
        del state[MOONEP]["steps"]
    if runtime.tables:
        state["decode_table"] = {"steps": runtime.tables.steps, "plans": runtime.tables.plans}
