"""Builds a rank's `EpRuntime` once the weights are loaded, has it check itself before serving, calls it round every
step, stops the server if its audit says so, and tells it of weight updates, layer by layer, and of SGLang's own
rebalances. Under `incremental`, leaves SGLang's EPLB manager out.

Why: SGLang has no hook for any of these. Its manager plans on the serving thread from no knowledge of where experts
are, and moves a layer whole, through memory that it allocates then.

Drop when: SGLang calls plugins at these points, and lets one supply the EPLB manager.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.runtime_context import get_server_args

from sglang_ep import compat
from sglang_ep.config import EpConfig
from sglang_ep.layers.moe.layout import live_placements
from sglang_ep.patches import hooks
from sglang_ep.patches.batches import has_prefill
from sglang_ep.planning.loads import arrivals
from sglang_ep.runtime import EpRuntime

_RUNNER = "sglang.srt.model_executor.model_runner.ModelRunner"
_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater.WeightUpdater"
_UPDATES = (
    "update_weights_from_disk",
    "update_weights_from_tensor",
    "update_weights_from_ipc",
    "load_weights_from_distributed",
    "end_weight_update",
)


def apply() -> None:
    hooks.around(f"{_RUNNER}.maybe_init_eplb_manager", _sglangs_manager)
    hooks.after(f"{_RUNNER}.load_model", _start)
    hooks.after("sglang.srt.managers.scheduler.Scheduler.init_model_worker", _check)
    hooks.around(f"{_RUNNER}.forward", _step)
    hooks.around("sglang.srt.eplb.expert_location_updater.ExpertLocationUpdater.update", _rebalance)
    for name in _UPDATES:
        hooks.before(f"{_UPDATER}.{name}", _weights_change)
    # A trainer that writes into the ranks' memory by itself does so during a pause.
    hooks.before("sglang.srt.managers.scheduler.Scheduler.continue_generation", _weights_change)
    hooks.before(f"{_RUNNER}.check_weights", _weights_checked)


def _sglangs_manager(build: Callable[[ModelRunner], None], runner: ModelRunner) -> None:
    runner.eplb_manager = None
    if not EpConfig.of(get_server_args()).plan.incremental:
        build(runner)


def _start(_: None, runner: ModelRunner) -> None:
    if get_global_expert_location_metadata() is not None and not runner.is_draft_worker:
        with compat.model_scope(runner):
            EpRuntime.current = runtime = EpRuntime(runner.model, runner.model_config)
        if runtime.config.reads_peers:
            for method in {layer.quant_method for layer in runtime.layers.values()}:
                method.process_weights_after_loading = partial(_reloaded, runtime, method.process_weights_after_loading)


def _reloaded(runtime: EpRuntime, process: Callable[[Any], None], layer: Any) -> None:
    process(layer)
    if layer in runtime.layers.values():
        runtime.layer_reloaded(layer.layer_id)


def _check(_: None, scheduler: Any) -> None:
    """Only now, since the dispatcher's buffers would otherwise be taken from the KV cache's memory."""
    if EpRuntime.current:
        with compat.model_scope(scheduler.tp_worker.model_runner):
            EpRuntime.current.check()


def _step(
    forward: Callable[..., object], runner: ModelRunner, forward_batch: ForwardBatch, *args: object, **kwargs: object
) -> object:
    if not (runtime := EpRuntime.current) or runner.is_draft_worker:
        return forward(runner, forward_batch, *args, **kwargs)
    own_tokens = forward_batch.global_num_token_non_padded_cpu or 0
    runtime.before_step(own_tokens, has_prefill(forward_batch), forward_batch.global_num_tokens_cpu)
    output = forward(runner, forward_batch, *args, **kwargs)
    runtime.after_step()
    runtime.stop_on_mismatch()
    return output


def _weights_change(*_: object, **__: object) -> None:
    if EpRuntime.current:
        EpRuntime.current.weights_changed()


def _weights_checked(_: ModelRunner, action: str, *__: object, **___: object) -> None:
    if EpRuntime.current and action == "reset_tensors":
        EpRuntime.current.weights_reset()


def _rebalance(
    update: Callable[..., object],
    updater: object,
    weights: Mapping[int, Sequence[torch.Tensor]],
    new: object,
    *,
    update_layer_ids: list[int],
    **options: object,
) -> object:
    runtime, before = EpRuntime.current, live_placements()
    assert runtime
    if runtime.layers:
        weights = runtime.placed_tensors()
    # SGLang rebalances before the step has ended.
    with runtime.rank.writing_homes():
        result = update(updater, weights, new, update_layer_ids=update_layer_ids, **options)
    after = live_placements()
    runtime.observer.moved(int(arrivals(before, after, runtime.rows.ranks).sum()), after)
    if max(weights.keys()) in update_layer_ids:
        runtime.observer.rebalanced()
    return result
