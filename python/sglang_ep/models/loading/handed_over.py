"""Weights for SGLang's quantised linear layers and for its own MoE layers, which SGLang's loaders must write."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from sglang_ep.models.loading.formats import Plain, Shape, Weight
from sglang_ep.models.loading.names import ROLES
from sglang_ep.models.loading.shares import everything
from sglang_ep.models.loading.stored import CheckpointError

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
