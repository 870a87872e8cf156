"""Adds `--moe-a2a-backend moonep`, `--ep-dispatch-algorithm balanced` and our own flags to SGLang's parser.

Why: those choices are fixed lists, and `from_cli_args` drops what is not a field.

Drop when: SGLang lets a plugin register an all-to-all backend and arguments of its own.
"""

import argparse

from sglang.srt.server_args import ServerArgs

from sglang_ep.config import BALANCED, CHOICES, INCREMENTAL_ALGORITHMS, MOONEP, OPTIONS, EpConfig
from sglang_ep.patches import hooks


def apply() -> None:
    hooks.after("sglang.srt.server_args.ServerArgs.add_cli_args", _add_flags)
    hooks.after("sglang.srt.server_args.ServerArgs.from_cli_args", _keep_flags)


def _add_flags(_: None, parser: argparse.ArgumentParser) -> None:
    for option, choice in (("--moe-a2a-backend", MOONEP), ("--ep-dispatch-algorithm", BALANCED)):
        action = parser._option_string_actions[option]
        action.choices = [*(action.choices or ()), choice]
    algorithm = parser._option_string_actions["--eplb-algorithm"]
    algorithm.help = f"{algorithm.help}. sglang-ep adds {' and '.join(INCREMENTAL_ALGORITHMS)}, which move few weights."
    group = parser.add_argument_group("sglang-ep")
    group.add_argument(
        "--ep-model-files",
        choices=CHOICES["ep_model_files"],
        default=EpConfig.ep_model_files,
        help="Whose model files run. auto: sglang-ep's on the portable platform, where it has one; else SGLang's.",
    )
    group.add_argument(
        "--moonep-prefetch-slots",
        type=int,
        default=EpConfig.moonep_prefetch_slots,
        help="Spare expert rows on each rank, in each MoE layer, for copies of hot experts. Default: %(default)s.",
    )
    group.add_argument(
        "--moonep-tolerance",
        type=float,
        default=EpConfig.moonep_tolerance,
        help="No copy is made once the busiest rank is within this fraction of the mean. Default: %(default)s.",
    )
    group.add_argument(
        "--moonep-copy-cost",
        type=float,
        help="The routes that a copy must take off the busiest rank, over the steps that it is expected to serve. "
        "Default: 64 on a CPU, 1000 on a GPU.",
    )
    group.add_argument(
        "--ep-transport",
        choices=CHOICES["ep_transport"],
        default=EpConfig.ep_transport,
        help="What carries tokens under deepep and moonep. torch: torch.distributed. auto: on a GPU, DeepEP if it is "
        "there; on the CPU, Unix sockets if the ranks share a host; otherwise torch.",
    )
    group.add_argument(
        "--eplb-max-moves-per-step",
        type=int,
        default=EpConfig.eplb_max_moves_per_step,
        help="Under incremental EPLB, the most experts sent between two steps, over all ranks. Default: %(default)s.",
    )
    group.add_argument(
        "--eplb-move-cost",
        type=float,
        help="Under incremental EPLB, what moving one expert costs, in routes. Default: 32 on a CPU, 1000 on a GPU.",
    )
    group.add_argument(
        "--eplb-save-placement",
        metavar="PATH",
        help="Keep the live placement in this .json file, which --init-expert-location takes.",
    )
    group.add_argument(
        "--enable-expert-distribution-metrics",
        action="store_true",
        help="Log each step's balancedness, and export it if --enable-metrics is given.",
    )


def _keep_flags(server_args: ServerArgs, _: type, args: argparse.Namespace) -> None:
    given = {name: getattr(args, name) for name in OPTIONS if hasattr(args, name)}
    EpConfig(**given).attach_to(server_args)
