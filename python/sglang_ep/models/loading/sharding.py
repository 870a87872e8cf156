"""Each kind of layer's rule: which of the checkpoint's weights it takes, and which part of each this rank keeps."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, singledispatch
from typing import Any, NamedTuple

import torch
from sglang.srt.layers import linear
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.parameter import BasevLLMParameter
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding

from sglang_ep.layers.linear import AbsorbedProjection, FusedReplicatedLinear, GroupedLinear
from sglang_ep.layers.moe.cpu_method import runs_on_cpu
from sglang_ep.layers.moe.layout import loaded_experts
from sglang_ep.models.loading.formats import Plain, Shape, Weight
from sglang_ep.models.loading.names import FUSED, ROLES
from sglang_ep.models.loading.stored import CheckpointError, Region

# The most elements in one copy. It bounds the memory that converting and dequantising take.
_COPY_SIZE = 2**20
# SGLang's loaders keep state between calls.
_ONE_AT_A_TIME = threading.Lock()
# An expert's projections: SGLang's id for each, and the start of its parameters' names.
_PROJECTIONS = {"gate_proj": ("w1", "w13_"), "up_proj": ("w3", "w13_"), "down_proj": ("w2", "w2_")}

Load = Callable[[torch.nn.Parameter, str, torch.Tensor], None]  # (parameter, its name, the whole tensor)


class Piece(NamedTuple):
    """parameter[where] = weight[region], or its transpose."""

    parameter: torch.Tensor
    where: int | slice | tuple[int, slice]
    region: Region
    transposed: bool = False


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


def _everything(shape: Shape) -> Region:
    return tuple(slice(0, size) for size in shape)


def _part_of(total: int, rank: int, ranks: int) -> slice:
    return slice(total * rank // ranks, total * (rank + 1) // ranks)


def _sliced(parameter: torch.Tensor, shape: Shape, region: Region | None = None, first_row: int = 0) -> Sliced:
    """Describe a copy of the weight, or of one region of it, into the parameter's rows from `first_row` on."""
    region = region or _everything(shape)
    rows = slice(first_row, first_row + region[0].stop - region[0].start)
    return Sliced(shape, [parameter], [Piece(parameter, rows, region)])


def _parameters_by_role(layer: torch.nn.Module, prefix: str = "") -> dict[str, tuple[str, torch.nn.Parameter]]:
    named = ((role, prefix + ending, getattr(layer, prefix + ending, None)) for ending, role in ROLES.items())
    return {role: (name, value) for role, name, value in named if isinstance(value, torch.nn.Parameter)}


def _is_quantised(parameters: Mapping[str, tuple[str, torch.nn.Parameter]]) -> bool:
    return "weight" not in parameters or parameters["weight"][1].dtype.itemsize == 1


@dataclass(frozen=True)
class HandedOver:
    """A weight for one of SGLang's quantised linear layers or its own MoE layers, which its loader must write.

    load: None where this rank keeps nothing of the weight.
    """

    shape: Shape
    by_role: Mapping[str, tuple[str, torch.nn.Parameter]]
    load: Load | None
    parameters: Sequence[torch.Tensor] = ()

    def check(self, weight: Weight) -> None:
        if _is_quantised(self.by_role) and self.by_role.keys() - weight.roles:
            stored = next(iter(weight.parts.values()))
            wanted = ", ".join(name for name, _ in self.by_role.values())
            raise CheckpointError(f"{stored} is {stored.dtype}, but the config's quantisation needs {wanted}")

    def copies(self, weight: Weight) -> Iterator[Callable[[], None]]:
        if self.load:
            yield partial(self._hand_over, weight, self.load)

    def _hand_over(self, weight: Weight, load: Load) -> None:
        if _is_quantised(self.by_role) or isinstance(weight, Plain):
            tensors = weight.as_stored()
        else:
            tensors = {"weight": torch.empty(self.shape, dtype=self.by_role["weight"][1].dtype)}
            weight.copy_to(tensors["weight"], _everything(self.shape))
        with _ONE_AT_A_TIME:
            for role in tensors.keys() & self.by_role.keys():
                (name, parameter), tensor = self.by_role[role], tensors[role]
                # Packed FP4 is stored as either kind of byte.
                load(parameter, name, tensor.view(parameter.dtype) if tensor.dtype == torch.uint8 else tensor)


# What a rank keeps of one weight. `shape` is the whole weight's, and `parameters` hold its values unquantised.
# `check` raises before anything is written, and `copies` yields the work, as tasks that may run on any thread.
WeightShare = Sliced | HandedOver
NamedShares = Iterator[tuple[str, WeightShare]]


class _Output(NamedTuple):
    """One of the projections in a linear layer: all its rows, this rank's, and its id for SGLang's loaders."""

    total: int
    kept: slice
    shard_id: tuple[int | str, ...] = ()


@singledispatch
def shares_of(module: torch.nn.Module, path: str = "") -> NamedShares:
    """Every weight that the module and its children take, by name. Each kind of layer may have a rule below."""
    prefix = f"{path}." if path else ""
    for name, parameter in module.named_parameters(recurse=False):
        yield prefix + name, _sliced(parameter, tuple(parameter.shape))
    for name, child in module.named_children():
        yield from shares_of(child, prefix + name)


def _place(layer: linear.LinearBase) -> tuple[int, int]:
    return (layer.tp_group.rank_in_group, layer.tp_group.world_size) if layer.tp_group else (0, 1)


def _linear(layer: linear.LinearBase, path: str, outputs: list[_Output], columns: slice | None = None) -> NamedShares:
    parent, _, own_name = path.rpartition(".")
    by_role, first = _parameters_by_role(layer), 0
    for name, (total, kept, shard_id) in zip(FUSED.get(own_name, [own_name]), outputs, strict=True):
        name, shape = f"{parent}.{name}", (total, layer.input_size)
        if not _is_quantised(by_role):
            yield f"{name}.weight", _sliced(layer.weight, shape, (kept, columns or slice(0, shape[1])), first)
        elif isinstance(layer, FusedReplicatedLinear):
            yield f"{name}.weight", HandedOver(shape, by_role, partial(_load_end, first == 0))
        else:
            yield f"{name}.weight", HandedOver(shape, by_role, partial(_load_shard, shard_id))
        if layer.bias is not None:
            yield f"{name}.bias", _sliced(layer.bias, (total,), (kept,), first)
        first += kept.stop - kept.start
    for name, parameter in layer.named_parameters(recurse=False):
        # A router keeps its bias and its hash table beside the matrix.
        if name not in ("weight", "bias") and not _is_quantised(by_role):
            yield f"{path}.{name}", _sliced(parameter, tuple(parameter.shape))


def _load_shard(shard_id: tuple[int | str, ...], parameter: BasevLLMParameter, _: str, tensor: torch.Tensor) -> None:
    parameter.weight_loader(parameter, tensor, *shard_id)


def _load_end(is_first: bool, parameter: BasevLLMParameter, name: str, tensor: torch.Tensor) -> None:
    """Load one of two fused projections (values or scales) into the start or the end of the parameter."""
    if not hasattr(parameter, "output_dim"):
        raise CheckpointError(f"Two projections are fused, and cannot each have one `{name}` for the whole matrix")
    size = tensor.shape[parameter.output_dim]
    parameter.data.narrow(parameter.output_dim, 0 if is_first else -size, size).copy_(tensor)


@shares_of.register
def _replicated(layer: linear.ReplicatedLinear, path: str) -> NamedShares:
    sizes = getattr(layer, "output_sizes", [layer.output_size])
    return _linear(layer, path, [_Output(size, slice(0, size)) for size in sizes])


@shares_of.register
def _column_parallel(layer: linear.ColumnParallelLinear, path: str) -> NamedShares:
    return _linear(layer, path, [_Output(layer.output_size, _part_of(layer.output_size, *_place(layer)))])


@shares_of.register
def _merged(layer: linear.MergedColumnParallelLinear, path: str) -> NamedShares:
    outputs = [_Output(size, _part_of(size, *_place(layer)), (index,)) for index, size in enumerate(layer.output_sizes)]
    return _linear(layer, path, outputs)


@shares_of.register
def _qkv(layer: linear.QKVParallelLinear, path: str) -> NamedShares:
    (rank, ranks), copies = _place(layer), layer.num_kv_head_replicas
    queries, keys = layer.total_num_heads * layer.head_size, layer.total_num_kv_heads * layer.head_size
    outputs = [_Output(queries, _part_of(queries, rank, ranks), ("q",))]
    outputs += [_Output(keys, _part_of(keys, rank // copies, ranks // copies), (name,)) for name in "kv"]
    return _linear(layer, path, outputs)


@shares_of.register
def _row_parallel(layer: linear.RowParallelLinear, path: str) -> NamedShares:
    whole = _Output(layer.output_size, slice(0, layer.output_size))
    return _linear(layer, path, [whole], _part_of(layer.input_size, *_place(layer)))


@shares_of.register
def _embedding(layer: VocabParallelEmbedding, path: str) -> NamedShares:
    if layer.weight is not None:
        own, shape = layer.shard_indices, (layer.org_vocab_size, layer.embedding_dim)
        region = slice(own.org_vocab_start_index, own.org_vocab_end_index), slice(0, shape[1])
        yield f"{path}.weight", _sliced(layer.weight, shape, region)


def _group_pieces(layer: GroupedLinear, stride: int, offset: int, transposed: bool = False) -> list[Piece]:
    """This rank's groups. In the checkpoint each group has `stride` rows, and the layer's start at `offset`."""
    rows, columns = layer.weight.shape[:0:-1] if transposed else layer.weight.shape[1:]
    starts = (group * stride + offset for group in layer.own_groups)
    return [
        Piece(layer.weight, index, (slice(start, start + rows), slice(0, columns)), transposed)
        for index, start in enumerate(starts)
    ]


@shares_of.register
def _grouped(layer: GroupedLinear, path: str) -> NamedShares:
    rows, columns = layer.weight.shape[1:]
    yield f"{path}.weight", Sliced((layer.groups * rows, columns), [layer.weight], _group_pieces(layer, rows, 0))


@shares_of.register
def _absorbed(layer: AbsorbedProjection, path: str) -> NamedShares:
    """The checkpoint has each head's key rows, then its value rows. They are split as they are read."""
    keys, values = layer.query_to_latent, layer.latent_to_value
    latent, key_size = keys.weight.shape[1:]
    stride = key_size + values.weight.shape[1]
    pieces = _group_pieces(keys, stride, 0, transposed=True) + _group_pieces(values, stride, key_size)
    yield f"{path}.weight", Sliced((keys.groups * stride, latent), [keys.weight, values.weight], pieces)


@shares_of.register
def _experts(layer: FusedMoE, path: str) -> NamedShares:
    """Every expert is named, kept here or not, so that all ranks accept and refuse the same checkpoints."""
    own = loaded_experts(layer)[layer.moe_ep_rank].tolist()
    names = [f"{path}.{expert}" for expert in range(layer.checkpoint_experts)]
    # A draft's layer may have spare rows after its experts.
    own = [expert if expert < len(names) else -1 for expert in own]
    if fused := layer.num_fused_shared_experts:
        # A checkpoint has them as one MLP, of their widths together.
        own += [len(names)] * fused
        names.append(f"{path.rpartition('.')[0]}.shared_experts")
    rows_of = defaultdict(list)
    for row, expert in enumerate(own):
        rows_of[expert].append(row)

    width = layer.intermediate_size_per_partition
    # The layer's own width may be padded for its kernel, so the block that built it says what the checkpoint's is.
    hidden, whole_width = layer.hidden_size_unpadded, layer.checkpoint_width
    kept = _part_of(whole_width, layer.moe_tp_rank, layer.moe_tp_size)
    for projection, (shard, prefix) in _PROJECTIONS.items():
        order = -1 if shard == "w2" else 1
        within = {"w1": slice(0, width), "w3": slice(width, None), "w2": slice(None)}[shard]
        by_role = _parameters_by_role(layer, prefix)
        for expert, name in enumerate(names):
            rows, parts = rows_of[expert], fused if expert == layer.checkpoint_experts else 1
            shape = (whole_width * parts, hidden)[::order]
            if runs_on_cpu(layer):
                parameter = by_role["weight"][1]
                starts = (index % parts * whole_width for index in range(len(rows)))
                regions = ((slice(kept.start + at, kept.stop + at), slice(0, hidden))[::order] for at in starts)
                pieces = [Piece(parameter, (row, within), region) for row, region in zip(rows, regions, strict=True)]
                share: WeightShare = Sliced(shape, [parameter], pieces)
            else:
                share = HandedOver(shape, by_role, partial(_load_expert, layer, shard, expert, parts) if rows else None)
            yield f"{name}.{projection}.weight", share


def _load_expert(
    layer: FusedMoE, shard: str, first: int, parts: int, parameter: Any, name: str, tensor: torch.Tensor
) -> None:
    for expert, part in enumerate(tensor.chunk(parts, int(shard == "w2")) if parts > 1 else [tensor], first):
        parameter.weight_loader(parameter, part, f"{layer.layer_name}.{name}", shard, expert)
