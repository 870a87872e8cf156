"""`EpConfig`: our own launch options. It travels on SGLang's `ServerArgs`, and so reaches every process."""

import math
import os
from dataclasses import dataclass, field, fields

MOONEP = "moonep"
BALANCED = "balanced"
HIERARCHICAL = "incremental_hierarchical"
INCREMENTAL_ALGORITHMS = ("incremental", HIERARCHICAL)
OFF, ON, BASELINE = MODES = ("off", "on", "baseline")
# What `/set_internal_state` takes for each, since it takes only numbers.
MODE_NUMBERS = {OFF: 0, ON: 2, BASELINE: 3}
# What the metrics call the mode while a trial runs, and the most seconds that one may.
TRIAL, LONGEST_TRIAL = "trial", 7200
# The MoE layers' share of a step's time in `simulate` and `check`, where none is given.
MOE_SHARE = 0.6
# What `--init-expert-location` is if it is not given.
TRIVIAL_LOCATION = "trivial"
# SGLang's Waterfill keeps a token's candidates in 32 bits, and its kernel needs a power of two.
WATERFILL_RANKS = (2, 4, 8, 16, 32)
LOAD_ROUTE = "/ep/dump_load"
_SGLANGS_METHODS = ("round_robin", "follow_bootstrap_room", "total_requests", "total_tokens")
CHOICES = {
    "ep_mode": MODES,
    "ep_baseline_algorithm": ("auto", "deepseek", "deepseek_hierarchical", "deepseek_vec", "deepseek_vec_hierarchical"),
    "ep_baseline_dispatch": ("auto", "static", "dynamic"),
    "ep_baseline_load_balance_method": ("auto", *_SGLANGS_METHODS),
    "ep_rank_speeds": ("measured", "equal"),
    "ep_model_files": ("auto", "plugin", "sglang"),
    "ep_transport": ("auto", "deepep", "torch"),
    "moonep_plan": ("ahead", "exact"),
    "moonep_slot_memory": ("per-layer", "shared"),
}
# What the recorder keeps for the user, however often EPLB rebalances.
LEAST_RECORDED_STEPS = 1000
_MOONEP_NUMBERS = ("moonep_prefetch_slots", "moonep_tolerance", "moonep_copy_cost")
_ASK_FOR_MEASURES = ("enable_expert_distribution_metrics", "ep_mode")
MOONEP_OPTIONS = (*_MOONEP_NUMBERS, "moonep_plan", "moonep_slot_memory")

# `ServerArgs` takes no new fields, but it keeps and pickles attributes that start with an underscore.
_ATTRIBUTE = "_sglang_ep_config"


class LaunchError(ValueError):
    """A launch that we cannot serve. The message is one line, since it is the last one that the user sees."""


@dataclass(frozen=True)
class Plan:
    """What the launcher has settled from SGLang's arguments and ours.

    balanced: the balancer chooses each route's replica. It does so under `moonep` too.
    incremental: our rebalancer runs in place of SGLang's.
    torch_dispatcher: under `deepep`, our dispatcher carries the tokens over torch.distributed, in place of DeepEP.
    requests: we choose each request's DP rank, and cut the ranks' prefill batches by time.
    """

    balanced: bool = False
    moonep: bool = False
    incremental: bool = False
    torch_dispatcher: bool = False
    requests: bool = False

    @property
    def experts(self) -> bool:
        """Whether we balance the experts, by choosing replicas or by moving them."""
        return self.balanced or self.incremental


@dataclass(frozen=True)
class EpConfig:
    """Each field but `plan` is the flag, and the `sglang.Engine` keyword, of the same name."""

    ep_model_files: str = "auto"
    moonep_prefetch_slots: int = 2
    moonep_tolerance: float = 0.02
    moonep_copy_cost: float | None = None
    eplb_max_moves_per_step: int = 4
    eplb_move_cost: float | None = None
    eplb_save_placement: str | None = None
    enable_expert_distribution_metrics: bool = False
    ep_transport: str = "auto"
    moonep_plan: str = "ahead"
    moonep_slot_memory: str = "per-layer"
    ep_skip_startup_check: bool = False
    ep_mode: str = ON
    ep_crossing_cost: float | None = None
    ep_baseline_algorithm: str = "auto"
    ep_baseline_dispatch: str = "auto"
    ep_baseline_load_balance_method: str = "auto"
    ep_baseline_waterfill: bool = False
    ep_rank_speeds: str = "measured"
    plan: Plan = field(default_factory=Plan)

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise LaunchError(f"{flag(name)} must be one of {', '.join(choices)}, got {getattr(self, name)!r}")
        for name in ("moonep_prefetch_slots", "eplb_max_moves_per_step"):
            if not isinstance(getattr(self, name), int):
                raise LaunchError(f"{flag(name)} must be a whole number, got {getattr(self, name)!r}")
        for name in _MOONEP_NUMBERS:
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise LaunchError(f"MoonEP needs a finite {flag(name)} of 0 or more, got {getattr(self, name)}")
        if self.eplb_max_moves_per_step < 1:
            raise LaunchError(f"--eplb-max-moves-per-step must be 1 or more, got {self.eplb_max_moves_per_step}")
        for name in ("eplb_move_cost", "ep_crossing_cost"):
            if not 0 <= (getattr(self, name) or 0) < math.inf:
                raise LaunchError(f"{flag(name)} must be finite and 0 or more, got {getattr(self, name)}")

    @property
    def measures(self) -> bool:
        """Whether the balance of every step is measured."""
        return self.plan.experts or bool(self.given(*_ASK_FOR_MEASURES))

    @property
    def times_steps(self) -> bool:
        """Whether the ranks time their steps, as a trial needs."""
        return self.measures or self.plan.requests

    @property
    def prefetch_slots(self) -> int:
        """Those that a rank really has in each MoE layer."""
        return self.moonep_prefetch_slots if self.plan.moonep else 0

    @property
    def plans_batches(self) -> bool:
        """Whether MoonEP plans each batch on the host."""
        return self.plan.moonep and self.moonep_plan == "exact"

    @property
    def shares_slots(self) -> bool:
        return bool(self.prefetch_slots) and self.moonep_slot_memory == "shared"

    @property
    def reads_peers(self) -> bool:
        """Whether the prefetch slots are filled within a step, from the memory of the node's other ranks."""
        return bool(self.prefetch_slots) and (self.plans_batches or self.shares_slots)

    @property
    def slots_serve_decode(self) -> bool:
        """Whether the prefetch slots are filled between steps and keep their experts, so that decode may use them."""
        return bool(self.prefetch_slots) and not self.reads_peers

    @property
    def sends_experts(self) -> bool:
        """Whether we send experts to other ranks between steps."""
        return self.plan.incremental or self.slots_serve_decode

    def resumes(self, initial_location: str) -> bool:
        """Whether that value of `--init-expert-location` names the file that `--eplb-save-placement` does."""
        saved = self.eplb_save_placement
        return saved is not None and os.path.realpath(saved) == os.path.realpath(initial_location)

    def given(self, *names: str) -> list[str]:
        """Those of the options that differ from their defaults."""
        return [name for name in names if getattr(self, name) != getattr(EpConfig, name)]

    def attach_to(self, server_args: object) -> None:
        setattr(server_args, _ATTRIBUTE, self)

    @classmethod
    def of(cls, server_args: object) -> "EpConfig":
        """The defaults, if a program has built the arguments itself."""
        return getattr(server_args, _ATTRIBUTE, None) or cls()


OPTIONS = tuple(option.name for option in fields(EpConfig) if option.name != "plan")


def flag(option: str) -> str:
    return "--" + option.replace("_", "-")
