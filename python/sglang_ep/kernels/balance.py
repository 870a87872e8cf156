"""What the balancer's kernels take. `cpu/balance.py` and `triton/balance.py` give the same answers.

Both turn the router's logical expert ids into physical rows, and count them. Neither reads anything back to the host,
and no shape depends on the routes, so a CUDA graph can capture them.
"""

from typing import NamedTuple, Protocol

import torch


class LayerTables(NamedTuple):
    """One layer's. All are int32, and are only ever written in place, since captured graphs hold their addresses.

    turns: [experts, turns] the row for each turn. Successive tokens take successive turns.
    bins: [experts] where the split counts an expert's routes: k for the k-th expert that several ranks hold, and for
    any other, n + the rank that holds it.
    replicas: [n, ranks] the row in which each rank has the k-th such expert, or -1.
    counts: [rows] the routes sent to each row. The kernels add to it.
    """

    turns: torch.Tensor
    bins: torch.Tensor
    replicas: torch.Tensor
    counts: torch.Tensor


class Tokens(NamedTuple):
    """Which of a batch's tokens matter. The tensors are integer scalars on the device, and None means all.

    live: the tokens after this many are padding, and their routes become -1.
    counted: only this many tokens, from `first_counted` on, are added to the counts.
    """

    live: torch.Tensor | None = None
    first_counted: int = 0
    counted: torch.Tensor | None = None


class Source(NamedTuple):
    """Whose routes these are. rank: -1 if every rank has the same tokens, and so must make the same choices."""

    rank: int
    node_size: int


class BalanceKernels(Protocol):
    """ids: [tokens, top_k], whose rows may be strided. An id that is no routed expert's is passed on, and not counted.

    The result has the shape and dtype of `ids`.
    """

    def look_up(self, ids: torch.Tensor, tables: LayerTables, tokens: Tokens, source: Source) -> torch.Tensor:
        """Each route takes the row of its token's turn. Ranks start at different turns."""

    def split(self, ids: torch.Tensor, tables: LayerTables, tokens: Tokens, source: Source) -> torch.Tensor:
        """The local split. An expert's routes go to its replicas in token order, the lowest rank's first."""
