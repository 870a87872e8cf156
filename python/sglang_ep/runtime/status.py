"""What `/server_info` says of a rank under `sglang_ep`, and `sglang-ep status` prints."""

from importlib.metadata import version

from sglang.srt.runtime_context import get_exec, get_parallel, get_server_args

from sglang_ep.config import BALANCED, MOONEP
from sglang_ep.runtime.ep_runtime import EpRuntime
from sglang_ep.runtime.request_runtime import RequestRuntime
from sglang_ep.runtime.sglang_eplb import baseline_dispatch


def status_of(runtime: EpRuntime) -> dict[str, object]:
    controller, observer = runtime.controller, runtime.observer
    asked, measured, deployment = controller.requests.mode, observer.times.measured, controller.deployment
    return {
        "version": version("sglang-ep"),
        "rank": get_parallel().tp_rank,
        "replica": get_parallel().dp_rank or 0,
        "mode": asked,
        # A mode that is asked for takes effect with the next step, which an idle server has not run.
        "mode_since_step": controller.since if asked == controller.mode else None,
        "steps": controller.steps,
        "measures": runtime.config.measures,
        "options": _options(runtime),
        "balancedness": observer.recent("balancedness"),
        "crossings": observer.recent("crossings"),
        "time": dict(observer.times.parts) if runtime.rank.times else None,
        "costs": measured._asdict() | {"slowness": list(measured.slowness or [1.0] * deployment.ranks)},
        "nodes": deployment.nodes,
        "moving": bool(controller.eplb and not controller.eplb.settled),
        "trial": _trial(runtime),
        "sglang_stall_seconds": deployment.sglang_stall if controller.eplb else 0,
        "why_no_trial": runtime.why_no_trial,
        "memory_bytes": dict(observer.memory),
        "moves": observer.moves,
        "last_rebalance": observer.last_rebalance,
        "last_skipped_rebalance": observer.last_skip,
        "requests": RequestRuntime.current and RequestRuntime.current.exchange.figures(),
        "audit": dict(observer.audit) if runtime.rank.audit else None,
        "late_jobs": dict(observer.late_jobs),
    }


def _trial(runtime: EpRuntime) -> dict[str, object] | None:
    """The last that was asked for. Only the first rank has its figures, and only once it has begun."""
    controller, figures = runtime.controller, runtime.observer.times.trial
    if not (request := controller.requests.trial):
        return None
    trial = controller.trial if controller.trial and controller.trial.request is request else None
    return {
        "number": request.number,
        "running": request.running,
        "stage": trial and trial.stage,
        "serving": trial and controller.serving,
        **(figures if figures and figures["number"] == request.number else {}),
    }


def _options(runtime: EpRuntime) -> dict[str, object]:
    """By their flags' names, with every `auto` and default settled. Those that do nothing here are left out."""
    config, moe, deployment = runtime.config, get_exec().moe, runtime.rank.deployment
    plan = config.plan
    options: dict[str, object] = {
        "ep_size": deployment.ranks,
        "ep_model_files": "plugin" if runtime.runs_our_file else "sglang",
        "moe_a2a_backend": MOONEP if plan.moonep else moe.moe_a2a_backend,
        "ep_dispatch_algorithm": BALANCED if plan.balanced else moe.ep_dispatch_algorithm,
        "ep_num_redundant_experts": moe.ep_num_redundant_experts,
        "enable_eplb": moe.enable_eplb,
    }
    if get_parallel().attn_dp_size > 1:
        options["load_balance_method"] = BALANCED if plan.requests else get_parallel().load_balance_method
    if plan.requests:
        options["ep_baseline_load_balance_method"] = config.ep_baseline_load_balance_method
    if moe.moe_a2a_backend == "deepep":
        options |= {"ep_transport": "torch" if plan.torch_dispatcher else "deepep", "deepep_mode": moe.deepep_mode}
    if plan.balanced and deployment.links.unit:
        options |= {"ep_crossing_cost": deployment.costs.crossing, "enable_waterfill": bool(deployment.shared)}
    if plan.moonep:
        names = ("moonep_plan", "moonep_prefetch_slots", "moonep_slot_memory", "moonep_tolerance")
        options |= {name: getattr(config, name) for name in names} | {"moonep_copy_cost": deployment.costs.copy}
    if moe.enable_eplb:
        options |= {"eplb_algorithm": moe.eplb_algorithm, "eplb_rebalance_num_iterations": deployment.interval}
    if plan.incremental:
        options |= {"eplb_max_moves_per_step": config.eplb_max_moves_per_step, "eplb_move_cost": deployment.costs.move}
        options["ep_baseline_algorithm"] = runtime.baseline_algorithm
    if plan.balanced:
        options["ep_baseline_dispatch"] = baseline_dispatch(config)
    if deployment.shared:
        options["ep_baseline_waterfill"] = config.ep_baseline_waterfill
    if plan.experts:
        options["ep_rank_speeds"] = config.ep_rank_speeds
    if config.eplb_save_placement:
        options["eplb_save_placement"] = config.eplb_save_placement
    return options | {"enable_metrics": get_server_args().enable_metrics}
