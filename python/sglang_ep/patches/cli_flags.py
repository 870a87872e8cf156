"""Adds `--moe-a2a-backend moonep`, the `--moonep-*` flags and `--ep-model-files` to SGLang's parser.

Why: the choices of `--moe-a2a-backend` are a fixed list, and `from_cli_args` drops what is not a field.

Drop when: SGLang lets a plugin register an all-to-all backend and arguments of its own.
"""

import argparse
from dataclasses import fields
from typing import Any

from sglang_ep.patches import hooks
from sglang_ep.settings import MODEL_FILE_CHOICES, MOONEP, Settings


def apply() -> None:
    hooks.after("sglang.srt.server_args.ServerArgs.add_cli_args", _add_flags)
    hooks.after("sglang.srt.server_args.ServerArgs.from_cli_args", _keep_flags)


def _add_flags(_: None, parser: argparse.ArgumentParser) -> None:
    backend = parser._option_string_actions["--moe-a2a-backend"]
    backend.choices = [*(backend.choices or ()), MOONEP]
    group = parser.add_argument_group("sglang-ep")
    group.add_argument(
        "--ep-model-files",
        choices=MODEL_FILE_CHOICES,
        default=Settings.ep_model_files,
        help="Whose model files run. auto: sglang-ep's on the portable platform, where it has one; else SGLang's.",
    )
    group.add_argument(
        "--moonep-prefetch-slots",
        type=int,
        default=Settings.moonep_prefetch_slots,
        help="Spare expert rows on each rank, in each MoE layer, for copies of hot experts. Default: %(default)s.",
    )
    group.add_argument(
        "--moonep-tolerance",
        type=float,
        default=Settings.moonep_tolerance,
        help="No copy is made once the busiest rank is within this fraction of the mean. Default: %(default)s.",
    )
    group.add_argument(
        "--moonep-copy-cost",
        type=float,
        default=Settings.moonep_copy_cost,
        help="The routes that a copy must take off the busiest rank, over the steps that it is expected to serve. "
        "Default: %(default)s.",
    )


def _keep_flags(server_args: Any, _: type, args: argparse.Namespace) -> None:
    given = {field.name: getattr(args, field.name) for field in fields(Settings) if hasattr(args, field.name)}
    Settings(**given).attach_to(server_args)
