"""Each is `prepare` for a forked server."""

import time

from sglang_ep.eplb.staging import Staging
from sglang_ep.layers.moe.moonep import copies


def delay_copies():
    fill = copies.fill_slots
    copies.fill_slots = lambda *args: time.sleep(0.02) or fill(*args)


def leave_a_tensor_behind():
    commit = Staging.commit
    Staging.commit = lambda staging, tensors, moves: commit(staging, tensors[:1], moves)
