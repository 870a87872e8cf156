"""Send experts between ranks between two steps: to new homes, and into prefetch slots that keep them.

On a GPU every transfer is queued on the serving stream. So the host never waits, and no kernel of ours runs beside the
forward pass: DeepEP's low-latency kernels need nearly every SM at once, and DeepGEMM counts on all of them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

import torch

from sglang_ep.balancing.interfaces import Transfers
from sglang_ep.distributed.transport import Transport, in_memory_order
from sglang_ep.planning.transfers import SOURCE, TARGET

# Gives a layer's per-expert tensors, each [rows, ...].
TensorsOf = Callable[[int], Sequence[torch.Tensor]]

_ALIGNMENT = 256


class WeightSender:
    """Sends and receives this rank's part of a step's transfers.

    Every rank makes the same calls, and so the sends and receives match.

    Arriving experts wait in staging memory, which is reserved once, so that their layer can go on serving meanwhile.
    """

    def __init__(self, transport: Transport, tensors_of: TensorsOf, placed: int, staging_rows: int) -> None:
        """Start with no staging memory, until `reserve` is called.

        placed: the rows before a layer's prefetch slots. staging_rows: the experts that can be staged at once.
        """
        self._transport, self._tensors_of, self._placed = transport, tensors_of, placed
        self._staging = torch.empty((staging_rows, 0), dtype=torch.uint8)
        self.discard_staged()

    @property
    def nbytes(self) -> int:
        return self._staging.nbytes

    def reserve(self, layers: Iterable[int]) -> None:
        """Make a staging row large enough for an expert of any of these layers. That loses what is staged."""
        for tensors in map(self._tensors_of, layers):
            if (size := sum(_padded(tensor[0].nbytes) for tensor in tensors)) > self._staging.shape[1]:
                self._staging = torch.zeros((len(self._staging), size), dtype=torch.uint8, device=tensors[0].device)

    def fill_slots(self, copies: Transfers) -> None:
        self._send(copies, lambda layer, slot: [tensor[self._placed + slot] for tensor in self._tensors_of(layer)])

    def stage(self, moves: Transfers) -> None:
        def take_row(layer: int, home: int) -> list[torch.Tensor]:
            self._staged[layer][home] = self._free.pop()
            return self._staging_row(layer, self._staged[layer][home])

        self._send(moves, take_row)

    def commit(self, layer: int) -> None:
        """Write a layer's staged experts over the rows that they are for."""
        for home, row in self._staged.pop(layer, {}).items():
            for tensor, staged in zip(self._tensors_of(layer), self._staging_row(layer, row), strict=True):
                in_memory_order(tensor[home]).copy_(staged)
            self._free.append(row)

    def discard_staged(self) -> None:
        # By layer, the staging row for each of this rank's rows that is to change.
        self._staged: dict[int, dict[int, int]] = defaultdict(dict)
        self._free = list(range(len(self._staging)))

    def _send(self, copies: Transfers, landing: Callable[[int, int], list[torch.Tensor]]) -> None:
        """Make this rank's part of the copies, as one batch. landing: gives the tensors for a layer's target row."""
        rank, sends, receives = self._transport.rank, [], []
        for layer, every in copies.items():
            own = every[(every[:, SOURCE] == rank) | (every[:, TARGET] == rank)]
            for source, source_row, target, target_row in own.tolist():
                if source != rank:
                    receives += [(source, tensor) for tensor in landing(layer, target_row)]
                    continue
                expert = [tensor[source_row] for tensor in self._tensors_of(layer)]
                if target != rank:
                    sends += [(target, tensor) for tensor in expert]
                    continue
                for there, here in zip(landing(layer, target_row), expert, strict=True):
                    in_memory_order(there).copy_(in_memory_order(here))
        self._transport.copy(sends, receives)

    def _staging_row(self, layer: int, row: int) -> list[torch.Tensor]:
        """View a staging row as one expert's tensors, each in its own memory order."""
        views, start = [], 0
        for like in (in_memory_order(tensor[0]) for tensor in self._tensors_of(layer)):
            views.append(self._staging[row, start : start + like.nbytes].view(like.dtype).view(like.shape))
            start += _padded(like.nbytes)
        return views


def _padded(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
