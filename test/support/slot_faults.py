"""Each is `prepare` for a forked server."""

import time

from sglang_ep.balancing.moonep.peer_slots import PeerCopier
from sglang_ep.balancing.sender import WeightSender


def delay_copies():
    copy = PeerCopier._copy
    PeerCopier._copy = lambda *args: time.sleep(0.02) or copy(*args)


def leave_a_tensor_behind():
    commit = WeightSender.commit

    def commit_the_first(mover, layer):
        tensors_of = mover._tensors_of
        mover._tensors_of = lambda layer: tensors_of(layer)[:1]
        commit(mover, layer)
        mover._tensors_of = tensors_of

    WeightSender.commit = commit_the_first
