"""What a rank keeps of one weight, and where that goes."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch

from sglang_ep.models.loading.formats import Plain, Shape, Weight
from sglang_ep.models.loading.names import ROLES
from sglang_ep.models.loading.stored import CheckpointError, Region

# The most elements in one copy. It bounds the memory that converting and dequantising take.
_COPY_SIZE = 2**20


class Piece(NamedTuple):
    """parameter[where] = weight[region], or its transpose."""

    parameter: torch.Tensor
    where: int | slice | tuple[int, slice]
    region: Region
    transposed: bool = False


class WeightShare(Protocol):
    @property
    def shape(self) -> Shape:
        """The shape of the whole weight, before sharding."""

    @property
    def parameters(self) -> Sequence[torch.Tensor]:
        """The parameters that hold the weight's values unquantised, on this rank or on any."""

    def check(self, weight: Weight) -> None:
        """Raise if the weight cannot go here. Nothing has been written yet."""

    def copies(self, weight: Weight) -> Iterator[Callable[[], None]]:
        """Yield the work of loading the weight, as tasks that may run on any thread."""


@dataclass(frozen=True)
class Sliced:
    """Regions of the weight, dequantised if need be, go straight into the parameters."""

    shape: Shape
    parameters: Sequence[torch.Tensor]
    pieces: Sequence[Piece]

    def check(self, weight: Weight) -> None:
        parameter, stored = self.parameters[0], next(iter(weight.parts.values()))
        if weight.exact_dtype.is_floating_point != parameter.dtype.is_floating_point:
            raise CheckpointError(f"{stored} is {stored.dtype}, but the model needs {parameter.dtype}")
        # A table of expert ids. An id out of range would drop the route, or index another layer's memory.
        if (limit := getattr(parameter, "value_limit", None)) is not None:
            low, high = stored.whole().aminmax()
            if low < 0 or high >= limit:
                raise CheckpointError(f"{stored} has values from {low} to {high}, but there are {limit} experts")

    def copies(self, weight: Weight) -> Iterator[Callable[[], None]]:
        for parameter, where, (rows, *columns), transposed in self.pieces:
            target = parameter.data[where].T if transposed else parameter.data[where]
            step = max(_COPY_SIZE // math.prod(target.shape[1:]), 1)
            for start in range(0, len(target), step):
                part = target[start : start + step]
                region = (slice(rows.start + start, rows.start + start + len(part)), *columns)
                yield partial(weight.copy_to, part, region)


def everything(shape: Shape) -> Region:
    return tuple(slice(0, size) for size in shape)


def part_of(total: int, rank: int, ranks: int) -> slice:
    return slice(total * rank // ranks, total * (rank + 1) // ranks)


def sliced(parameter: torch.Tensor, shape: Shape, region: Region | None = None, first_row: int = 0) -> Sliced:
    """Describe a copy of the weight, or of one region of it, into the parameter's rows from `first_row` on."""
    region = region or everything(shape)
    rows = slice(first_row, first_row + region[0].stop - region[0].start)
    return Sliced(shape, [parameter], [Piece(parameter, rows, region)])


# Weights for SGLang's quantised linear layers and for its own MoE layers, which SGLang's loaders must write.


# SGLang's loaders keep state between calls.
_ONE_AT_A_TIME = threading.Lock()

Load = Callable[[torch.nn.Parameter, str, torch.Tensor], None]  # (parameter, its name, the whole tensor)


def parameters_by_role(layer: torch.nn.Module, prefix: str = "") -> dict[str, tuple[str, torch.nn.Parameter]]:
    named = ((role, prefix + ending, getattr(layer, prefix + ending, None)) for ending, role in ROLES.items())
    return {role: (name, value) for role, name, value in named if isinstance(value, torch.nn.Parameter)}


def is_quantised(parameters: Mapping[str, tuple[str, torch.nn.Parameter]]) -> bool:
    return "weight" not in parameters or parameters["weight"][1].dtype.itemsize == 1


@dataclass(frozen=True)
class HandedOver:
    """A weight that is passed whole to SGLang's loader. load: None where this rank keeps nothing of the weight."""

    shape: Shape
    by_role: Mapping[str, tuple[str, torch.nn.Parameter]]
    load: Load | None
    parameters: Sequence[torch.Tensor] = ()

    def check(self, weight: Weight) -> None:
        if is_quantised(self.by_role) and self.by_role.keys() - weight.roles:
            stored = next(iter(weight.parts.values()))
            wanted = ", ".join(name for name, _ in self.by_role.values())
            raise CheckpointError(f"{stored} is {stored.dtype}, but the config's quantisation needs {wanted}")

    def copies(self, weight: Weight) -> Iterator[Callable[[], None]]:
        if self.load:
            yield partial(self._hand_over, weight, self.load)

    def _hand_over(self, weight: Weight, load: Load) -> None:
        if is_quantised(self.by_role) or isinstance(weight, Plain):
            tensors = weight.as_stored()
        else:
            tensors = {"weight": torch.empty(self.shape, dtype=self.by_role["weight"][1].dtype)}
            weight.copy_to(tensors["weight"], everything(self.shape))
        with _ONE_AT_A_TIME:
            for role in tensors.keys() & self.by_role.keys():
                (name, parameter), tensor = self.by_role[role], tensors[role]
                # Packed FP4 is stored as either kind of byte.
                load(parameter, name, tensor.view(parameter.dtype) if tensor.dtype == torch.uint8 else tensor)
