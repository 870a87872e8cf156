"""What the balancer's kernels take. `cpu/balance.py` and `triton/balance.py` give the same answers.

Each turns the router's logical expert ids into physical rows, counts them and their crossings, and samples some tokens.
None reads anything back to the host, and no shape depends on the routes, so a CUDA graph can capture them.
"""

from typing import NamedTuple, Protocol

import torch

# The columns of `LayerTables.traffic` before the ranks'.
TOKENS, AS_ROUTED, AS_COMPUTED, BY_RANK = range(4)
# Odd numbers. The first spreads a batch's tokens over the sample, and the second starts each layer at another place.
SAMPLE_STRIDE, LAYER_OFFSET = 0x1E3779B1, 0x05EBCA6B


class LayerTables(NamedTuple):
    """One layer's tables on the device. They are written only in place, since captured graphs hold their addresses.

    turns: [experts, turns] the row for each turn. Successive tokens take successive turns.
    bins: [experts] where the split counts an expert's routes: k for the k-th expert that several ranks hold, and for
    any other, n + the rank that holds it.
    replicas: [n, ranks] the row in which each rank has the k-th such expert, or -1.
    offers: int16, from `offer_rows`. shares: float32, from `rank_shares`.
    state: [3] PAUSED or the joint choice's `ChoiceSetting.state`, the layer's number, and `ChoiceSetting.crossing`.
    plain: [experts] the rank that the baseline would send a route to.
    counts: [rows] the routes sent to each row. The kernels add to it.
    traffic: [3 + ranks] likewise the tokens, their crossings by `plain` and as computed, and each one's shared experts.
    sample: int16 [n, top_k] some tokens' ids, -1 for none. It may have no rows.
    step: int64 [1], from `step_word`. All layers have the same.
    """

    turns: torch.Tensor
    bins: torch.Tensor
    replicas: torch.Tensor
    offers: torch.Tensor
    shares: torch.Tensor
    state: torch.Tensor
    plain: torch.Tensor
    counts: torch.Tensor
    traffic: torch.Tensor
    sample: torch.Tensor
    step: torch.Tensor


def step_word(position: int, period: int, local_share: int) -> int:
    """Pack what changes with each step into one number, so that a single launch writes it.

    The sample takes as many of each `period` tokens as it has rows. That is a power of two, or 0 for none.
    position: the tokens before this step's. local_share: as the joint choice's `Setting` has it.
    """
    return period << 33 | local_share << 24 | position % 2**24


class Tokens(NamedTuple):
    """Which of a batch's tokens matter. The tensors are integer scalars on the device, and None means all.

    live: the tokens after this many are padding, and their routes become -1.
    counted: only this many tokens, from `first_counted` on, are counted and sampled.
    """

    live: torch.Tensor | None = None
    first_counted: int = 0
    counted: torch.Tensor | None = None


class Source(NamedTuple):
    """Whose routes these are, and how they travel.

    rank: -1 if every rank has the same tokens, and so must make the same choices.
    unit: the ranks in one; 0 counts no crossings. once: a token crosses once to a unit, and not once for each route.
    crossing: its price, from `crossing_price`, which the kernels read from the tables.
    shared: the shared experts that the kernels give a rank.
    """

    rank: int
    node_size: int
    unit: int = 0
    once: bool = True
    crossing: int = 0
    shared: int = 0


class Rewritten(NamedTuple):
    """What a kernel returns: the physical row of each route.

    rows: of the shape and dtype of the ids.
    with_shared: [tokens, top_k + shared] if the source has any. Each rank's shared experts are numbered after its rows.
    """

    rows: torch.Tensor
    with_shared: torch.Tensor | None


class BalanceKernels(Protocol):
    """The three ways to turn a router's logical ids into physical rows.

    ids: [tokens, top_k], whose rows may be strided. An id that is no routed expert's is passed on, uncounted.
    While a layer is paused, all three do what `look_up` does.
    """

    def look_up(self, ids: torch.Tensor, tables: LayerTables, tokens: Tokens, source: Source) -> Rewritten:
        """Each route takes the row of its token's turn. Ranks start at different turns. Shared experts stay here."""

    def split(self, ids: torch.Tensor, tables: LayerTables, tokens: Tokens, source: Source) -> Rewritten:
        """Make the local split, with no shared expert. An expert's routes go to its replicas in token order."""

    def choose(self, ids: torch.Tensor, tables: LayerTables, tokens: Tokens, source: Source) -> Rewritten:
        """Make the joint choice: pick all of a token's replicas together, and its shared expert's rank."""
