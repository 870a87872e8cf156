"""Read a placement, and fit it to a model. Each engine numbers its layers in its own way."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sglang_ep.formats.arrays import as_array, first
from sglang_ep.formats.containers import read_content
from sglang_ep.formats.faults import MOST_SLOTS, naming, quoted
from sglang_ep.formats.table import Table, placement_layout

SGLANG_KEY, ASCEND_KEY, TENSORRT_KEY = PLACEMENT_KEYS = (
    "physical_to_logical_map",
    "layer_list",
    "initial_global_assignments",
)


@dataclass(frozen=True)
class Placement:
    """rows: [rows, slots]. layers: each row's layer in the model, if the file says. ranks: likewise.

    draft: [1, slots] the file's row for the MTP layer, if it has one. It is not among `rows`.
    """

    rows: np.ndarray
    layers: list[int] | None = None
    ranks: int | None = None
    moe_layers_only: bool = False
    notes: tuple[str, ...] = ()
    draft: np.ndarray | None = None


def read_placement(path: Path, is_moe: np.ndarray, experts: int) -> Placement:
    """is_moe: [layers]. Returns a row for each of those; dense layers that the file lacks get `in_order`."""
    with naming(path):
        placement = _to_placement(read_content(path))
        rows, moe_layers = placement.rows, np.flatnonzero(is_moe).tolist()
        _require_table(rows)
        layers, notes, draft = placement.layers, [], None
        # A last row may be the draft's. If the load has no dense layer, a row too many may rather be one of those.
        counted = moe_layers if placement.moe_layers_only else list(range(len(is_moe)))
        if layers is None and len(rows) == len(counted) + 1 and (placement.moe_layers_only or not is_moe[0]):
            layers = [*counted, len(is_moe)]
        if layers and set(layers) >= {*moe_layers, len(is_moe)} and max(layers) == len(is_moe):
            draft = rows[[layers.index(len(is_moe))]]
            rows, layers = rows[np.array(layers) < len(is_moe)], [layer for layer in layers if layer < len(is_moe)]
            notes.append(f"{path}: its layer {len(is_moe)} is after the load's last, and was left out as that of MTP.")
        if layers is None:
            whole = len(rows) == len(is_moe) and not placement.moe_layers_only
            layers = list(range(len(is_moe))) if whole else moe_layers
        model = f"the load has {len(is_moe)} layers, {len(moe_layers)} of them with routes, and {experts} experts"
        if len(layers) != len(rows) or max(layers) >= len(is_moe):
            hint = (
                "; if the load leaves out dense layers, give --dense-layers"
                if is_moe[0] and (max(layers) >= len(is_moe) or len(rows) > len(layers))
                else ""
            )
            raise ValueError(f"it does not fit: its shape is {list(rows.shape)}, but {model}{hint}")
        if absent := sorted(set(moe_layers) - set(layers)):
            raise ValueError(f"it does not fit: it has no layer {absent[0]}, but {model}")
        whole_model = in_order(len(is_moe), experts, rows.shape[1]).astype(np.result_type(rows, np.int64))
        whole_model[layers] = rows
        whole_model = checked_placement(whole_model, experts)
        return Placement(whole_model, ranks=placement.ranks, notes=tuple(notes), draft=draft)


def in_order(layers: int, experts: int, slots: int) -> np.ndarray:
    """[layers, slots] SGLang's placement when it is given none."""
    return np.tile(np.arange(slots) % experts, (layers, 1))


def checked_placement(rows: np.ndarray, experts: int) -> np.ndarray:
    """rows: [layers, slots]. Returns them as int64."""
    if (wrong := ~((rows >= 0) & (rows < experts) & (rows % 1 == 0))).any():
        where = first(wrong, ("layer", "slot"))
        raise ValueError(f"{where} has expert {rows[wrong][0]:g}, but the model's are from 0 to {experts - 1}")
    rows = rows.astype(np.int64)
    held = np.zeros((len(rows), experts), np.bool_)
    held[np.arange(len(rows))[:, None], rows] = True
    if not held.all():
        layer, expert = np.argwhere(~held)[0]
        raise ValueError(f"layer {layer} has no slot for expert {expert}")
    return rows


def _require_table(rows: np.ndarray) -> None:
    if not rows.size:
        raise ValueError("it is empty")
    if rows.ndim != 2 or rows.shape[1] > MOST_SLOTS:
        raise ValueError(f"its shape is {list(rows.shape)}, not [layers, slots] with at most {MOST_SLOTS} slots")


def _to_placement(content: object) -> Placement:
    if isinstance(content, Table):
        return Placement(placement_layout(content))
    if not isinstance(content, dict):
        return Placement(as_array(content, "its content"))
    # TensorRT-LLM also accepts the placement nested within its other options.
    for key in ("moe_config", "load_balancer"):
        content = content[key] if isinstance(content.get(key), dict) else content
    keys = [key for key in PLACEMENT_KEYS if key in content]
    if len(keys) > 1:
        raise ValueError(f"it is ambiguous: it has both `{keys[0]}` and `{keys[1]}`")
    if keys == [ASCEND_KEY]:
        return _from_ascend(content)
    if keys == [TENSORRT_KEY]:
        return _from_tensorrt(content)
    if not keys and list(content) != ["arr_0"]:
        raise ValueError(f"it is not a placement: it has none of `{'`, `'.join(PLACEMENT_KEYS)}`")
    key = keys[0] if keys else "arr_0"
    return Placement(as_array(content[key], f"`{key}`"))


def _from_ascend(content: dict[str, object]) -> Placement:
    layers = _numbered(content, ASCEND_KEY, "layer_id", "moe_layer_count")
    devices = [_numbered(layer, "device_list", "device_id", "device_count") for layer in layers]
    table = as_array([[device.get("device_expert") for device in layer] for layer in devices], "`device_expert`")
    if table.ndim != 3:
        raise ValueError("each `device_expert` must be a list of experts")
    return Placement(table.reshape(len(table), -1), ranks=table.shape[1], moe_layers_only=True)


def _numbered(parent: dict[str, object], key: str, number: str, count: str) -> list[dict[str, object]]:
    """parent[key], in the order of its entries' numbers."""
    entries = parent.get(key)
    if not entries or not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError(f"`{key}` is empty, or not a list of objects")
    if parent.get(count, len(entries)) != len(entries):
        raise ValueError(f"`{count}` is {quoted(parent[count])}, but `{key}` has {len(entries)} entries")
    by_number = {entry[number]: entry for entry in entries if isinstance(entry.get(number), (int, float))}
    for missing in (index for index in range(len(entries)) if index not in by_number):
        raise ValueError(f"`{key}` has no entry with `{number}` {missing}")
    return [by_number[index] for index in range(len(entries))]


def _from_tensorrt(content: dict[str, object]) -> Placement:
    assignments = content[TENSORRT_KEY]
    if not assignments or not isinstance(assignments, dict) or not all(str(key).isdecimal() for key in assignments):
        raise ValueError(f"`{TENSORRT_KEY}` is empty, or not keyed by layer numbers")
    rows = as_array(list(assignments.values()), f"`{TENSORRT_KEY}`")
    if content.get("num_slots", rows.shape[-1]) != rows.shape[-1]:
        raise ValueError(f"`num_slots` is {quoted(content['num_slots'])}, but its layers have {rows.shape[-1]}")
    return Placement(rows, [int(layer) for layer in assignments])
