"""The linear layers that SGLang does not have."""

import torch
from sglang.srt.layers.linear import ReplicatedLinear
from sglang.srt.runtime_context import get_parallel
from torch import nn


class FusedReplicatedLinear(ReplicatedLinear):
    """Two projections of one input, in one matmul.

    SGLang's merged layer refuses block FP8 unless every part is whole blocks, and MLA's last part is not.
    """

    def __init__(self, input_size: int, output_sizes: tuple[int, int], **options: object) -> None:
        super().__init__(input_size, sum(output_sizes), **options)
        self.output_sizes = output_sizes

    def forward(self, hidden: torch.Tensor) -> list[torch.Tensor]:
        return [part.contiguous() for part in super().forward(hidden)[0].split_with_sizes(self.output_sizes, dim=-1)]


class GroupedLinear(nn.Module):
    """A matrix for each group, such as a head. The groups are shared out over a replica's ranks."""

    def __init__(self, groups: int, input_size: int, output_size: int) -> None:
        super().__init__()
        parallel = get_parallel()
        each = groups // parallel.attn_tp_size
        self.groups = groups
        self.own_groups = range(parallel.attn_tp_rank * each, (parallel.attn_tp_rank + 1) * each)
        self.weight = nn.Parameter(torch.empty(each, output_size, input_size), requires_grad=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """x: [tokens, own groups, input_size]. Returns [tokens, own groups, output_size]."""
        return torch.bmm(x.transpose(0, 1), self.weight.mT).transpose(0, 1)


class AbsorbedProjection(nn.Module):
    """MLA's projection from the latent to each head's key and value, applied to the other side of attention.

    Queries are taken into the latent space and outputs out of it, so the cache is never expanded.
    """

    def __init__(self, heads: int, latent_size: int, key_size: int, value_size: int) -> None:
        super().__init__()
        self.query_to_latent = GroupedLinear(heads, key_size, latent_size)
        self.latent_to_value = GroupedLinear(heads, latent_size, value_size)
