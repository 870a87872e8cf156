"""Our own launch options. They ride on SGLang's `ServerArgs`, and so reach every process."""

import math
from dataclasses import dataclass
from typing import Any

MOONEP = "moonep"
BALANCED = "balanced"
HIERARCHICAL = "incremental_hierarchical"
INCREMENTAL_ALGORITHMS = ("incremental", HIERARCHICAL)
MODEL_FILE_CHOICES = ("auto", "plugin", "sglang")
TRANSPORT_CHOICES = ("auto", "deepep", "torch")
# The decode steps from one plan of the replica table to the next.
TABLE_WINDOW = 32
MOONEP_FIELDS = ("moonep_prefetch_slots", "moonep_tolerance", "moonep_copy_cost")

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
    moonep_copy_cost: float | None = None
    eplb_max_moves_per_step: int = 8
    eplb_move_cost: float | None = None
    eplb_save_placement: str | None = None
    enable_expert_distribution_metrics: bool = False
    ep_transport: str = "auto"

    def __post_init__(self) -> None:
        for name in MOONEP_FIELDS:
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise LaunchError(f"MoonEP needs a finite {flag(name)} of 0 or more, got {getattr(self, name)}")
        if self.eplb_max_moves_per_step < 1:
            raise LaunchError(f"--eplb-max-moves-per-step must be 1 or more, got {self.eplb_max_moves_per_step}")
        if not 0 <= (self.eplb_move_cost or 0) < math.inf:
            raise LaunchError(f"--eplb-move-cost must be finite and 0 or more, got {self.eplb_move_cost}")

    def given(self, *names: str) -> list[str]:
        """Those of the fields that differ from their defaults."""
        return [name for name in names if getattr(self, name) != getattr(Settings, name)]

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


def wants_balanced(server_args: Any) -> bool:
    """Read from the user's raw input: the resolved algorithm says `static`."""
    return bool(server_args.ep_dispatch_algorithm == BALANCED)


def plans_dispatch(server_args: Any) -> bool:
    return wants_moonep(server_args) or wants_balanced(server_args)


def uses_host_sockets(server_args: Any) -> bool:
    """On the portable platform. Each pipeline stage dispatches among its own ranks."""
    on_one_host = server_args.nnodes <= server_args.pp_size
    return on_one_host and plans_dispatch(server_args) and Settings.of(server_args).ep_transport == "auto"


def prefetch_slots(server_args: Any) -> int:
    """Balanced dispatch is MoonEP with none."""
    return Settings.of(server_args).moonep_prefetch_slots if wants_moonep(server_args) else 0
