"""Every gather, scatter and reduction of a decoder layer, so that a model file has none."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Protocol

import torch

# Whatever a connection's `write` needs from its `read`. Each tensor has a row for each token, and so can be moved.
Carried = tuple[torch.Tensor, ...]
# Each DP replica's tokens in this batch, padding included. Read only by an MLP that spans replicas.
ReplicaTokens = Sequence[int]


class ScatterMode(Enum):
    """Which tokens a rank holds. With TP 4 and DP 2, where one replica has a, b and the other c, d:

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


class Connection(Protocol):
    """How a sublayer reads and writes the stream, [tokens, ...]: a vector a token, or several side by side."""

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
        self._spans_replicas = modes.mlp is ScatterMode.FULL and tp_group.world_size > attention_group.world_size

    def prepare_attention(self, stream: torch.Tensor) -> tuple[torch.Tensor, Carried]:
        """stream: [tokens, ...] in `modes.input`. Returns attention's input, and the residual to pass on."""
        hidden, carried = self._attention.read(stream)
        hidden = self._move(hidden, self.modes.input, self.modes.attention)
        return hidden, tuple(self._move(each, self.modes.input, self.modes.residual) for each in carried)

    def prepare_mlp(
        self, attended: torch.Tensor, residual: Carried, tokens: ReplicaTokens
    ) -> tuple[torch.Tensor, Carried]:
        """attended: attention's output. Returns the MLP's input, and the residual to pass on."""
        hidden, carried = self._mlp.read(self._attention.write(residual, self._reduce_to_residual(attended)))
        return self._to_mlp(hidden, tokens), carried

    def ids_for_mlp(self, token_ids: torch.Tensor, tokens: ReplicaTokens) -> torch.Tensor:
        """token_ids: [tokens] the replica's. Returns the id of each row that `prepare_mlp` gives."""
        own = self._move(token_ids, self.modes.attention, self.modes.residual)
        # Custom all-reduce kernels take only floats, and float32 holds any vocabulary's ids.
        return self._to_mlp(own.float(), tokens).long()

    def finish_layer(self, mlp_output: torch.Tensor, residual: Carried, tokens: ReplicaTokens) -> torch.Tensor:
        """Returns the stream in `modes.output`."""
        if self._spans_replicas:
            mlp_output = self._reduce_to_replica(mlp_output, tokens)
        elif self.modes.mlp is ScatterMode.FULL:
            mlp_output = self._reduce_to_residual(mlp_output)
        return self._move(self._mlp.write(residual, mlp_output), self.modes.residual, self.modes.output)

    def _move(self, tensor: torch.Tensor, source: ScatterMode, target: ScatterMode) -> torch.Tensor:
        if source is target or self._attention_group.world_size == 1:
            return tensor
        return self._own_part(tensor) if target is ScatterMode.SCATTERED else _all_gather(self._attention_group, tensor)

    def _reduce_to_residual(self, partial: torch.Tensor) -> torch.Tensor:
        if self._attention_group.world_size == 1 or not len(partial):
            return partial
        if self.modes.residual is not ScatterMode.SCATTERED:
            return self._attention_group.all_reduce(partial)
        part = torch.empty_like(self._own_part(partial))
        self._attention_group.reduce_scatter_tensor(part, partial.contiguous())
        return part

    def _own_part(self, tensor: torch.Tensor) -> torch.Tensor:
        parts = self._attention_group.world_size
        if len(tensor) % parts:
            raise ValueError(f"{len(tensor)} tokens cannot be scattered over {parts} ranks: pad the batch")
        return tensor.tensor_split(parts)[self._attention_group.rank_in_group]

    def _splits_evenly(self, tokens: ReplicaTokens) -> bool:
        return min(tokens) == max(tokens) and tokens[0] % self._attention_group.world_size == 0

    def _own_rows(self, tokens: ReplicaTokens) -> slice:
        start = sum(tokens[: self._replica])
        return slice(start, start + tokens[self._replica])

    def _to_mlp(self, hidden: torch.Tensor, tokens: ReplicaTokens) -> torch.Tensor:
        if not self._spans_replicas:
            return hidden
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
