"""A toy decoder run through the LayerCommunicator on gloo ranks, and the same in one process."""

import itertools
from typing import NamedTuple

import torch
import torch.distributed as dist

from sglang_ep.layers.communicator import LayerCommunicator, LayerScatterModes, PreNorm, ScatterMode

HIDDEN, STREAMS = 8, 3
SPARSE = (False, False, True, True, False, True)


class Case(NamedTuple):
    tokens: tuple[int, ...]
    all_to_all: bool
    dense_data_parallel: bool
    multi_stream: bool


class GlooGroup:
    def __init__(self, group):
        self._group, self.world_size, self.rank_in_group = group, group.size(), group.rank()

    def all_reduce(self, tensor):
        dist.all_reduce(tensor, group=self._group)
        return tensor

    def all_gather_into_tensor(self, output, tensor):
        dist.all_gather_single(output, tensor, group=self._group)

    def reduce_scatter_tensor(self, output, tensor):
        dist.reduce_scatter_single(output, tensor, group=self._group)


class HyperConnection:
    """Several streams a token, mixed by weights that depend on the token: the shape of DeepSeek-V4's residual."""

    def read(self, stream):
        return stream.mean(dim=1).tanh(), (
            stream,
            stream[:, :, :STREAMS].softmax(-1),
            stream[:, :, -1:].sigmoid(),
        )

    def write(self, carried, output):
        stream, mix, gate = carried
        return mix @ stream + gate * output[:, None]


def connection(case):
    return HyperConnection() if case.multi_stream else PreNorm(torch.tanh, 0.5)


def random(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def embed(case, replica):
    return random(case.tokens[replica], *([STREAMS] if case.multi_stream else []), HIDDEN, seed=replica)


def project(hidden, seed, shard=0, shards=1):
    """One shard's part of a linear map."""
    return hidden.chunk(shards, dim=1)[shard] @ random(HIDDEN, HIDDEN, seed=seed).chunk(shards)[shard]


def attention(hidden, layer, *shard):
    """Causal: each token depends on those before it in its replica, so a wrong layout changes the result."""
    return project(hidden.cumsum(0), 100 + layer, *shard)


def token_ids(case, replica):
    return torch.arange(case.tokens[replica]) + 130_000 + 100 * replica


def mlp(hidden, ids, layer, *shard):
    """It depends on each token's id, as a hash-routed MoE does."""
    return project(hidden, layer, *shard) * ids.double().cos()[:, None]


def in_one_process(case, replica):
    stream, link = embed(case, replica), connection(case)
    for layer in range(len(SPARSE)):
        hidden, carried = link.read(stream)
        hidden, carried = link.read(link.write(carried, attention(hidden, layer)))
        stream = link.write(carried, mlp(hidden, token_ids(case, replica), layer))
    return stream


def in_parallel(case, tp, inner):
    replica = tp.rank_in_group // inner.world_size
    stream = embed(case, replica)
    for layer in range(len(SPARSE)):
        modes = LayerScatterModes.derive(
            layer, SPARSE, all_to_all=case.all_to_all, dense_data_parallel=case.dense_data_parallel
        )
        communicator = LayerCommunicator(modes, connection(case), connection(case), tp_group=tp, attention_group=inner)
        hidden, residual = communicator.prepare_attention(stream)
        hidden = attention(hidden, layer, inner.rank_in_group, inner.world_size)
        hidden, residual = communicator.prepare_mlp(hidden, residual, case.tokens)
        shard = (tp.rank_in_group, tp.world_size) if modes.mlp is ScatterMode.FULL else ()
        ids = communicator.ids_for_mlp(token_ids(case, replica), case.tokens)
        stream = communicator.finish_layer(mlp(hidden, ids, layer, *shard), residual, case.tokens)
    return stream


def run_all(batches):
    """batches: each replica's tokens. Their number sets DP. Returns this rank's output for each case."""
    tp, outputs = GlooGroup(dist.group.WORLD), {}
    for tokens in batches:
        inner = GlooGroup(dist.new_subgroups(tp.world_size // len(tokens))[0])
        for switches in itertools.product([False, True], repeat=3):
            case = Case(tokens, *switches)
            outputs[case] = in_parallel(case, tp, inner)
    return outputs
