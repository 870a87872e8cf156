"""Feeds our Prometheus metrics and `--eplb-save-placement`: at start-up, after each step, and after each of SGLang's
own rebalances.

Why: SGLang has no hook for a plugin's metrics, and none for a change of placement.

Drop when: SGLang has both.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.eplb.expert_location import get_global_expert_location_metadata

from sglang_ep.eplb.runtime import live_placements, observer
from sglang_ep.layers.moe.balanced_layer import batch_planners
from sglang_ep.layers.moe.moonep.planner import BatchPlanner
from sglang_ep.layers.moe.moonep.stats import MoonEPStats
from sglang_ep.patches import hooks
from sglang_ep.patches.decode_table import tables_of
from sglang_ep.planning.metrics import arrivals

_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"

_planners: list[BatchPlanner] = []


def apply() -> None:
    hooks.after(f"{_RUNNER}.load_model", _on_start)
    hooks.after(f"{_RUNNER}.forward", _on_step)
    hooks.around("sglang.srt.eplb.expert_location_updater.ExpertLocationUpdater.update", _on_update)


def _on_start(_: None, runner: Any) -> None:
    if get_global_expert_location_metadata() is not None and not runner.is_draft_worker:
        observer().save(live_placements())
        _planners[:] = batch_planners(runner.model)


def _on_step(_: Any, runner: Any, *__: Any, **___: Any) -> None:
    if _planners and (metrics := observer().metrics):
        if metrics.planner_ran("step", sum(planner.planner_seconds for planner in _planners)):
            metrics.step_planned(MoonEPStats.total(planner.stats for planner in _planners))
        if tables := tables_of(runner):
            metrics.planner_ran("table", tables.planner_seconds)


def _on_update(update: Callable[..., Any], updater: Any, weights: Any, new: Any, **options: Any) -> Any:
    before = live_placements()
    result = update(updater, weights, new, **options)
    after = live_placements()
    observer().moved(int(arrivals(before, after, new.ep_size).sum()))
    if max(weights) in options["update_layer_ids"]:
        observer().rebalanced(after)
    return result
