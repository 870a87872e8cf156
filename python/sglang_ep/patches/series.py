"""Which patches a launch needs, and applying them."""

import importlib
import logging
import sys
from collections.abc import Iterable
from typing import Protocol

from sglang_ep import host
from sglang_ep.config import BALANCED, INCREMENTAL_ALGORITHMS, MOONEP, OPTIONS, EpConfig, LaunchError, flag

logger = logging.getLogger(__name__)


def _in(folder: str, names: str) -> tuple[str, ...]:
    return tuple(f"{folder}.{name}" for name in names.split())


# In every process. They change nothing until a launch needs us.
ENTRY = _in("core", "cli_flags engine_options resolve_launch process_entry")
# In a launch that needs us, on any host.
ANY_HOST = _in(
    "core",
    """model_registry runtime server_info moe_layer expert_slots standard_routes initial_location eplb_algorithm
    recorder_counts recorder_rings""",
)
# Under `balanced` or `moonep`, on any host.
BALANCER = _in("core", "balancer direct_updates")
# Where our model files are preferred, on any host.
OUR_MODEL_FILES = _in("models", "checkpoint_reader checkpoint_update v4_config v4_cache")
# On the portable platform. The DP controller runs no model, and is spared the imports that the rest bring.
_PORTABLE_CONTROLLER = _in("cpu", "idle_waits")
PORTABLE = _PORTABLE_CONTROLLER + _in(
    "cpu",
    """branches device_module cores memory rope unpadded_config collectives attention draft_chain weights forked_start
    kv_transfer prefill_delayer node_ports lost_rank token_ids expert_method overlap recorder_utilisation""",
)


class Arguments(Protocol):
    """Those of SGLang's that can ask for us, as the user gave them."""

    moe_a2a_backend: str
    ep_dispatch_algorithm: str | None
    eplb_algorithm: str


_applied: set[str] = set()


def install() -> None:
    """The `sglang.srt.plugins` entry point."""
    try:
        if host.installed_sglang() != host.SUPPORTED_SGLANG:
            raise LaunchError(
                f"sglang-ep supports SGLang {host.SUPPORTED_SGLANG}, but {host.installed_sglang()} is installed; "
                f"install sglang=={host.SUPPORTED_SGLANG}"
            )
        apply_patches(ENTRY)
    except LaunchError as error:
        if host.needs_portable_platform() or _names_our_flags(sys.argv):
            # SGLang logs and ignores an Exception from a plugin, and would then run without us.
            raise SystemExit(str(error)) from error
        logger.warning("%s. This launch does not need it, and goes on without it.", error)


def needs_us(server_args: Arguments) -> bool:
    config = EpConfig.of(server_args)
    return (
        host.needs_portable_platform()
        or server_args.moe_a2a_backend == MOONEP
        or server_args.ep_dispatch_algorithm == BALANCED
        or server_args.eplb_algorithm in INCREMENTAL_ALGORITHMS
        or config.ep_model_files == "plugin"
        or bool(config.given("eplb_save_placement", "enable_expert_distribution_metrics"))
    )


def apply_for(server_args: Arguments, *, runs_model: bool = True) -> None:
    """Apply what this launch needs. The launcher does so too, so that a failure stops it before any rank starts."""
    if host.needs_portable_platform():
        apply_patches(PORTABLE if runs_model else _PORTABLE_CONTROLLER)
    if runs_model and needs_us(server_args):
        apply_patches(ANY_HOST)
        if EpConfig.of(server_args).plan.balanced:
            apply_patches(BALANCER)
        if host.prefers_our_files(EpConfig.of(server_args).ep_model_files):
            apply_patches(OUR_MODEL_FILES)


def apply_patches(names: Iterable[str]) -> None:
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
    return bool(words & {MOONEP, BALANCED, *INCREMENTAL_ALGORITHMS, *map(flag, OPTIONS)})
