"""The formats that a weight may be stored in. Each can read and dequantise just one region of the weight."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from sglang_ep.models.loading.stored import CheckpointError, Region, StoredTensor

# The `quant_method` of each format here, and SGLang's other names for it.
QUANT_METHODS = ("fp8", "blockwise_int8", "w8a8_int8", "awq", "awq_marlin", "moe_wna16")

Parts = Mapping[str, StoredTensor]  # by role
Shape = tuple[int, ...]

_ONE_BYTE = (torch.float8_e4m3fn, torch.int8, torch.uint8)
_POWERS_OF_TWO = (torch.float8_e8m0fnu, torch.uint8)
_DEFAULT_BLOCK = (128, 128)
_FP4_BLOCK = (1, 32)
_AWQ_ROLES = ("qweight", "qzeros", "scales")

# E2M1: a sign bit, then these magnitudes. The low half of a byte is the earlier column.
_FP4 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], dtype=torch.float32)
_FP4_PAIRS = torch.cartesian_prod(_FP4, _FP4).flip(1)
# AWQ packs eight rows into an int32: the even ones in its low half, the odd ones in its high half.
_AWQ_SHIFTS = torch.tensor([4 * (row // 2) + 16 * (row % 2) for row in range(8)], dtype=torch.int32)


@dataclass(frozen=True)
class Weight(ABC):
    """One tensor of the architecture, which the checkpoint may store as several."""

    parts: Parts

    @property
    @abstractmethod
    def exact_dtype(self) -> torch.dtype:
        """The smallest dtype that holds the weight's values exactly."""

    @abstractmethod
    def copy_to(self, target: torch.Tensor, region: Region) -> None:
        """Dequantise a region of the weight into `target`. region: slices with both ends given."""

    @property
    def roles(self) -> set[str]:
        return set(self.parts)

    def as_stored(self) -> dict[str, torch.Tensor]:
        """Return the weight's tensors by role, not dequantised, for a layer that computes in this format."""
        return {role: part.whole() for role, part in self.parts.items()}


class Plain(Weight):
    @property
    def exact_dtype(self) -> torch.dtype:
        return self.parts["weight"].dtype

    def copy_to(self, target: torch.Tensor, region: Region) -> None:
        self.parts["weight"].copy_to(target, region)


@dataclass(frozen=True)
class Scaled(Weight):
    """FP8, INT8 or FP4 values, times one scale for each block. Blocks at the edges may be partial."""

    block: Shape
    fp4: bool = False

    @property
    def exact_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.parts["scale"].dtype in _POWERS_OF_TWO else torch.float32

    def copy_to(self, target: torch.Tensor, region: Region) -> None:
        rows, columns = region
        stored = self.parts["weight"].whole()
        if self.fp4:
            pairs, trim = covering(columns, 2)
            codes = stored[rows, pairs].view(torch.uint8).int()
            values = torch.embedding(_FP4_PAIRS.to(codes.device), codes).flatten(1)[:, trim]
        else:
            values = stored[rows, columns].float()
        scales = self._scales().view(-1, -(-stored.shape[1] * (1 + self.fp4) // self.block[1]))
        target.copy_(values.mul_(spread(scales, self.block, region)))

    def as_stored(self) -> dict[str, torch.Tensor]:
        return super().as_stored() | {"scale": self._scales()}

    def _scales(self) -> torch.Tensor:
        scales = self.parts["scale"].whole()
        return scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales


@dataclass(frozen=True)
class Awq(Weight):
    """(code - zero) * scale, in 4 bits, with a zero and a scale for each group of columns. All are transposed."""

    group: int
    exact_dtype = torch.float32

    def copy_to(self, target: torch.Tensor, region: Region) -> None:
        rows, columns = region
        words, trim = covering(rows, len(_AWQ_SHIFTS))
        groups, within = covering(columns, self.group)

        def unpack(packed: torch.Tensor) -> torch.Tensor:
            return ((packed[:, words, None] >> _AWQ_SHIFTS.to(packed.device)) & 15).flatten(1)[:, trim]

        stored = self.as_stored()
        zeros = unpack(stored["qzeros"][groups]).repeat_interleave(self.group, 0)[within]
        scales = stored["scales"][groups, rows].float().repeat_interleave(self.group, 0)[within]
        target.copy_(scales.mul_(unpack(stored["qweight"][columns]) - zeros).T)


def covering(span: slice, size: int) -> tuple[slice, slice]:
    """The blocks of `size` that cover `span`, and where `span` lies within them."""
    first = span.start // size
    return slice(first, -(-span.stop // size)), slice(span.start - first * size, span.stop - first * size)


def spread(scales: torch.Tensor, block: Shape, region: Region) -> torch.Tensor:
    """scales: [row blocks, column blocks]. Returns float32 [rows, columns], the scale of each element of `region`."""
    row_blocks, column_blocks = (covering(span, size)[0] for span, size in zip(region, block, strict=True))
    rows, columns = (
        torch.arange(span.start, span.stop, device=scales.device) // size - span.start // size
        for span, size in zip(region, block, strict=True)
    )
    return scales[row_blocks, column_blocks].float().index_select(1, columns).index_select(0, rows)


def is_complete(parts: Parts) -> bool:
    """Whether every tensor of a weight has arrived."""
    if "weight" in parts:
        return parts["weight"].dtype not in _ONE_BYTE or "scale" in parts
    return all(role in parts for role in _AWQ_ROLES)


def recognise(parts: Parts, shape: Shape, quantization: Mapping[str, Any]) -> Weight:
    """Tell a weight's format from its tensors, and check their shapes.

    shape: the weight's, by the config. quantization: the config's `quantization_config`.
    """
    if "qweight" in parts:
        _require_roles(parts, "qweight", _AWQ_ROLES)
        return _awq(parts, shape, quantization)
    if "weight" not in parts:
        raise CheckpointError(f"{next(iter(parts.values()))} belongs to a weight that the checkpoint does not have")
    if parts["weight"].dtype in _ONE_BYTE:
        _require_roles(parts, "weight", ("weight", "scale"))
        return _scaled(parts, shape, quantization)
    _require_roles(parts, "weight", ("weight",))
    _require_shape(parts["weight"], shape)
    return Plain(parts)


def _scaled(parts: Parts, shape: Shape, quantization: Mapping[str, Any]) -> Scaled:
    values, scales = parts["weight"], parts["scale"]
    rows, columns = _matrix(values, shape)
    if not (scales.dtype.is_floating_point or scales.dtype in _POWERS_OF_TWO):
        raise CheckpointError(f"{scales} is {scales.dtype}, which cannot be a scale")
    fp4 = values.dtype == torch.uint8 or (values.dtype == torch.int8 and values.shape == (rows, columns / 2))
    _require_shape(values, (rows, columns // 2) if fp4 else shape)
    weight = Scaled(parts, _FP4_BLOCK if fp4 else tuple(quantization.get("weight_block_size") or _DEFAULT_BLOCK), fp4)
    if not fp4 and not quantization.get("weight_block_size"):
        by_scale_shape = {(): shape, (1,): shape, (rows,): (1, columns), (rows, 1): (1, columns)}
        if scales.shape in by_scale_shape:
            return replace(weight, block=by_scale_shape[scales.shape])
    _require_shape(scales, tuple(-(-size // block) for size, block in zip(shape, weight.block, strict=True)))
    return weight


def _awq(parts: Parts, shape: Shape, quantization: Mapping[str, Any]) -> Awq:
    rows, columns = _matrix(parts["qweight"], shape)
    group = quantization.get("group_size") or quantization.get("q_group_size") or _DEFAULT_BLOCK[1]
    group = columns if group < 0 else group
    groups, words = -(-columns // group), -(-rows // len(_AWQ_SHIFTS))
    for role, expected in {"qweight": (columns, words), "qzeros": (groups, words), "scales": (groups, rows)}.items():
        _require_shape(parts[role], expected)
        if (parts[role].dtype == torch.int32) == (role == "scales"):
            raise CheckpointError(f"{parts[role]} is {parts[role].dtype}, which is not AWQ's layout")
    return Awq(parts, group)


def _matrix(tensor: StoredTensor, shape: Shape) -> Shape:
    if len(shape) != 2:
        raise CheckpointError(f"{tensor} is {tensor.dtype}, but only a matrix can be quantised")
    return shape


def _require_roles(parts: Parts, main: str, roles: tuple[str, ...]) -> None:
    for role in roles:
        if role not in parts:
            raise CheckpointError(f"{parts[main]} is quantised ({parts[main].dtype}), but its {role} is missing")
    # A static activation scale may come with any quantised weight.
    for role in parts.keys() - {*roles, *(["input_scale"] if len(roles) > 1 else [])}:
        raise CheckpointError(f"{parts[role]} is unexpected beside {parts[main].name}, which is {parts[main].dtype}")


def _require_shape(tensor: StoredTensor, shape: Shape) -> None:
    if tensor.shape != shape:
        raise CheckpointError(f"{tensor} has shape {list(tensor.shape)}, but the config makes it {list(shape)}")
