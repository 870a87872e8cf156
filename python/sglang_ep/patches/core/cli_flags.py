"""Our flags, on the command line and in `sglang.Engine`.

Adds `--moe-a2a-backend moonep`, `--ep-dispatch-algorithm balanced` and our own flags to SGLang's parser.

Why: those choices are fixed lists, and `from_cli_args` drops what is not a field.

Drop when: SGLang lets a plugin register an all-to-all backend and arguments of its own.

Lets `sglang.Engine` take our flags as keywords, such as `moonep_prefetch_slots=4`.

Why: it passes its keywords to `ServerArgs`, which takes no new fields.

Drop when: SGLang lets a plugin register arguments of its own.
"""

import argparse
import sys
from typing import Any

from sglang.srt.server_args import ServerArgs

from sglang_ep.config import BALANCED, CHOICES, INCREMENTAL_ALGORITHMS, MOONEP, OPTIONS, EpConfig, flag
from sglang_ep.patches import hooks

_HELP = {
    "ep_mode": "baseline: serve as SGLang's EPLB would. off: split, copy and move nothing. "
    "`sglang-ep mode` changes it while the server runs. Default: %(default)s.",
    "ep_baseline_algorithm": "Under incremental EPLB, the --eplb-algorithm that it has replaced, which the baseline "
    "plans with. Default: %(default)s.",
    "ep_baseline_dispatch": "Under balanced and moonep, the --ep-dispatch-algorithm that the baseline runs. auto: the "
    "one that is given, or else SGLang's default. Default: %(default)s.",
    "ep_baseline_load_balance_method": "Under --load-balance-method balanced, the method that it has replaced, which "
    "chooses the ranks in any mode but on. Default: %(default)s, as in SGLang.",
    "ep_baseline_waterfill": "The launch that this one replaces had --enable-waterfill, so the baseline runs SGLang's "
    "Waterfill, outside CUDA graphs. Without this, the baseline keeps the shared expert on its token's rank.",
    "ep_rank_speeds": "measured: a rank that is slow for its load gets fewer routes. equal: it is only named. "
    "Default: %(default)s.",
    "ep_model_files": "Whose model files run. auto: sglang-ep's on the CPU platform, where it has one; else SGLang's.",
    "moonep_prefetch_slots": "Spare expert rows on each rank, in each MoE layer, for copies of hot experts. "
    "Default: %(default)s.",
    "moonep_tolerance": "No copy is made once the busiest rank is within this fraction of the mean. "
    "Default: %(default)s.",
    "moonep_copy_cost": "The routes that a copy must take off the busiest rank, over the steps that it is expected to "
    "serve. Default: 64 on a CPU, about 850 for V3 on a GPU, where a copy between nodes costs 11 times that.",
    "moonep_plan": "ahead: fill the slots from the recent steps' counts, without making a step wait. exact: plan each "
    "batch from all ranks' counts, while the device waits. Default: %(default)s.",
    "moonep_slot_memory": "per-layer: each MoE layer has its own slots, which keep their experts. shared: all layers "
    "share two sets, which are refilled in every prefill step. Default: %(default)s.",
    "ep_skip_startup_check": "Do not check that routes reach their experts: neither before serving, nor by the audit "
    "while serving.",
    "ep_transport": "What carries tokens under deepep and moonep. torch: torch.distributed. auto: DeepEP if it can "
    "run, and otherwise torch. Default: %(default)s.",
    "eplb_max_moves_per_step": "Under incremental EPLB, the most experts that one rank sends between two steps, and "
    "the most that it receives. Default: %(default)s.",
    "eplb_move_cost": "Under incremental EPLB, what moving one expert costs, in routes. Default: as measured. Until "
    "then, 32 on a CPU, and on GPUs an estimate for the model. For DeepSeek-V3 that is about 850 on one node, and 9300 "
    "on several, where a move within a node costs an eleventh of it.",
    "ep_crossing_cost": "Under balanced and moonep, what one token on the busiest link costs, in routes. 0 evens out "
    "the routes alone. Default: as measured. Until then, an estimate for the model on H100s, which for DeepSeek-V3 is "
    "1 on one node, 9.3 on two and 6.4 on four; and a tenth of that under two-batch overlap.",
    "eplb_save_placement": "Keep the live placement in this .json file, which --init-expert-location takes.",
    "enable_expert_distribution_metrics": "Log each step's balancedness, and measure it by phase under any placement "
    "or EPLB. With --enable-metrics, export it.",
}
_PARSING: dict[str, dict[str, Any]] = {
    **{name: {"choices": choices} for name, choices in CHOICES.items()},
    **{name: {"type": int} for name in ("moonep_prefetch_slots", "eplb_max_moves_per_step")},
    **{name: {"type": float} for name in ("moonep_tolerance", "moonep_copy_cost")},
    **{name: {"type": float} for name in ("eplb_move_cost", "ep_crossing_cost")},
    "eplb_save_placement": {"metavar": "PATH"},
    **{name: {"action": "store_true"} for name in OPTIONS if getattr(EpConfig, name) is False},
}
_ENGINE = "sglang.srt.entrypoints.engine"


def apply() -> None:
    hooks.after("sglang.srt.server_args.ServerArgs.add_cli_args", _add_flags)
    hooks.after("sglang.srt.server_args.ServerArgs.from_cli_args", _keep_flags)

    _extend_engine()
    # Importing the engine here would slow every process. An engine loads the plugins before it reads its keywords.
    hooks.after("sglang.srt.plugins.load_plugins", _extend_engine)


def _add_flags(_: None, parser: argparse.ArgumentParser) -> None:
    added = {"--moe-a2a-backend": MOONEP, "--ep-dispatch-algorithm": BALANCED, "--load-balance-method": BALANCED}
    for option, choice in added.items():
        action = parser._option_string_actions[option]
        action.choices = [*(action.choices or ()), choice]
    algorithm = parser._option_string_actions["--eplb-algorithm"]
    algorithm.help = f"{algorithm.help}. sglang-ep adds {' and '.join(INCREMENTAL_ALGORITHMS)}, which move few weights."
    add_our_flags(parser)


def add_our_flags(parser: argparse.ArgumentParser) -> list[argparse.Action]:
    group = parser.add_argument_group("sglang-ep")
    return [
        group.add_argument(flag(name), default=getattr(EpConfig, name), help=_HELP[name], **_PARSING[name])
        for name in OPTIONS
    ]


def _keep_flags(server_args: ServerArgs, _: type, args: argparse.Namespace) -> None:
    given = {name: getattr(args, name) for name in OPTIONS if hasattr(args, name)}
    EpConfig(**given).attach_to(server_args)


def _extend_engine(*_: object) -> None:
    engine = getattr(sys.modules.get(_ENGINE), "Engine", None)
    if engine and engine.server_args_class is ServerArgs:
        engine.server_args_class = staticmethod(_server_args)


def _server_args(**keywords: Any) -> ServerArgs:
    config = EpConfig(**{name: keywords.pop(name) for name in OPTIONS if name in keywords})
    server_args = ServerArgs(**keywords)
    config.attach_to(server_args)
    return server_args
