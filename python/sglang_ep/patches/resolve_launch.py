"""Wraps three steps of argument resolution: checks the launch, sets the portable defaults and those of our V4 file,
and declares `moonep` as `deepep`, and `balanced` as `static`.

Why: SGLang's `is_deepep()` guards already give model files the token layout that MoonEP needs. A refusal has to come
from the launcher, before any rank loads weights.

Drop when: SGLang knows `moonep`, and asks a platform for its defaults before it reads the model's config.
"""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolving_view
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

from sglang_ep.host import needs_portable_platform, prefers_our_files
from sglang_ep.models import DEEPSEEK_V4
from sglang_ep.patches.series import apply_for, needs_us
from sglang_ep.settings import MOONEP_FIELDS, Settings, plans_dispatch, uses_host_sockets, wants_moonep

logger = logging.getLogger(__name__)

Step = Callable[[Any], None]


def apply() -> None:
    # The first step that knows the DP layout, and the first after the model's files are located.
    register_resolution_hook("handle_mega_moe")(_resolve_flags)
    register_resolution_hook("handle_missing_default_values")(_check_model)
    register_resolution_hook("handle_model_specific_adjustments")(_keep_our_attention)


def _who(server_args: Any) -> str:
    if wants_moonep(server_args):
        return "MoonEP on the portable platform" if needs_portable_platform() else "MoonEP"
    if needs_portable_platform():
        return "The portable platform"
    return "Balanced dispatch" if plans_dispatch(server_args) else "sglang-ep"


def _resolve_flags(server_args: Any, step: Step) -> None:
    settings = Settings.of(server_args)
    if not wants_moonep(server_args) and settings.given(*MOONEP_FIELDS):
        logger.warning("The --moonep-* flags do nothing without --moe-a2a-backend moonep")
    if settings.given("ep_transport") and not plans_dispatch(server_args):
        logger.warning("--ep-transport does nothing without moonep or balanced")
    if needs_us(server_args):
        from sglang_ep.launch.balancing import resolve_balancing
        from sglang_ep.launch.flags import resolve_flags

        args, who = resolving_view(server_args), _who(server_args)
        declared = resolve_balancing(args, settings, who) | resolve_flags(args, who, uses_host_sockets(server_args))
        if _plans_on_gpu(server_args):
            from sglang_ep.launch.gpu import check_gpu_flags

            check_gpu_flags(args, settings, who)
        declare_resolution(server_args, "sglang-ep", **declared)
        apply_for(server_args)
    step(server_args)


def _check_model(server_args: Any, step: Step) -> None:
    step(server_args)
    if needs_us(server_args):
        from sglang_ep.launch.flags import log_dispatch_mode
        from sglang_ep.launch.model_checks import check_model

        rows = check_model(server_args, _who(server_args))
        if _plans_on_gpu(server_args):
            _resolve_gpu_model(server_args, rows)
        if plans_dispatch(server_args):
            log_dispatch_mode(
                resolving_view(server_args), "MoonEP" if wants_moonep(server_args) else "Balanced dispatch"
            )
    if _runs_our_v4(server_args):
        from sglang_ep.launch.deepseek import v4_defaults

        declare_resolution(server_args, "sglang-ep", **v4_defaults(resolving_view(server_args)))


def _resolve_gpu_model(server_args: Any, rows: int) -> None:
    from sglang_ep.launch.gpu import check_gpu_rows, resolve_gpu_model

    args, settings, who = resolving_view(server_args), Settings.of(server_args), _who(server_args)
    check_gpu_rows(args, settings, rows + bool(args.enforce_shared_experts_fusion), who)
    if declared := resolve_gpu_model(args, settings, model_config_of(server_args), who):
        declare_resolution(server_args, "sglang-ep", **declared)


def _plans_on_gpu(server_args: Any) -> bool:
    return plans_dispatch(server_args) and not needs_portable_platform()


def _keep_our_attention(server_args: Any, step: Step) -> None:
    kv_cache_dtype = resolving_view(server_args).kv_cache_dtype
    step(server_args)
    if _runs_our_v4(server_args):
        from sglang_ep.launch.deepseek import v4_attention

        declare_resolution(server_args, "sglang-ep", **v4_attention(kv_cache_dtype))


def _runs_our_v4(server_args: Any) -> bool:
    preferred = prefers_our_files(Settings.of(server_args).ep_model_files)
    return preferred and DEEPSEEK_V4 in model_config_of(server_args).hf_config.architectures
