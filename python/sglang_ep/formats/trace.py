"""A load, checked and in order, whatever file it came from."""

from dataclasses import dataclass, field, replace

import numpy as np

from sglang_ep.formats.arrays import first, narrowed
from sglang_ep.formats.costs import RecordedCosts, RecordedLaunch
from sglang_ep.formats.faults import require_model, require_room

_LARGEST_COUNT = 2**53
_AXES = ("step", "layer", "expert")


@dataclass(frozen=True)
class Trace:
    """counts: [layers, experts] totals, or [steps, layers, experts]. A dense layer is a row of zeros.

    topk_ids: [tokens, MoE layers, top_k], if the file has them. labels: the layers', or empty.
    numbered: whether the format says that row n is the model's layer n.
    by_id: the file names each count's expert, and so does not show experts after the last that has any.
    doubts: what had to be assumed about the counts. remarks: what else a user should know.
    sample: like `topk_ids`, but of only some tokens, in no order, and perhaps of other tokens in each layer.
    """

    counts: np.ndarray
    topk_ids: np.ndarray | None = None
    labels: list[str] = field(default_factory=list)
    numbered: bool = False
    by_id: bool = False
    doubts: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    sample: np.ndarray | None = None
    costs: RecordedCosts | None = None
    launch: RecordedLaunch | None = None

    def tokens(self, layer: int) -> np.ndarray | None:
        """Return a layer's tokens, [tokens, top_k], if the file has any."""
        ids = self.sample if self.topk_ids is None else self.topk_ids
        # Dense layers may have been put before the file's own.
        return None if ids is None or (own := layer - self.counts.shape[-2] + ids.shape[1]) < 0 else ids[:, own]

    @property
    def steps(self) -> np.ndarray:
        """[steps, layers, experts]; totals are one step."""
        return self.counts.reshape(-1, *self.counts.shape[-2:])

    @property
    def totals(self) -> np.ndarray:
        """[layers, experts]"""
        return self.steps.sum(axis=0, dtype=np.float64)

    def with_experts(self, experts: int | None) -> "Trace":
        """experts: the model's, if the user has said."""
        present = self.counts.shape[-1]
        if experts is None:
            if not self.by_id:
                return self
            note = f"the model was taken to have {present} experts, by the highest id; if it has more, give --experts"
            # Models have a multiple of eight. With any other number, the last experts were probably idle.
            unlikely = present % 8 or self.topk_ids is not None
            return (
                replace(self, doubts=[*self.doubts, note]) if unlikely else replace(self, remarks=[*self.remarks, note])
            )
        if experts < present or (experts > present and not self.by_id):
            raise ValueError(f"it has {present} experts, and `experts` (--experts) says {experts}")
        require_model(0, experts)
        require_room((*self.counts.shape[:-1], experts), self.counts.itemsize)
        padding = [(0, 0)] * (self.counts.ndim - 1) + [(0, experts - present)]
        return replace(self, counts=np.pad(self.counts, padding)) if experts > present else self

    def with_dense_layers(self, dense: int) -> "Trace":
        """With that many layers of no load before the first that has any."""
        present = int(self.totals.any(axis=1).argmax())
        if present not in (0, dense):
            raise ValueError(f"it starts with {present} dense layers, and --dense-layers says {dense}")
        counts, labels = self.counts, self.labels and [""] * (dense - present) + self.labels
        if dense > present:
            require_room((len(self.steps), counts.shape[-2] + dense, counts.shape[-1]), counts.itemsize)
            counts = np.pad(counts, [(0, 0)] * (counts.ndim - 2) + [(dense, 0), (0, 0)])
        return replace(self, counts=counts, labels=labels, numbered=True)


def checked(trace: Trace) -> Trace:
    counts = trace.counts
    if not counts.size:
        raise ValueError(f"it is empty: its shape is {list(counts.shape)}")
    if counts.ndim not in (2, 3):
        raise ValueError(f"its shape is {list(counts.shape)}, not [layers, experts] or [steps, layers, experts]")
    require_model(*counts.shape[-2:])
    # If any count is NaN, so are the minimum and the maximum.
    lowest, highest = counts.min(), counts.max()
    if np.isnan(lowest):
        raise ValueError(f"the count at {first(np.isnan(counts), _AXES)} is NaN")
    if lowest < 0:
        raise ValueError(f"counts are not negative, but that at {first(counts == lowest, _AXES)} is {lowest:g}")
    if float(highest) > _LARGEST_COUNT:
        raise ValueError(f"the count at {first(counts == highest, _AXES)} is {highest:g}, which is too large")
    if not highest:
        raise ValueError("it is empty: every count is zero. Record while the server has requests")
    return replace(trace, counts=narrowed(counts)) if counts.ndim == 2 else trace


def doubting_placement(trace: Trace) -> Trace:
    """For a bare array, which does not say what it is."""
    counts = trace.counts
    if counts.max() == 1 and counts.min() == 0 and np.isin(counts, (0, 1)).all():
        doubt = "it looks like a placement, as a mask that has only 0 and 1, and was read as a load"
    elif (
        counts.ndim == 2
        and 3 < (ids := counts.max() + 1) <= counts.shape[1]
        and all(len(set(row)) == ids for row in counts)
    ):
        doubt = (
            f"it looks like a placement, since every row has each number from 0 to {ids - 1}, and was read as a load"
        )
    else:
        return trace
    return replace(trace, doubts=[*trace.doubts, doubt])


def oldest_first(trace: Trace, is_ring: bool) -> Trace:
    """Without unused steps, and oldest first. The counts are moved in place, since a dump can be large."""
    if trace.counts.ndim == 2:
        return trace
    steps = np.require(trace.counts, requirements=("C", "W"))
    used = steps.max(axis=(1, 2)) > 0
    order, remarks = np.flatnonzero(used), list(trace.remarks)
    # SGLang's recorder writes to a ring buffer, so a recording may wrap from the last row to the first.
    if is_ring and used[0] and used[-1] and len(gaps := np.flatnonzero(np.diff(order) > 1)) == 1:
        order = np.roll(order, -gaps[0] - 1)
        remarks.append(f"it is a ring that wrapped, and its steps were taken from row {order[0]} on")
    _permute(steps, [*order.tolist(), *np.flatnonzero(~used).tolist()], len(order))
    return replace(trace, counts=steps[: len(order)], remarks=remarks)


def _permute(rows: np.ndarray, sources: list[int], wanted: int) -> None:
    """rows[:wanted] = rows[sources[:wanted]], cycle by cycle."""
    for start in range(wanted):
        if sources[start] != start:
            held, place = rows[start].copy(), start
            while (source := sources[place]) != start:
                rows[place], sources[place], place = rows[source], place, source
            rows[place], sources[place] = held, place
