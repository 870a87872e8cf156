"""Open a load and its placements, and check that they fit the layout that is asked for."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from sglang_ep.formats.faults import MOST_SLOTS, naming, require_room
from sglang_ep.formats.load import read_trace
from sglang_ep.formats.placement import Placement, read_placement
from sglang_ep.formats.routes import count_routes
from sglang_ep.formats.trace import Trace
from sglang_ep.simulator.errors import InputError

_STEP_TOKENS, _LEAST_STEPS = 4096, 16


@dataclass(frozen=True)
class Load:
    """A load file that has been read."""

    path: Path
    trace: Trace

    @classmethod
    def open(cls, path: Path, dense_layers: int | None, experts: int | None) -> "Load":
        with naming(path):
            trace = read_trace(path, experts)
            return cls(path, trace if dense_layers is None else trace.with_dense_layers(dense_layers))

    @cached_property
    def totals(self) -> np.ndarray:
        """The routes of all steps, [layers, experts]."""
        return self.trace.totals

    @property
    def is_moe(self) -> np.ndarray:
        """Whether each layer has routes, [layers]."""
        return np.asarray(self.totals.any(axis=1))

    @property
    def experts(self) -> int:
        return int(self.totals.shape[1])

    @property
    def notes(self) -> list[str]:
        return [f"{self.path}: {note}." for note in self.trace.doubts + self.trace.remarks]

    def summary(self) -> dict[str, object]:
        sizes = {"steps": len(self.trace.steps), "layers": len(self.totals), "moe_layers": int(self.is_moe.sum())}
        return {"path": str(self.path), **sizes, "experts": self.experts, "routes": round(self.totals.sum())}

    def steps(self, step_tokens: int | None) -> tuple[np.ndarray, list[str]]:
        """Return [steps, layers, experts], as recorded or cut from the tokens, and a note if they were cut."""
        if (ids := self.trace.topk_ids) is None:
            return self.trace.steps, []
        size = min(step_tokens or min(_STEP_TOKENS, -(-len(ids) // _LEAST_STEPS)), len(ids))
        starts, dense = range(0, len(ids), size), len(self.totals) - ids.shape[1]
        with naming(self.path):
            require_room((len(starts), *self.totals.shape), 4)
        steps = np.zeros((len(starts), *self.totals.shape), np.int32)
        for step, start in zip(steps, starts, strict=True):
            step[dense:] = count_routes(ids[start : start + size], self.experts)
        return steps, [f"{self.path} has tokens and no steps, so it was cut into steps of {size} (--step-tokens)."]

    def placement(self, path: Path, ranks: int | None, redundant: int | None) -> Placement:
        placement = read_placement(path, self.is_moe, self.experts)
        slots = placement.rows.shape[1]
        with naming(path):
            if redundant not in (None, slots - self.experts):
                raise ValueError(f"it does not fit: it has {slots - self.experts} redundant slots, not {redundant}")
            if ranks and placement.ranks not in (None, ranks):
                raise ValueError(f"it does not fit: it is for {placement.ranks} ranks, not {ranks}")
            if ranks and slots % ranks:
                raise ValueError(f"it does not fit: its {slots} slots do not divide by {ranks} ranks")
        return placement

    def check_layout(self, ranks: int, redundant: int, nodes: int = 1, groups: int | None = None) -> None:
        experts = f"the {self.experts} experts of {self.path}"
        if spare := (self.experts + redundant) % ranks:
            nearest = " or ".join(str(count) for count in (redundant - spare, redundant - spare + ranks) if count >= 0)
            raise InputError(
                f"{experts} plus --redundant {redundant} do not divide by --ranks {ranks}; try --redundant {nearest}"
            )
        if self.experts + redundant > MOST_SLOTS:
            raise InputError(f"{experts} plus --redundant {redundant} are more than the limit of {MOST_SLOTS} slots")
        if ranks % nodes:
            raise InputError(f"--nodes {nodes} does not divide --ranks {ranks}")
        if groups and self.experts % groups:
            raise InputError(f"--groups {groups} does not divide {experts}")
        if groups and groups % nodes:
            raise InputError(f"--nodes {nodes} does not divide --groups {groups}")
