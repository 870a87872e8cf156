"""What is refused and chosen for `balanced` dispatch and for EPLB. `args` is SGLang's view of the arguments."""

import logging
import os
from pathlib import Path
from typing import Any

from sglang.srt.eplb.eplb_algorithms import EplbAlgorithm

from sglang_ep.settings import BALANCED, HIERARCHICAL, INCREMENTAL_ALGORITHMS, MOONEP, LaunchError, Settings, flag

logger = logging.getLogger(__name__)

_LEAST_RECORDED_STEPS = 1000


def resolve_balancing(args: Any, settings: Settings, who: str) -> dict[str, Any]:
    """The arguments to declare."""
    declared: dict[str, Any] = {}
    if args.ep_dispatch_algorithm == BALANCED:
        _check_balanced(args)
        # SGLang's choice of replica is then only what a route is recorded as.
        declared["ep_dispatch_algorithm"] = "static"
    algorithms = ("auto", *INCREMENTAL_ALGORITHMS, *EplbAlgorithm.__members__)
    if args.eplb_algorithm not in algorithms:
        raise LaunchError(f"{who} knows no --eplb-algorithm {args.eplb_algorithm}; use one of {', '.join(algorithms)}")
    if args.enable_eplb and args.eplb_rebalance_num_iterations < 1:
        raise LaunchError(f"{who} needs --eplb-rebalance-num-iterations of 1 or more")
    if args.enable_eplb and (mode := args.expert_distribution_recorder_mode) in ("per_pass", "per_token"):
        raise LaunchError(f"{who} cannot run --enable-eplb with --expert-distribution-recorder-mode {mode}; use stat")
    if args.enable_eplb and args.eplb_algorithm in INCREMENTAL_ALGORITHMS:
        _check_incremental(args)
        if args.expert_distribution_recorder_buffer_size is None:
            # The ring is only the user's, and need not be as short as the time between rebalances.
            steps = max(args.eplb_rebalance_num_iterations, _LEAST_RECORDED_STEPS)
            declared["expert_distribution_recorder_buffer_size"] = steps
    else:
        for name in settings.given("eplb_max_moves_per_step", "eplb_move_cost"):
            logger.warning("%s does nothing without --enable-eplb --eplb-algorithm incremental", flag(name))
    if settings.eplb_save_placement is not None:
        _check_placement_file(Path(settings.eplb_save_placement))
    if settings.enable_expert_distribution_metrics and args.expert_balancedness_report_mode == "off":
        declared["expert_balancedness_report_mode"] = "both" if args.enable_metrics else "server_log"
    return declared


def check_groups(args: Any, groups: int | None) -> None:
    if args.eplb_algorithm == HIERARCHICAL and (not groups or groups % args.nnodes):
        raise LaunchError(
            f"--eplb-algorithm {HIERARCHICAL} needs the model's expert groups (`n_group`: {groups}) "
            f"to divide among --nnodes {args.nnodes}; use --eplb-algorithm incremental"
        )


def _check_balanced(args: Any) -> None:
    who = f"--ep-dispatch-algorithm {BALANCED}"
    for name in ("enable_two_batch_overlap", "enable_single_batch_overlap"):
        if getattr(args, name):
            raise LaunchError(f"{who} cannot run with {flag(name)}: it plans and dispatches a batch as a whole")
    if args.moe_a2a_backend == "none":
        raise LaunchError(f"{who} needs all-to-all dispatch: give --moe-a2a-backend deepep")
    if args.moe_a2a_backend not in ("deepep", MOONEP):
        raise LaunchError(f"{who} cannot run with --moe-a2a-backend {args.moe_a2a_backend}; use deepep or moonep")
    if not args.ep_num_redundant_experts and args.moe_a2a_backend == "deepep":
        logger.warning("%s has no replicas to split routes over: give --ep-num-redundant-experts", who)


def _check_incremental(args: Any) -> None:
    for refused, name in (
        (args.ep_dispatch_algorithm == "lp", "--ep-dispatch-algorithm lp"),
        (args.elastic_ep_backend, "--elastic-ep-backend"),
        # These keep a second, repacked copy of the experts.
        ("megamoe" in args.moe_a2a_backend, f"--moe-a2a-backend {args.moe_a2a_backend}"),
    ):
        if refused:
            raise LaunchError(f"--eplb-algorithm {args.eplb_algorithm} cannot run with {name}")


def _check_placement_file(path: Path) -> None:
    folder = path.resolve().parent
    if path.suffix != ".json" or path.is_dir():
        raise LaunchError(f"--eplb-save-placement {path} must name a .json file, for --init-expert-location to read")
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise LaunchError(f"--eplb-save-placement {path}: {folder} is not a folder that can be written to")
