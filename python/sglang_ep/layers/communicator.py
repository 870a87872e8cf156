"""Every gather, scatter and reduction of a decoder layer, so that a model file has none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

import torch

# Which tokens a rank holds at each stage of a decoder layer.


class ScatterMode(Enum):
    """With TP 4 and DP 2, where the first replica has tokens a, b and the second c, d, the ranks hold:

    SCATTERED       a     b     c     d
    TP_ATTN_FULL    ab    ab    cd    cd
    FULL            abcd  abcd  abcd  abcd
    """

    SCATTERED = auto()
    TP_ATTN_FULL = auto()
    FULL = auto()


@dataclass(frozen=True)
class LayerScatterModes:
    """The layouts of one layer. `residual` is the stream's between attention and the MLP."""

    input: ScatterMode
    attention: ScatterMode
    mlp: ScatterMode
    residual: ScatterMode
    output: ScatterMode

    @classmethod
    def derive(
        cls, layer: int, sparse: Sequence[bool], *, all_to_all: bool, dense_data_parallel: bool
    ) -> "LayerScatterModes":
        """sparse: whether each of the model's layers is MoE.

        all_to_all: MoE layers dispatch their own tokens. dense_data_parallel: dense MLPs are not sharded.
        """

        def stream_after(index: int) -> ScatterMode:
            needs_only_own_tokens = all_to_all if sparse[index] else dense_data_parallel
            return ScatterMode.SCATTERED if needs_only_own_tokens else ScatterMode.TP_ATTN_FULL

        if not 0 <= layer < len(sparse):
            raise ValueError(f"Layer {layer} is not one of the model's {len(sparse)}")
        residual = stream_after(layer)
        return cls(
            # The embedding gives, and the LM head takes, all of a replica's tokens.
            input=ScatterMode.TP_ATTN_FULL if layer == 0 else stream_after(layer - 1),
            attention=ScatterMode.TP_ATTN_FULL,
            mlp=ScatterMode.SCATTERED if residual is ScatterMode.SCATTERED else ScatterMode.FULL,
            residual=residual,
            output=ScatterMode.TP_ATTN_FULL if layer == len(sparse) - 1 else residual,
        )


# How a sublayer reads from the residual stream and writes back to it.


# Whatever `write` needs from `read`. Each tensor has one row for each token, so the communicator can move it.
Carried = tuple[torch.Tensor, ...]


class Connection(Protocol):
    """The stream is [tokens, ...]: one vector a token, or several under hyper-connections."""

    def read(self, stream: torch.Tensor) -> tuple[torch.Tensor, Carried]:
        """Returns the sublayer's input, [tokens, hidden], and what to carry past the sublayer."""

    def write(self, carried: Carried, output: torch.Tensor) -> torch.Tensor:
        """output: [tokens, hidden], fully reduced. Returns the new stream."""


@dataclass(frozen=True)
class PreNorm:
    """stream + scale * sublayer(norm(stream))"""

    norm: Callable[[torch.Tensor], torch.Tensor]
    scale: float = 1.0

    def read(self, stream: torch.Tensor) -> tuple[torch.Tensor, Carried]:
        # GPU norm kernels cannot launch on no tokens.
        return self.norm(stream) if len(stream) else stream, (stream,)

    def write(self, carried: Carried, output: torch.Tensor) -> torch.Tensor:
        return torch.add(carried[0], output, alpha=self.scale)


# Every gather, scatter and reduction of a decoder layer, so that a model file has none.


__all__ = ["Group", "LayerCommunicator", "LayerScatterModes", "ScatterMode"]

# Each DP replica's tokens in this batch, padding included. Read only by an MLP that spans replicas.
ReplicaTokens = Sequence[int]
Move = Callable[[torch.Tensor], torch.Tensor]


class Group(Protocol):
    """The part of SGLang's `GroupCoordinator` that is used here."""

    world_size: int
    rank_in_group: int

    def all_reduce(self, tensor: torch.Tensor, /) -> torch.Tensor: ...
    def all_gather_into_tensor(self, output: torch.Tensor, tensor: torch.Tensor, /) -> None: ...
    def reduce_scatter_tensor(self, output: torch.Tensor, tensor: torch.Tensor, /) -> None: ...


class LayerCommunicator:
    """Moves a layer's tokens between ranks, and reduces the partial sums of attention and of an MLP in FULL mode.

    A replica is a run of `attention_group.world_size` ranks of `tp_group`. Its ranks all have the same number
    of tokens, so when that is zero they skip their collectives together.
    """

    def __init__(
        self,
        modes: LayerScatterModes,
        attention: Connection,
        mlp: Connection,
        *,
        tp_group: Group,
        attention_group: Group,
    ) -> None:
        self.modes = modes
        self._attention, self._mlp = attention, mlp
        self._tp_group, self._attention_group = tp_group, attention_group
        self._replica = tp_group.rank_in_group // attention_group.world_size

        self._to_attention = self._mover(modes.input, modes.attention)
        self._to_residual = self._mover(modes.input, modes.residual)
        self._ids_to_residual = self._mover(modes.attention, modes.residual)
        self._to_output = self._mover(modes.residual, modes.output)
        self._reduce_attention = self._reducer(modes.residual)

        self._to_mlp: Callable[[torch.Tensor, ReplicaTokens], torch.Tensor] = lambda hidden, _: hidden
        self._reduce_mlp: Callable[[torch.Tensor, ReplicaTokens], torch.Tensor] = lambda hidden, _: hidden
        if modes.mlp is ScatterMode.FULL and tp_group.world_size > attention_group.world_size:
            self._to_mlp, self._reduce_mlp = self._gather_replicas, self._reduce_to_replica
        elif modes.mlp is ScatterMode.FULL:
            reduce = self._reducer(modes.residual)
            self._reduce_mlp = lambda hidden, _: reduce(hidden)

    def prepare_attention(self, stream: torch.Tensor) -> tuple[torch.Tensor, Carried]:
        """stream: [tokens, ...] in `modes.input`. Returns attention's input, and the residual to pass on."""
        hidden, carried = self._attention.read(stream)
        return self._to_attention(hidden), tuple(map(self._to_residual, carried))

    def prepare_mlp(
        self, attended: torch.Tensor, residual: Carried, tokens: ReplicaTokens
    ) -> tuple[torch.Tensor, Carried]:
        """attended: attention's output. Returns the MLP's input, and the residual to pass on."""
        hidden, carried = self._mlp.read(self._attention.write(residual, self._reduce_attention(attended)))
        return self._to_mlp(hidden, tokens), carried

    def ids_for_mlp(self, token_ids: torch.Tensor, tokens: ReplicaTokens) -> torch.Tensor:
        """token_ids: [tokens] the replica's. Returns the id of each row that `prepare_mlp` gives."""
        # Custom all-reduce kernels take only floats, and float32 holds any vocabulary's ids.
        return self._to_mlp(self._ids_to_residual(token_ids).float(), tokens).long()

    def finish_layer(self, mlp_output: torch.Tensor, residual: Carried, tokens: ReplicaTokens) -> torch.Tensor:
        """Returns the stream in `modes.output`."""
        return self._to_output(self._mlp.write(residual, self._reduce_mlp(mlp_output, tokens)))

    def _mover(self, source: ScatterMode, target: ScatterMode) -> Move:
        if source is target or self._attention_group.world_size == 1:
            return lambda tensor: tensor
        return self._own_part if target is ScatterMode.SCATTERED else self._gather_parts

    def _reducer(self, target: ScatterMode) -> Move:
        if self._attention_group.world_size == 1:
            return lambda tensor: tensor
        return self._reduce_to_part if target is ScatterMode.SCATTERED else self._reduce_in_replica

    def _own_part(self, tensor: torch.Tensor) -> torch.Tensor:
        parts = self._attention_group.world_size
        if len(tensor) % parts:
            raise ValueError(f"{len(tensor)} tokens cannot be scattered over {parts} ranks: pad the batch")
        return tensor.tensor_split(parts)[self._attention_group.rank_in_group]

    def _gather_parts(self, part: torch.Tensor) -> torch.Tensor:
        return _all_gather(self._attention_group, part)

    def _reduce_in_replica(self, partial: torch.Tensor) -> torch.Tensor:
        return self._attention_group.all_reduce(partial) if len(partial) else partial

    def _reduce_to_part(self, partial: torch.Tensor) -> torch.Tensor:
        part = torch.empty_like(self._own_part(partial))
        if len(partial):
            self._attention_group.reduce_scatter_tensor(part, partial.contiguous())
        return part

    def _splits_evenly(self, tokens: ReplicaTokens) -> bool:
        return min(tokens) == max(tokens) and tokens[0] % self._attention_group.world_size == 0

    def _own_rows(self, tokens: ReplicaTokens) -> slice:
        start = sum(tokens[: self._replica])
        return slice(start, start + tokens[self._replica])

    def _gather_replicas(self, hidden: torch.Tensor, tokens: ReplicaTokens) -> torch.Tensor:
        if len(hidden) != tokens[self._replica]:
            raise ValueError(f"Replica {self._replica} has {len(hidden)} tokens, but the batch says {list(tokens)}")
        if self._splits_evenly(tokens):
            return _all_gather(self._tp_group, self._own_part(hidden))
        # An all-gather needs equal parts, so each replica's first rank adds its rows into zeros.
        full = hidden.new_zeros((sum(tokens), *hidden.shape[1:]))
        if self._attention_group.rank_in_group == 0:
            full[self._own_rows(tokens)] = hidden
        return self._tp_group.all_reduce(full)

    def _reduce_to_replica(self, partial: torch.Tensor, tokens: ReplicaTokens) -> torch.Tensor:
        if not len(partial):
            return partial
        if self._splits_evenly(tokens) and self._attention_group.world_size == 1:
            own = torch.empty_like(partial[self._own_rows(tokens)])
            self._tp_group.reduce_scatter_tensor(own, partial.contiguous())
            return own
        return self._tp_group.all_reduce(partial)[self._own_rows(tokens)]


def _all_gather(group: Group, part: torch.Tensor) -> torch.Tensor:
    whole = part.new_empty((len(part) * group.world_size, *part.shape[1:]))
    if len(part):
        group.all_gather_into_tensor(whole, part.contiguous())
    return whole
