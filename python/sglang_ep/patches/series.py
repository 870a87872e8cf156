"""Which patches a launch needs, and applying them."""

import importlib
import itertools
import logging
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from sglang_ep import host
from sglang_ep.config import BALANCED, INCREMENTAL_ALGORITHMS, MOONEP, OPTIONS, EpConfig, LaunchError, flag

if TYPE_CHECKING:
    from sglang.srt.server_args import ServerArgs

logger = logging.getLogger(__name__)

# In every process. But for hiding the keys, they change nothing until a launch needs us.
ENTRY = ("core.cli_flags", "core.launch", "core.hidden_keys")
# In every launch, in the processes that take requests.
FRONT_END = ("core.front_end",)
# In a launch that needs us, on any host.
ANY_HOST = (
    "core.model_registry",
    "core.step",
    "core.moe_layer",
    "core.hash_layers",
    "core.eplb",
    "core.recorder",
    "core.http_routes",
    "core.weight_updates",
)
# Under `balanced`, `moonep` or `incremental`, on any host.
BALANCER = ("core.balancer",)
# Under `balanced` or `moonep`, with `--enable-waterfill`.
WATERFILL = ("core.waterfill", "core.shared_experts")
# Under `--load-balance-method balanced`. The DP controller needs only the first.
REQUESTS = ("core.choose_rank", "core.cut_batches")
# Where our model files are preferred, on any host.
OUR_MODEL_FILES = ("core.model_files",)
# On the CPU platform. The DP controller runs no model, and needs only the first.
CPU_PLATFORM = (
    "cpu.idle_waits",
    "cpu.cuda_calls",
    "cpu.processes",
    "cpu.layers",
    "cpu.kv_cache",
    "cpu.speculation",
    "cpu.prompts",
)

# The values of SGLang's arguments, as the user gave them, that ask for us.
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


def needs_us(server_args: "ServerArgs") -> bool:
    config = EpConfig.of(server_args)
    return (
        host.needs_cpu_platform()
        or any(getattr(server_args, name) in values for name, values in _OUR_CHOICES.items())
        or config.ep_model_files == "plugin"
        or bool(config.given("eplb_save_placement", "enable_expert_distribution_metrics", "ep_mode"))
    )


def apply_for(server_args: "ServerArgs", *, runs_model: bool = True) -> None:
    """Apply what this launch needs. The launcher does so too, so that a failure stops it before any rank starts."""
    if host.needs_cpu_platform():
        apply_patches(CPU_PLATFORM if runs_model else CPU_PLATFORM[:1])
    if runs_model and needs_us(server_args):
        apply_patches(ANY_HOST)
        if (plan := EpConfig.of(server_args).plan).experts:
            apply_patches(BALANCER + WATERFILL * (plan.balanced and server_args.enable_waterfill))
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
