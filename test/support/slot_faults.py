"""Each is `prepare` for a forked server."""

import time

from sglang_ep.balancing.moonep.peer_copies import PeerCopier
from sglang_ep.balancing.mover import Mover


def delay_copies():
    copy = PeerCopier._copy
    PeerCopier._copy = lambda *args: time.sleep(0.02) or copy(*args)


def leave_a_tensor_behind():
    commit = Mover.commit

    def commit_the_first(mover, layer):
        tensors_of = mover._tensors_of
        mover._tensors_of = lambda layer: tensors_of(layer)[:1]
        commit(mover, layer)
        mover._tensors_of = tensors_of

    Mover.commit = commit_the_first
