"""Puts our rebalancer and recorder in the place of SGLang's under `--eplb-algorithm incremental`, and tells the
rebalancer of weight updates.

Why: SGLang's plans on the serving thread from no knowledge of where experts are, moves a layer whole through memory
that it allocates then, and shares its counts with the recorder's HTTP endpoints.

Drop when: SGLang lets a plugin supply the EPLB manager.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_exec

from sglang_ep.eplb.rebalancer import Rebalancer
from sglang_ep.eplb.recorder import AlwaysCountingRecorder
from sglang_ep.eplb.runtime import build_rebalancer, prepare_rebalancer
from sglang_ep.patches import hooks
from sglang_ep.settings import INCREMENTAL_ALGORITHMS

_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater"
_UPDATES = (
    "update_weights_from_disk",
    "update_weights_from_tensor",
    "update_weights_from_ipc",
    "load_weights_from_distributed",
    "end_weight_update",
)

_rebalancers: list[Rebalancer] = []


def apply() -> None:
    hooks.around("sglang.srt.eplb.expert_distribution.ExpertDistributionRecorder.init_new", _recorder)
    hooks.around(f"{_RUNNER}.maybe_init_eplb_manager", _build)
    hooks.after(f"{_RUNNER}.load_model", _prepare)
    after_weight_updates(_weights_changed)


def after_weight_updates(function: Callable[..., None]) -> None:
    for name in _UPDATES:
        hooks.after(f"{_UPDATER}.{name}", function)


def _is_on() -> bool:
    return bool(get_exec().moe.enable_eplb and get_exec().moe.eplb_algorithm in INCREMENTAL_ALGORITHMS)


def _recorder(build_sglangs: Callable[..., Any], metadata: Any, rank: int) -> Any:
    return AlwaysCountingRecorder(metadata, rank) if _is_on() else build_sglangs(metadata, rank)


def _build(build_sglangs: Callable[[Any], None], runner: Any) -> None:
    if _is_on() and not runner.is_draft_worker:
        runner.eplb_manager = build_rebalancer(runner)
        _rebalancers.append(runner.eplb_manager)
    else:
        build_sglangs(runner)


def _prepare(_: None, runner: Any) -> None:
    if isinstance(runner.eplb_manager, Rebalancer):
        prepare_rebalancer(runner.eplb_manager)


def _weights_changed(*_: Any, **__: Any) -> None:
    for rebalancer in _rebalancers:
        rebalancer.weights_changed()
