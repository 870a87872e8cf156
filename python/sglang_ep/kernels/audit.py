"""What the audit's kernels take. `cpu/audit.py` and `triton/audit.py` give the same answers.

They share no code and no table with the balancer's kernels, whose work they check.
"""

from typing import NamedTuple, Protocol

import torch

# The entries of a tally: the routes that have been checked, and the highest `WrongRoute` that has been found, or 0.
CHECKED, WRONG = range(2)
# The bits of each field of a packed `WrongRoute`.
FIELD_BITS = 15
# An odd number. It gives each word of a row another factor, so that a checksum also shows words that change places.
WORD_STRIDE = 0x1E3779B1


class WrongRoute(NamedTuple):
    """A route to `expert` went to `row`, which holds `found`. The row is -1 if there is no such, and `found` if empty.

    Packed, each field is one more than here, and the first has the highest bits.
    """

    layer: int
    expert: int
    row: int
    found: int

    @classmethod
    def unpack(cls, packed: int) -> "WrongRoute":
        return cls(*((packed >> FIELD_BITS * place) % 2**FIELD_BITS - 1 for place in (3, 2, 1, 0)))


class AuditKernels(Protocol):
    def add_checksums(self, words: torch.Tensor, rows: torch.Tensor, sums: torch.Tensor) -> None:
        """Add some rows' checksums to `sums`.

        words: int32 [all rows, n], whose rows may be strided. rows, sums: int64 [chosen rows].
        """

    def check_routes(
        self,
        ids: torch.Tensor,
        rows: torch.Tensor,
        live: torch.Tensor | None,
        held: torch.Tensor,
        tally: torch.Tensor,
        layer: int,
        experts: int,
    ) -> None:
        """See that each route's row holds its expert, and add to the tally, int64 [2].

        ids: [tokens, top_k] logical experts. An id that is no routed expert's is not checked.
        rows: [tokens, top_k + shared]. The n-th shared expert has the id `experts` + n. Both may have strided rows.
        live: the tokens that are not padding, or None for all. held: int32 [rows] the expert in each, or -1.
        """
