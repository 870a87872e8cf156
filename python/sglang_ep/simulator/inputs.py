"""Open a load and its placements, and check that they fit the layout that is asked for."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from sglang_ep.balancing.windows import DECODE, PREFILL
from sglang_ep.formats.faults import MOST_SLOTS, naming, require_room
from sglang_ep.formats.load import read_trace
from sglang_ep.formats.placement import Placement, read_placement
from sglang_ep.formats.trace import Trace, count_routes
from sglang_ep.simulator.errors import InputError

# In a step of a load that has none of its own.
TOKENS_A_RANK = {PREFILL: 4096, DECODE: 128}
# Tokens that would fill fewer steps are taken as totals.
_LEAST_STEPS = 4
# DeepSeek's widest deployment has 320 ranks for 256 experts.
_RANKS_AN_EXPERT, _ALWAYS_ALLOWED, _MOST_RANKS = 4, 64, 1024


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

    def steps(self, size: int) -> np.ndarray:
        """Return [steps, layers, experts], as recorded or cut from the tokens. size: all ranks' tokens in a step."""
        if (ids := self.trace.topk_ids) is None or len(ids) < _LEAST_STEPS * size:
            return self.trace.steps
        with naming(self.path):
            require_room(shape := (len(ids) // size, *self.totals.shape), 4)
        steps, dense = np.zeros(shape, np.int32), len(self.totals) - ids.shape[1]
        for number, step in enumerate(steps):
            step[dense:] = count_routes(ids[number * size :][:size], self.experts)
        return steps

    def halves(self) -> tuple["Load", "Load"]:
        """Divide it into earlier and later traffic. Both halves of a load with only totals have them whole."""
        trace, halves = self.trace, []
        for half in range(2):
            counts, ids, sample = trace.counts, trace.topk_ids, trace.sample
            if ids is not None:
                ids, dense = np.array_split(ids, 2)[half] if len(ids) > 1 else ids, len(self.totals) - ids.shape[1]
                counts = np.pad(count_routes(ids, self.experts), ((dense, 0), (0, 0)))
            elif len(trace.steps) > 1:
                counts = np.array_split(counts, 2)[half]
            sample = None if sample is None else sample[half::2]
            halves.append(Load(self.path, replace(trace, counts=counts, topk_ids=ids, sample=sample)))
        return halves[0], halves[1]

    def with_layers(self, layers: np.ndarray) -> "Load":
        """Keep only these MoE layers. If they follow one another, no count is copied."""
        trace = self.trace

        def own(ids: np.ndarray | None) -> np.ndarray | None:
            return None if ids is None else ids[:, layers - len(self.totals) + ids.shape[1]]

        rows = slice(layers[0], layers[-1] + 1) if (np.diff(layers) == 1).all() else layers
        counts = trace.counts[..., rows, :]
        return Load(self.path, replace(trace, counts=counts, topk_ids=own(trace.topk_ids), sample=own(trace.sample)))

    def placement(self, path: Path, ranks: int | None, redundant: int | None, is_moe: np.ndarray) -> Placement:
        """is_moe: [layers] those of the model that have experts."""
        placement = read_placement(path, is_moe, self.experts)
        slots = placement.rows.shape[1]
        with naming(path):
            if redundant not in (None, slots - self.experts):
                raise ValueError(f"it does not fit: it has {slots - self.experts} redundant slots, not {redundant}")
            if ranks and placement.ranks not in (None, ranks):
                raise ValueError(f"it does not fit: it is for {placement.ranks} ranks, not {ranks}")
            if ranks and slots % ranks:
                raise ValueError(f"it does not fit: its {slots} slots do not divide by {ranks} ranks")
        return placement

    def check_size(self, ranks: int, redundant: int | None) -> None:
        most = min(max(_RANKS_AN_EXPERT * self.experts, _ALWAYS_ALLOWED), _MOST_RANKS)
        for name, value in (("--ranks", ranks), ("--redundant", redundant or 0)):
            if value > most:
                raise InputError(
                    f"{name} {value} is more than any deployment of {self.experts} experts has: the limit is {most}"
                )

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
