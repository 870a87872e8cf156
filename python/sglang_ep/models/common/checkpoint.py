"""Load a checkpoint into a model by a table of names, and refuse one that does not fit."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from sglang.srt.model_loader.weight_utils import default_weight_loader
from torch import nn

# The end of a tensor's name: the end of its parameter's name, and the shards of that which the tensor holds.
# Expert tensors are stacked, [experts, rows, columns], with their shards one after another in the rows.
NameTable = dict[str, tuple[str, tuple[str, ...]]]

ATTENTION_NAMES: NameTable = {
    f".{shard}_proj.{kind}": (f".qkv_proj.{kind}", (shard,)) for shard in "qkv" for kind in ("weight", "bias")
}
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class CheckpointLoader:
    """The first load must fill every parameter. Later ones are updates, and may bring any subset."""

    def __init__(self, names: NameTable, *, experts: int, tied_head: bool) -> None:
        self._names, self._experts, self._tied_head = names, experts, tied_head
        self.filled = False

    def load(self, model: nn.Module, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        parameters = dict(model.named_parameters())
        missing = {(name, shard) for name in parameters for shard in self._shards_of(name)}
        for name, tensor in tensors:
            for target, shards in self._targets(name, parameters):
                if target not in parameters:
                    raise ValueError(f"The checkpoint has a tensor that the model does not: {name}")
                try:
                    self._load_tensor(parameters[target], tensor, name, shards)
                except (AssertionError, RuntimeError, IndexError) as error:
                    raise ValueError(f"Tensor {name}, of shape {list(tensor.shape)}, does not fit: {error}") from error
                missing -= {(target, shard) for shard in shards or ("",)}
        if missing and not self.filled:
            name, shard = min(missing)
            part = f" (its {shard} part)" if shard else ""
            raise ValueError(f"The checkpoint has no tensor for {name}{part}; {len(missing)} are missing in all")
        self.filled = True

    def _shards_of(self, parameter: str) -> set[str]:
        return {s for ending, shards in self._names.values() if parameter.endswith(ending) for s in shards} or {""}

    def _targets(self, name: str, parameters: dict[str, Any]) -> Iterator[tuple[str, tuple[str, ...]]]:
        if self._tied_head and name in (_EMBEDDING, _HEAD):
            yield from ((target, ()) for target in (_EMBEDDING, _HEAD) if target in parameters)
            return
        for ending, (replacement, shards) in self._names.items():
            if name.endswith(ending):
                yield name.removesuffix(ending) + replacement, shards
                return
        yield name, ()

    def _load_tensor(self, parameter: Any, tensor: torch.Tensor, name: str, shards: tuple[str, ...]) -> None:
        load = getattr(parameter, "weight_loader", default_weight_loader)
        if parameter.ndim < 3:
            load(parameter, tensor, *shards)
            return
        if tensor.ndim != 3 or len(tensor) != self._experts:
            raise IndexError(f"the config has {self._experts} experts")
        for expert, stacked in enumerate(tensor):
            for shard, part in zip(shards, stacked.chunk(len(shards)), strict=True):
                load(parameter, part, f"{name.removesuffix('.weight')}.weight", shard, expert)
