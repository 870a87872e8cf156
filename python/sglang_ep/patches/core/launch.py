"""How a launch is checked, and how the other patches reach its processes.

Wraps four steps of argument resolution: checks the launch against our rules, settles our plan, and declares our
defaults, `moonep` as `deepep`, and `balanced` as `dynamic`.

Why: a refusal has to come from the launcher, before any rank loads weights.

Drop when: SGLang knows `moonep`, and asks a platform for its defaults before it reads the model's config.

Applies the rest of the series in each of the server's processes, once that has its arguments.

Why: plugins load before the arguments are known. Patching then would touch launches that do not need us, and make the
detokenizer import the whole model runner.

Drop when: SGLang calls plugins with the resolved arguments and the process's role.

Has every process that is sent the server's arguments load sglang-ep as it unpickles them.

Why: SGLang loads plugins in only some of its processes. It leaves out the tokenizer workers of 0.5 and of
`sglang.Engine`, an encoder's ranks, and Ray's actors, which would then show the keys and ignore our flags.

Drop when: SGLang loads plugins wherever it publishes its arguments.
"""

import logging
from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.overrides import declare_resolution, model_config_of, resolving_view
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook
from sglang.srt.environ import envs
from sglang.srt.server_args import ServerArgs

from sglang_ep.config import MOONEP, MOONEP_OPTIONS, EpConfig
from sglang_ep.host import prefers_our_files
from sglang_ep.models import DEEPSEEK_V4
from sglang_ep.patches import hooks
from sglang_ep.patches.series import FRONT_END, apply_for, apply_patches, install, needs_us

logger = logging.getLogger(__name__)

Step = Callable[[ServerArgs], None]
Recipe = tuple[Callable[..., Any], tuple[Any, ...]]


def apply() -> None:
    # The first step that knows the DP layout; the first after the model's files are located; and one of the last.
    register_resolution_hook("handle_mega_moe")(_resolve_flags)
    register_resolution_hook("handle_missing_default_values")(_resolve_model)
    register_resolution_hook("handle_other_validations")(_check_resolved)
    register_resolution_hook("handle_model_specific_adjustments")(_keep_our_attention)

    hooks.after("sglang.srt.runtime_context.publish", _on_publish)

    hooks.after("sglang.srt.server_args.ServerArgs.__reduce__", _with_plugin)


# `launch` is imported only where it is used, since a launch that does not need us is spared what it imports.
def _resolve_flags(server_args: ServerArgs, step: Step) -> None:
    step(server_args)
    if server_args.moe_a2a_backend != MOONEP and EpConfig.of(server_args).given(*MOONEP_OPTIONS):
        logger.warning("The --moonep-* flags do nothing without --moe-a2a-backend moonep")
    if needs_us(server_args):
        apply_for(server_args)
        from sglang_ep.launch import resolve, rules

        launch = resolve.plan_launch(server_args)
        rules.enforce(launch, rules.Stage.FLAGS)
        launch.config.attach_to(server_args)
        _declare(server_args, resolve.declare_flags(launch))
        apply_for(server_args)
    config = EpConfig.of(server_args)
    if config.ep_transport == "torch" and not config.plan.torch_dispatcher:
        logger.warning("--ep-transport does nothing here: it is for moonep, and for balanced under deepep")


def _resolve_model(server_args: ServerArgs, step: Step) -> None:
    step(server_args)
    if needs_us(server_args):
        from sglang_ep.launch import resolve, rules

        launch = rules.Launch(server_args, EpConfig.of(server_args))
        rules.enforce(launch, rules.Stage.MODEL)
        _declare(server_args, resolve.declare_for_model(launch))


def _check_resolved(server_args: ServerArgs, step: Step) -> None:
    step(server_args)
    if needs_us(server_args):
        from sglang_ep.launch import rules

        rules.enforce(rules.Launch(server_args, EpConfig.of(server_args)), rules.Stage.RESOLVED)


def _keep_our_attention(server_args: ServerArgs, step: Step) -> None:
    kv_cache_dtype = resolving_view(server_args).kv_cache_dtype
    step(server_args)
    preferred = prefers_our_files(EpConfig.of(server_args).ep_model_files)
    if preferred and DEEPSEEK_V4 in model_config_of(server_args).hf_config.architectures:
        from sglang_ep.launch import resolve

        _declare(server_args, resolve.declare_v4_attention(kv_cache_dtype))


def _declare(server_args: ServerArgs, declared: dict[str, object]) -> None:
    if declared:
        declare_resolution(server_args, "sglang-ep", **declared)


def _on_publish(_: Any, server_args: Any, *, role: str, **__: Any) -> None:
    # SGLang's Rust server runs inside a scheduler.
    if role == "tokenizer" or (role == "scheduler" and envs.SGLANG_RUST_SERVER.get()):
        apply_patches(FRONT_END)
    if role != "detokenizer":
        apply_for(server_args, runs_model=role != "dp_controller")


def _with_plugin(recipe: Recipe, _: object) -> Recipe:
    return _install_and_rebuild, recipe


def _install_and_rebuild(rebuild: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    install()
    return rebuild(*arguments)
