"""Which patches a launch needs, and applying them."""

import importlib
import logging
import sys
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

from sglang_ep import host
from sglang_ep.settings import (
    BALANCED,
    INCREMENTAL_ALGORITHMS,
    MOONEP,
    LaunchError,
    Settings,
    flag,
    plans_dispatch,
)

logger = logging.getLogger(__name__)

# In every process. They change nothing until a launch needs us.
ENTRY = ("cli_flags", "resolve_launch", "process_entry")
# In a launch that needs us, on any host.
ANY_HOST = (
    "model_registry",
    "server_info",
    "recorder_layer_index",
    "recorder_logical_counts",
    "recorder_as_routed",
    "recorder_sharing",
    "recorder_skips_draft",
    "initial_location",
    "expert_slots",
    "decode_table",
    "eplb_algorithm",
    "eplb_manager",
    "eplb_observer",
)
# Under `moonep` or `balanced`, on a GPU.
GPU = ("gpu_moe_layer",)
# Where our model files are preferred, on any host.
OUR_MODEL_FILES = ("checkpoint_reader", "checkpoint_update", "v4_config", "v4_cache")
# On the portable platform. The DP controller runs no model, and is spared the imports that the rest bring.
_PORTABLE_CONTROLLER = ("cpu_idle_waits",)
PORTABLE = (
    *_PORTABLE_CONTROLLER,
    "cpu_branches",
    "cpu_device_module",
    "cpu_cores",
    "cpu_memory",
    "cpu_rope",
    "cpu_unpadded_config",
    "cpu_reduce_scatter",
    "cpu_attention",
    "cpu_draft_chain",
    "cpu_weights",
    "cpu_forked_start",
    "cpu_all_to_all",
    "cpu_kv_transfer",
    "cpu_kv_layout",
    "cpu_prefill_delayer",
    "cpu_node_ports",
    "cpu_lost_rank",
    "cpu_token_ids",
    "moe_layer",
    "recorder_counts_once",
    "recorder_utilisation",
)

_applied: set[str] = set()


def install() -> None:
    """The `sglang.srt.plugins` entry point."""
    try:
        if host.installed_sglang() != host.SUPPORTED_SGLANG:
            raise LaunchError(
                f"sglang-ep supports SGLang {host.SUPPORTED_SGLANG}, but {host.installed_sglang()} is installed; "
                f"install sglang=={host.SUPPORTED_SGLANG}"
            )
        _apply(ENTRY)
    except LaunchError as error:
        if host.needs_portable_platform() or _names_our_flags(sys.argv):
            # SGLang logs and ignores an Exception from a plugin, and would then run without us.
            raise SystemExit(str(error)) from error
        logger.warning("%s. This launch does not need it, and goes on without it.", error)


def needs_us(server_args: Any) -> bool:
    settings = Settings.of(server_args)
    return (
        host.needs_portable_platform()
        or plans_dispatch(server_args)
        or server_args.eplb_algorithm in INCREMENTAL_ALGORITHMS
        or settings.ep_model_files == "plugin"
        or bool(settings.given("eplb_save_placement", "enable_expert_distribution_metrics"))
    )


def apply_for(server_args: Any, *, runs_model: bool = True) -> None:
    """Apply what this launch needs. The launcher does so too, so that a failure stops it before any rank starts."""
    if host.needs_portable_platform():
        _apply(PORTABLE if runs_model else _PORTABLE_CONTROLLER)
    if runs_model and needs_us(server_args):
        _apply(ANY_HOST)
        if plans_dispatch(server_args) and not host.needs_portable_platform():
            _apply(GPU)
        if host.prefers_our_files(Settings.of(server_args).ep_model_files):
            _apply(OUR_MODEL_FILES)


def _apply(names: Iterable[str]) -> None:
    for name in names:
        if name not in _applied:
            try:
                importlib.import_module(f"{__package__}.{name}").apply()
            except Exception as error:
                cause = " ".join(f"{type(error).__name__}: {error}".split())
                raise LaunchError(
                    f"sglang-ep's patch {name} did not take on SGLang {host.installed_sglang()} ({cause})"
                ) from error
            _applied.add(name)


def _names_our_flags(argv: list[str]) -> bool:
    words = {word for argument in argv for word in argument.split("=", 1)}
    return bool(words & {MOONEP, BALANCED, *INCREMENTAL_ALGORITHMS, *(flag(field.name) for field in fields(Settings))})
