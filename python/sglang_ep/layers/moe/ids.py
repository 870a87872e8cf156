"""The kinds of expert id. They are all small integers, so the type checker keeps them apart."""

from typing import NewType

import numpy as np

# The experts of the checkpoint, [0, E); -1 where a prefetch slot is empty.
LogicalIds = NewType("LogicalIds", np.ndarray)

# EPLB's slots, [0, P), rank by rank; -1 for a dead route. SGLang calls them physical experts.
PlacedSlots = NewType("PlacedSlots", np.ndarray)

# One of a rank's B prefetch slots. It is stored after the placed ones, in physical row P/R + b.
PrefetchSlot = NewType("PrefetchSlot", int)

# Where a route is computed: rank * rows + physical row, with rows = P/R + B; -1 for a dead route.
RowAddresses = NewType("RowAddresses", np.ndarray)
