"""What a launch rule is, and the common kinds. `rules.py` has the table."""

import re
from collections.abc import Callable, Collection, Sequence
from enum import Enum, auto
from typing import NamedTuple

from sglang_ep import compat
from sglang_ep.config import flag
from sglang_ep.host import ALLOW_UNTESTED, allows_untested
from sglang_ep.launch.request import Launch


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
