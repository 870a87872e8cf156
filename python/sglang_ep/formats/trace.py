"""A load, checked and in order, whatever file it came from."""

import json
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sglang_ep.formats.arrays import as_array, first, narrowed
from sglang_ep.formats.faults import MOST_SLOTS, naming, require_model, require_room

# What a recording keeps of its server: its launch, and the costs that it had measured.


# The order of `RecordedCosts.figures`.
FIGURES = ("prefill_route_us", "decode_route_us", "crossing", "move")
_COST_KEYS = ("measured_costs", "measured_slowness", "measured_nodes")
LAUNCH_KEY = "launch_json"
KEYS = (*_COST_KEYS, LAUNCH_KEY)
_LARGEST, _LINE = 2**30, 256


class RecordedLaunch(NamedTuple):
    """model: the last part of its path. config: its config.json, if `record` found that.

    phase: None for a server that does both. ranks, nodes: that the experts are spread over.
    prefills: how many of the recorded steps were prefill's, if the server counted them.
    """

    model: str
    config: dict[str, Any] | None
    phase: str | None
    on_cpu: bool
    ranks: int
    nodes: int
    prefills: int | None = None

    def arrays(self) -> dict[str, np.ndarray]:
        """Give the bytes of JSON text, since a load's formats hold only arrays, and none with long rows."""
        text = json.dumps(self._asdict()).encode()
        return {LAUNCH_KEY: np.array(list(text + b" " * (-len(text) % _LINE)), np.uint8).reshape(-1, 1, _LINE)}

    @classmethod
    def read(cls, content: Mapping[str, object]) -> "RecordedLaunch | None":
        if LAUNCH_KEY not in content:
            return None
        text = as_array(content[LAUNCH_KEY], f"`{LAUNCH_KEY}`").astype(np.uint8).tobytes()
        try:
            saved = json.loads(text)
            launch = cls(*(saved[name] for name in cls._fields))
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"`{LAUNCH_KEY}` is not as `sglang-ep record` writes it") from None
        counted = all(isinstance(count, int) and count > 0 for count in (launch.ranks, launch.nodes))
        counted &= launch.prefills is None or (isinstance(launch.prefills, int) and launch.prefills >= 0)
        if not (counted and isinstance(launch.config, dict | None) and launch.phase in ("prefill", "decode", None)):
            raise ValueError(f"`{LAUNCH_KEY}` has no valid config, phase, ranks, nodes and prefills")
        return launch


class RecordedCosts(NamedTuple):
    """figures: [4], 0 for one that was not sure. slowness: [ranks]. nodes: those that the ranks spanned."""

    figures: np.ndarray
    slowness: np.ndarray
    nodes: int

    def arrays(self) -> dict[str, np.ndarray]:
        return dict(zip(_COST_KEYS, (self.figures, self.slowness, np.array([self.nodes])), strict=True))

    @classmethod
    def read(cls, content: Mapping[str, object]) -> "RecordedCosts | None":
        if not (present := [key for key in _COST_KEYS if key in content]):
            return None
        if missing := [key for key in _COST_KEYS if key not in content]:
            raise ValueError(f"it has `{present[0]}`, but no `{missing[0]}`")
        figures, slowness, nodes = (as_array(content[key], f"`{key}`").astype(np.float64) for key in _COST_KEYS)
        if figures.shape != (len(FIGURES),) or not ((figures == 0) | ((figures > 1e-6) & (figures < _LARGEST))).all():
            raise ValueError(f"`{_COST_KEYS[0]}` must have {len(FIGURES)} finite numbers of 0 or more")
        if slowness.ndim != 1 or not slowness.size or not ((slowness > 0) & (slowness < _LARGEST)).all():
            raise ValueError(f"`{_COST_KEYS[1]}` must have a finite number above 0 for each rank")
        if nodes.size != 1 or nodes.item() not in range(1, len(slowness) + 1) or len(slowness) % nodes.item():
            raise ValueError(f"`{_COST_KEYS[2]}` must be one number that divides the {len(slowness)} ranks")
        return cls(figures, slowness, int(nodes.item()))


_LARGEST_COUNT = 2**53
AXES = ("step", "layer", "expert")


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
        raise ValueError(f"the count at {first(np.isnan(counts), AXES)} is NaN")
    if lowest < 0:
        raise ValueError(f"counts are not negative, but that at {first(counts == lowest, AXES)} is {lowest:g}")
    if float(highest) > _LARGEST_COUNT:
        raise ValueError(f"the count at {first(counts == highest, AXES)} is {highest:g}, which is too large")
    if not highest:
        raise ValueError("it is empty: every count is zero. Record while the server has requests")
    return replace(trace, counts=narrowed(counts)) if counts.ndim == 2 else trace


def likeness_to_placement(counts: np.ndarray) -> str:
    """Say why a bare array, which does not say what it is, looks like a placement; or nothing."""
    if counts.max() == 1 and counts.min() == 0 and np.isin(counts, (0, 1)).all():
        return "as a mask that has only 0 and 1"
    ids = counts.max() + 1
    if counts.ndim == 2 and 3 < ids <= counts.shape[1] and all(len(set(row)) == ids for row in counts):
        return f"since every row has each number from 0 to {ids - 1}"
    return ""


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


# Loads that were saved token by token, or pass by pass.


_PADDING = -1
_IDS_AT_ONCE = 2**22
_DUMP_NAME, _ONE_DUMP_SECONDS = re.compile(r".*_(\d+\.\d+)_\d+\.pt", re.IGNORECASE), 10


def count_routes(topk_ids: np.ndarray, experts: int) -> np.ndarray:
    """topk_ids: [tokens, layers, top_k]. Returns [layers, experts]."""
    layers = topk_ids.shape[1]
    require_model(layers, experts)
    offsets = np.arange(layers)[:, None] * (experts + 1) - _PADDING
    counts = np.zeros(layers * (experts + 1), np.int64)
    for part in np.array_split(topk_ids, topk_ids.size // _IDS_AT_ONCE + 1):
        counts += np.bincount((part.astype(np.int64) + offsets).ravel(), minlength=len(counts))
    return counts.reshape(layers, -1)[:, 1:].copy()


def from_topk_ids(content: dict[str, object], counts: np.ndarray | None) -> Trace:
    """counts: the file's own counts, if it has any. They must agree with its `topk_ids`."""
    ids, by_id = as_array(content["topk_ids"], "`topk_ids`"), False
    if ids.ndim != 3 or not ids.size:
        raise ValueError(f"`topk_ids` has shape {list(ids.shape)}, not [tokens, layers, top_k] with none of them 0")
    if counts is not None and counts.ndim:
        experts = counts.shape[-1]
    elif "num_experts" in content:
        experts = int(np.asarray(content["num_experts"]).item())
    else:
        experts = int(np.clip(np.nan_to_num(float(ids.max())), 0, MOST_SLOTS - 1)) + 1
        by_id = True
    _require_ids(ids, experts, "`topk_ids`", ("token", "layer", "choice"))
    totals = count_routes(ids, experts)
    if counts is None:
        return Trace(totals, ids, by_id=by_id)
    if not np.array_equal(counts.sum(axis=0) if counts.ndim == 3 else counts, totals):
        raise ValueError("it is ambiguous: its counts are not those of its `topk_ids`, as [tokens, layers, top_k]")
    return Trace(counts, ids) if counts.ndim == 2 else Trace(counts, sample=ids)


def with_sample(trace: Trace, content: object, name: str) -> Trace:
    """Add a sample of tokens, which need not add up to the counts. name: what the file calls it."""
    ids, shape = as_array(content, name), trace.counts.shape[-2:]
    if len(shape) < 2 or ids.ndim != 3 or not ids.size or ids.shape[1] != shape[0]:
        raise ValueError(f"{name} has shape {list(ids.shape)}, not [tokens, layers, top_k] for counts of {list(shape)}")
    _require_ids(ids, shape[1], name, ("token", "layer", "choice"))
    return replace(trace, sample=ids.astype(np.int16))


def from_records(dumps: Iterable[tuple[Path, object]]) -> Trace:
    """The files of SGLang's `per_token` and `per_pass` modes, one for each rank, and what each holds."""
    by_rank: dict[int, list[tuple[Path, dict[int, int]]]] = {}
    passes: dict[int, np.ndarray] = {}
    for path, dump in dumps:
        with naming(path):
            for rank, own in _passes_by_rank(dump).items():
                earlier = by_rank.setdefault(rank, [])
                sums = {step: zlib.crc32(counts.tobytes()) for step, counts in own.items()}
                if not any(_repeats(path, sums, *other, rank) for other in earlier):
                    for step, counts in own.items():
                        passes[step] = passes.get(step, 0) + counts
                        require_room((len(passes), *counts.shape), counts.itemsize)
                earlier.append((path, sums))
    if not passes:
        raise ValueError("it is empty: it has no records")
    remark = f"it has the records of rank {', '.join(map(str, sorted(by_rank)))}; a folder's files are summed"
    return Trace(np.stack([passes[step] for step in sorted(passes)]), numbered=True, remarks=[remark])


def _passes_by_rank(dump: object) -> dict[int, dict[int, np.ndarray]]:
    if not isinstance(dump, dict) or not {"records", "last_physical_to_logical_map"} <= dump.keys():
        raise ValueError("it is not one rank's `records` with their map; name the one file to read")
    placement = as_array(dump["last_physical_to_logical_map"], "its map")
    _require_ids(placement, MOST_SLOTS, "its map", ("layer", "slot"), lowest=0)
    found: dict[int, dict[int, np.ndarray]] = {}
    for record in dump["records"]:
        own, step = found.setdefault(int(record.get("rank", 0)), {}), int(record["forward_pass_id"])
        own[step] = own.get(step, 0) + _logical_counts(record, placement.astype(np.int64))
        require_room((len(own), *own[step].shape), own[step].itemsize)
    return found


def _repeats(path: Path, own: dict[int, int], other: Path, others: dict[int, int], rank: int) -> bool:
    """Say whether a second file of one rank has the same routes as the first, or else further ones.

    Ranks that divide their experts between them all write the same number, at the same time and of the same passes.
    own, others: each pass's checksum.
    """
    times = [float(found[1]) for each in (path, other) if (found := _DUMP_NAME.fullmatch(each.name))]
    if own.keys() != others.keys() or len(times) < 2 or abs(times[0] - times[1]) > _ONE_DUMP_SECONDS:
        raise ValueError(f"it is ambiguous: {other.name} is of rank {rank} too; keep one recording")
    return own == others


def _logical_counts(record: dict[str, object], placement: np.ndarray) -> np.ndarray:
    if "global_physical_count" in record:
        physical = as_array(record["global_physical_count"], "`global_physical_count`")
    else:
        ids = as_array(record.get("topk_ids_of_layer"), "a record's `topk_ids_of_layer`", ends_with_layers=False)
        _require_ids(ids, placement.shape[1], "`topk_ids_of_layer`", ("layer", "token", "choice"))
        physical = count_routes(ids.swapaxes(0, 1), placement.shape[1])
    if physical.shape != placement.shape:
        raise ValueError(f"a record's shape is {list(physical.shape)}, and its map's {list(placement.shape)}")
    if not (physical >= 0).all():
        raise ValueError(f"pass {record['forward_pass_id']} has a count that is negative or NaN")
    counts = np.zeros((len(placement), placement.max() + 1), np.result_type(physical, np.int32))
    np.add.at(counts, (np.arange(len(placement))[:, None], placement), physical)
    return counts


def _require_ids(ids: np.ndarray, limit: int, name: str, axes: tuple[str, ...], lowest: int = _PADDING) -> None:
    if ids.ndim != len(axes):
        raise ValueError(f"{name} has shape {list(ids.shape)}, not [{', '.join(axes)}]")
    wrong = (ids < lowest) | (ids >= limit) | (ids != np.floor(ids) if ids.dtype.kind == "f" else False)
    if wrong.any():
        raise ValueError(f"{name} is {ids[wrong][0]} at {first(wrong, axes)}, which is no id from 0 to {limit - 1}")
