"""Which patches a launch needs, and applying them."""

import importlib
import itertools
import logging
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

import yaml

from sglang_ep import host
from sglang_ep.config import BALANCED, INCREMENTAL_ALGORITHMS, MOONEP, OPTIONS, EpConfig, LaunchError, flag

logger = logging.getLogger(__name__)


def _in(folder: str, names: str) -> tuple[str, ...]:
    return tuple(f"{folder}.{name}" for name in names.split())


# In every process. But for hiding the keys, they change nothing until a launch needs us.
ENTRY = _in("core", "cli_flags engine_options resolve_launch process_entry every_process hidden_keys")
# In every launch, in the processes that take requests.
FRONT_END = _in("core", "private_dumps worker_keys")
# In a launch that needs us, on any host.
ANY_HOST = _in(
    "core",
    """model_registry runtime server_info moe_layer expert_slots standard_routes initial_location eplb_algorithm
    recorder_counts recorder_rings mode token_sample load_route stale_prefixes checkpoint_update rows_as_stored
    control_in_step token_prompts hash_routes send_buffers split_batches trial_clock""",
)
# Under `balanced`, `moonep` or `incremental`, on any host.
BALANCER = _in("core", "balancer direct_updates")
# Under `balanced` or `moonep`, with `--enable-waterfill`.
FILLER = _in("core", "waterfill shared_experts")
# Under `--load-balance-method balanced`. The DP controller needs only the first.
REQUESTS = _in("core", "choose_rank cut_batches")
# Where our model files are preferred, on any host.
OUR_MODEL_FILES = _in("models", "checkpoint_reader v4_config v4_cache")
# On the CPU platform. The DP controller runs no model, and is spared the imports that the rest bring.
_CPU_DP_CONTROLLER = _in("cpu", "idle_waits")
CPU_PLATFORM = _CPU_DP_CONTROLLER + _in(
    "cpu",
    """branches device_module cores memory rope unpadded_config collectives attention draft_chain weights forked_start
    kv_transfer prefill_delayer node_ports lost_rank token_ids expert_method overlap recorder_utilisation
    routed_experts embeddings worker_start""",
)


class GivenArguments(Protocol):
    """Those of SGLang's that can ask for us, as the user gave them."""

    moe_a2a_backend: str
    ep_dispatch_algorithm: str | None
    eplb_algorithm: str
    enable_waterfill: bool
    load_balance_method: str


_OUR_CHOICES = {
    "moe_a2a_backend": (MOONEP,),
    "ep_dispatch_algorithm": (BALANCED,),
    "eplb_algorithm": INCREMENTAL_ALGORITHMS,
    "load_balance_method": (BALANCED,),
}
_applied: set[str] = set()


def install() -> None:
    """The `sglang.srt.plugins` entry point."""
    try:
        if not host.may_patch():
            raise LaunchError(host.untested_release())
        if host.installed_sglang() not in host.TESTED_SGLANG:
            logger.warning("sglang-ep has not been tested with SGLang %s", host.installed_sglang())
        apply_patches(ENTRY)
    except LaunchError as error:
        if _names_our_flags(sys.argv[1:]) or (host.may_patch() and host.needs_cpu_platform()):
            # SGLang logs and ignores an Exception from a plugin, and would then run without us.
            raise SystemExit(str(error)) from error
        logger.warning("%s. This launch has none of its flags, and goes on as plain SGLang.", error)


def needs_us(server_args: GivenArguments) -> bool:
    config = EpConfig.of(server_args)
    return (
        host.needs_cpu_platform()
        or any(getattr(server_args, name) in values for name, values in _OUR_CHOICES.items())
        or config.ep_model_files == "plugin"
        or bool(config.given("eplb_save_placement", "enable_expert_distribution_metrics", "ep_mode"))
    )


def apply_for(server_args: GivenArguments, *, runs_model: bool = True) -> None:
    """Apply what this launch needs. The launcher does so too, so that a failure stops it before any rank starts."""
    if host.needs_cpu_platform():
        apply_patches(CPU_PLATFORM if runs_model else _CPU_DP_CONTROLLER)
    if runs_model and needs_us(server_args):
        apply_patches(ANY_HOST)
        if (plan := EpConfig.of(server_args).plan).experts:
            apply_patches(BALANCER + FILLER * (plan.balanced and server_args.enable_waterfill))
        if host.prefers_our_files(EpConfig.of(server_args).ep_model_files):
            apply_patches(OUR_MODEL_FILES)
    if EpConfig.of(server_args).plan.requests:
        apply_patches(REQUESTS if runs_model else REQUESTS[:1])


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
    """For when SGLang's parser cannot be asked. A word of ours that is another flag's value does not count."""
    words = [
        word for argument in argv for word in (argument.split("=", 1) if argument.startswith("--") else [argument])
    ]
    given: dict[str, object] = dict(itertools.zip_longest(words, words[1:]))
    if (path := Path(str(given.get("--config", "")))).is_file():
        given = {flag(key): value for key, value in (yaml.safe_load(path.read_bytes()) or {}).items()} | given
    chosen = (given.get(flag(name)) in values for name, values in _OUR_CHOICES.items())
    return any(chosen) or any(flag(name) in given for name in OPTIONS)
