"""Our own launch options. They ride on SGLang's `ServerArgs`, and so reach every process."""

import math
from dataclasses import dataclass
from typing import Any

MOONEP = "moonep"
MODEL_FILE_CHOICES = ("auto", "plugin", "sglang")

# `ServerArgs` takes no new fields, but it keeps and pickles attributes that start with an underscore.
_ATTRIBUTE = "_sglang_ep_settings"


class LaunchError(ValueError):
    """A launch that we cannot serve. The message is one line, since it is the last one that the user sees."""


@dataclass(frozen=True)
class Settings:
    """Each field is the flag of the same name."""

    ep_model_files: str = "auto"
    moonep_prefetch_slots: int = 2
    moonep_tolerance: float = 0.02
    moonep_copy_cost: float = 64.0

    def __post_init__(self) -> None:
        for name in ("moonep_prefetch_slots", "moonep_tolerance", "moonep_copy_cost"):
            if not 0 <= getattr(self, name) < math.inf:
                raise LaunchError(f"MoonEP needs a finite {flag(name)} of 0 or more, got {getattr(self, name)}")

    def attach_to(self, server_args: Any) -> None:
        setattr(server_args, _ATTRIBUTE, self)

    @classmethod
    def of(cls, server_args: Any) -> "Settings":
        """The defaults if the arguments never passed through the parser, as with `sglang.Engine`."""
        return getattr(server_args, _ATTRIBUTE, None) or cls()


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


def wants_moonep(server_args: Any) -> bool:
    """Read from the user's raw input: the resolved backend says `deepep`."""
    return bool(server_args.moe_a2a_backend == MOONEP)
