"""Makes `/server_info` report `moonep`, `balanced` and our flags, and adds the planners' running totals to each
scheduler's state.

Why: they resolve to `deepep` and `static`, which is not what runs, and our flags are not fields of `ServerArgs`.

Drop when: SGLang knows `moonep`, and lets a plugin add to `/server_info`.
"""

from dataclasses import asdict
from typing import Any

from sglang_ep.layers.moe.balanced_layer import batch_planners
from sglang_ep.layers.moe.moonep.stats import MoonEPStats
from sglang_ep.patches import hooks
from sglang_ep.patches.decode_table import tables_of
from sglang_ep.settings import BALANCED, MOONEP, Settings, wants_balanced, wants_moonep


def apply() -> None:
    hooks.after("sglang.srt.server_args.ServerArgs.resolved_dict", _add_flags)
    hooks.after(
        "sglang.srt.managers.scheduler_components.internal_state.SchedulerInternalStateController.get_internal_state",
        _add_totals,
    )


def _add_flags(resolved: dict[str, Any], server_args: Any) -> None:
    resolved.update(asdict(Settings.of(server_args)))
    if wants_moonep(server_args):
        resolved["moe_a2a_backend"] = MOONEP
    if wants_balanced(server_args):
        resolved["ep_dispatch_algorithm"] = BALANCED


def _add_totals(reply: Any, controller: Any, _: Any) -> None:
    runner = controller.scheduler.tp_worker.model_runner
    if planners := batch_planners(runner.model):
        reply.internal_state[MOONEP] = asdict(MoonEPStats.total(planner.stats for planner in planners))
    if tables := tables_of(runner):
        reply.internal_state["decode_table"] = {"steps": tables.steps, "plans": tables.plans}
