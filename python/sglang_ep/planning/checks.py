"""Argument checks for the planners, whose compiled code trusts its input."""

import math
from numbers import Integral, Real

import numpy as np
from numpy.typing import ArrayLike

from sglang_ep.jit import cached
from sglang_ep.planning.split import EMPTY, Ints, column_sums

# Sums over a million such values still fit in int64.
_LARGEST_COUNT = 2**40


def regular_array(name: str, value: ArrayLike, shape: str) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} must be a {shape} array, but its rows differ in length") from error


def whole_matrix(name: str, value: ArrayLike, shape: str, lowest: int, highest: int = _LARGEST_COUNT) -> Ints:
    """Check a two-dimensional array of whole numbers, and return an int64 copy."""
    array = regular_array(name, value, shape)
    if array.ndim != 2:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    if array.dtype.kind not in "iuf":
        raise ValueError(f"{name} must hold whole numbers, got dtype {array.dtype}")
    if array.dtype.kind == "f" and (fractional := array[array != np.floor(array)]).size:
        raise ValueError(f"{name} must hold whole numbers, got {fractional[0]}")
    if array.dtype.kind == "i":
        # One compiled pass, since `plan_step` is called for every layer of every step.
        whole, within = _copy_within(np.ascontiguousarray(array, np.int64), lowest, highest)
        if within:
            return whole
    if array.size:
        if (smallest := array.min().item()) < lowest:
            raise ValueError(f"{name} must not be below {lowest}, got the negative value {smallest}")
        if (largest := array.max().item()) > highest:
            raise ValueError(f"{name} must not be above {highest}, got {largest}")
    return np.array(array, dtype=np.int64, order="C")


@cached()
def _copy_within(array: Ints, lowest: int, highest: int) -> tuple[Ints, bool]:
    values, copy, outside = array.ravel(), np.empty(array.size, np.int64), 0
    for index in range(len(values)):
        copy[index] = values[index]
        outside |= (values[index] - lowest) | (highest - values[index])
    return copy.reshape(array.shape), outside >= 0


def require_resident(name: str, counts: Ints, resident: Ints) -> None:
    """counts: [sources, experts]. resident: [ranks, m], -1 for an empty slot."""
    if (expert := _first_unplaced(counts, resident)) != EMPTY:
        raise ValueError(f"expert {expert} has routes in {name}, but is resident on no rank")


@cached()
def _first_unplaced(counts: Ints, resident: Ints) -> int:
    unserved = column_sums(counts)
    for expert in resident.ravel():
        if expert != EMPTY:
            unserved[expert] = 0
    return int(unserved.argmax()) if unserved.max() > 0 else EMPTY


def whole_number(name: str, value: object, lowest: int, highest: int) -> int:
    if not isinstance(value, (int, Integral)) or not lowest <= int(value) <= highest:
        raise ValueError(f"{name} must be a whole number from {lowest} to {highest}, got {value!r}")
    return int(value)


def checked_nodes(nodes: int, ranks: int) -> int:
    if ranks % whole_number("nodes", nodes, 1, ranks):
        raise ValueError(f"nodes={nodes} does not divide the {ranks} ranks")
    return int(nodes)


def non_negative(name: str, value: object, highest: float = math.inf) -> float:
    if not isinstance(value, (int, float, Real)) or not 0 <= float(value) <= highest:
        raise ValueError(f"{name} must be a number from 0 to {highest}, got {value!r}")
    return float(value)


def load_steps(name: str, value: ArrayLike, axes: tuple[str, ...] = ("layers", "experts")) -> np.ndarray:
    """Check a load of [*axes] or [steps, *axes], and return the second. It is not copied: a dump can be large."""
    shape = "[{0}] or [steps, {0}]".format(", ".join(axes))
    array = regular_array(name, value, shape)
    if array.ndim - len(axes) not in (0, 1) or not array.size:
        raise ValueError(f"{name} must have shape {shape}, none of them 0, got {array.shape}")
    if array.dtype.kind not in "iuf":
        raise ValueError(f"{name} must hold numbers, got dtype {array.dtype}")
    # A NaN comes out of both.
    if not 0 <= array.min() <= array.max() < math.inf:
        for fault, found in (("NaN", np.isnan(array)), ("negative", array < 0), ("infinite", np.isinf(array))):
            if found.any():
                raise ValueError(f"{name} is {fault} at {np.argwhere(found)[0].tolist()}")
    return array if array.ndim > len(axes) else array[None]
