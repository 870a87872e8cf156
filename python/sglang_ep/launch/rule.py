"""A launch as the rules and the defaults read it, and the kinds of rule. `rules.py` has the table."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import torch
from sglang.srt.arg_groups.overrides import model_config_of, resolving_view
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.eplb.expert_location import ModelConfigForExpertLocation
from sglang.srt.server_args import ServerArgs
from transformers import PretrainedConfig

from sglang_ep import compat
from sglang_ep.config import MOONEP, EpConfig, Plan, flag
from sglang_ep.host import ALLOW_UNTESTED, allows_untested, needs_cpu_platform
from sglang_ep.launch.model_files import chosen_class, is_ours
from sglang_ep.models import DEEPSEEK_V4


@dataclass(frozen=True)
class Launch:
    """server_args: the user's own input. What is known of the model may be read only once its files are located."""

    server_args: ServerArgs
    config: EpConfig

    def __getitem__(self, name: str) -> object:
        """For `str.format_map`, which then computes only the fields that a message names."""
        return getattr(self, name)

    @property
    def args(self) -> ServerArgs:
        """The arguments as resolved so far."""
        return resolving_view(self.server_args)

    @property
    def plan(self) -> Plan:
        return self.config.plan

    @property
    def on_cpu(self) -> bool:
        return needs_cpu_platform()

    @property
    def nvidia(self) -> bool:
        return torch.cuda.is_available() and not torch.version.hip

    @property
    def who(self) -> str:
        """The subject of an error's sentence."""
        if self.plan.moonep:
            return "MoonEP on the CPU platform" if self.on_cpu else "MoonEP"
        if self.on_cpu:
            return "The CPU platform"
        return "Balanced dispatch" if self.plan.balanced else "sglang-ep"

    @property
    def a2a_backend(self) -> str:
        """Waterfill makes SGLang replace a backend that it does not work with."""
        given = self.args.moe_a2a_backend or "none"
        return "deepep" if self.args.enable_waterfill and given not in ("megamoe", MOONEP) else str(given)

    @property
    def all_to_all(self) -> bool:
        return self.a2a_backend != "none"

    @property
    def fused_shared_experts(self) -> int:
        fuses = self.args.enforce_shared_experts_fusion or self.args.enable_waterfill
        return int(fuses and (getattr(self.model, "n_shared_experts", 0) or 0))

    @property
    def expert_ranks(self) -> int:
        """An all-to-all backend spreads the experts over every rank, whatever --ep-size says."""
        return int(self.args.tp_size if self.all_to_all else self.args.ep_size)

    @property
    def attention_ranks(self) -> int:
        return int(self.args.tp_size // self.args.attn_dp_size)

    @property
    def model_config(self) -> ModelConfig:
        return model_config_of(self.server_args)

    @property
    def model(self) -> PretrainedConfig:
        return self.model_config.hf_text_config

    @property
    def architecture(self) -> str:
        return str(self.model_config.hf_config.architectures[0])

    @property
    def is_v4(self) -> bool:
        return self.architecture == DEEPSEEK_V4

    @property
    def quantisation(self) -> dict[str, object]:
        """As the model's config declares it."""
        return getattr(self.model, "quantization_config", None) or {}

    @cached_property
    def runs_our_file(self) -> bool:
        return is_ours(chosen_class(self.model_config, self.config))

    @cached_property
    def model_class(self) -> type:
        # Imported late: importing the registry imports every stock model, until the model_registry patch has run.
        from sglang.srt.models.registry import ModelRegistry

        chosen = chosen_class(self.model_config, self.config)
        return chosen or ModelRegistry.resolve_model_cls(self.model_config.hf_config.architectures)[0]

    @cached_property
    def layout(self) -> ModelConfigForExpertLocation:
        """None if the model file has no expert-parallel layer."""
        describe = getattr(self.model_class, "get_model_config_for_expert_location", None)
        return describe(self.model_config.hf_config) if describe else None

    @property
    def slots(self) -> int:
        return int(self.layout.num_logical_experts + self.args.ep_num_redundant_experts)


class Stage(Enum):
    """When a rule is checked: on the flags alone; once the model's config is read; once SGLang has resolved all."""

    FLAGS = auto()
    MODEL = auto()
    RESOLVED = auto()


class Rule(NamedTuple):
    """refuses: for the docs. check: gives nothing, or the rest of a sentence that begins with who refuses."""

    refuses: str
    check: Callable[[Launch], str | None]


class Scope(NamedTuple):
    """Rules that hold under one condition. title: for the docs. who: takes the place of `Launch.who`."""

    title: str
    stage: Stage
    applies: Callable[[Launch], object]
    rules: Sequence[Rule]
    who: str | None = None

    def refusal(self, launch: Launch) -> str | None:
        for rule in self.rules if self.applies(launch) else ():
            if rest := rule.check(launch):
                return f"{self.who or launch.who} {rest}"
        return None


def when(refuses: str, test: Callable[[Launch], object], message: str) -> Rule:
    """message: may name the launch's fields, as in `{args.tp_size}` or `{model.num_hidden_layers}`."""
    return Rule(refuses, lambda launch: message.format_map(launch) if test(launch) else None)


def switched_on(*names: str, why: str = "", off: Collection[object] = ()) -> list[Rule]:
    """off: the values that count as off, besides those that are false."""

    def rule(name: str) -> Rule:
        given = f"{flag(name)} {{args.{name}}}" if off else flag(name)
        return when(
            f"`{flag(name)}`",
            lambda launch: (value := compat.argument(launch.args, name)) and value not in off,
            f"cannot run with {given}: {why}" if why else f"cannot run with {given}",
        )

    return [rule(name) for name in names]


def set_to(name: str, *values: object, why: str) -> Rule:
    return when(
        f"`{flag(name)}` set to {_either(values, '`')}",
        lambda launch: getattr(launch.args, name) in values,
        f"cannot run with {flag(name)} {{args.{name}}}: {why}",
    )


def untested(name: str, *values: object) -> Rule:
    """Refuse what has not been run against the balancer and the mover, even with stand-ins, unless the user insists."""
    listed, given = ("", "") if values == (True,) else (f" set to {_either(values, '`')}", f" {{args.{name}}}")
    return when(
        f"`{flag(name)}`{listed}, unless `{ALLOW_UNTESTED}=1`",
        lambda launch: getattr(launch.args, name) in values and not allows_untested(),
        f"has not been tested with {flag(name)}{given}: set {ALLOW_UNTESTED}=1 to try it, and run `sglang-ep verify`",
    )


def only(name: str, *values: object) -> Rule:
    """None among the values allows the flag to be left out."""
    return when(
        f"`{flag(name)}` other than {_either(values, '`')}",
        lambda launch: getattr(launch.args, name) not in values,
        f"cannot run with {flag(name)} {{args.{name}}}; use {_either(values)}",
    )


def config_key(key: str, read: Callable[[Launch], object], supported: Collection[object]) -> Rule:
    """read: gives the model's value."""

    def check(launch: Launch) -> str | None:
        if (value := read(launch)) in supported:
            return None
        return f"cannot run a model whose config sets `{key}` to {value}; it supports {_either(supported)}"

    return Rule(f"`{key}` other than {_either(supported, '`')}", check)


def divides(name: str, of: str, sizes: Callable[[Launch], tuple[int, int]]) -> Rule:
    """Require a size to divide a total. of: names that, with `{}` for its value. sizes: gives the two."""

    def check(launch: Launch) -> str | None:
        value, total = sizes(launch)
        if value >= 1 and total % value == 0:
            return None
        divisors = [size for size in range(1, total + 1) if total % size == 0]
        nearest = [size for size in divisors if size < value][-1:] + [size for size in divisors if size > value][:1]
        return f"needs {name} to divide {of.format(total)}, but it is {value}; try {_either(nearest)}"

    listed = f"A value of {name} that does not divide {' '.join(of.format('').split())}"
    return Rule(re.sub(r"--[a-z-]+", r"`\g<0>`", listed), check)


def _either(values: Collection[object], quote: str = "") -> str:
    *others, last = (f"{quote}{value}{quote}" for value in values if value is not None)
    return f"{', '.join(others)} or {last}" if others else last
