import os
import time

import psutil
import torch.distributed as dist

from devtools.ranks import run_ranks
from sglang_ep.portable.gloo_threads import calm_gloo_threads, socket_threads


def wakes(thread):
    return psutil.Process(thread).num_ctx_switches().voluntary


def watch_idle_groups():
    with calm_gloo_threads():
        dist.new_group()
    calmed = socket_threads()
    dist.new_group()
    (plain,) = socket_threads() - calmed
    before = {thread: wakes(thread) for thread in (plain, *calmed)}
    time.sleep(1)
    woken = {thread: wakes(thread) - count for thread, count in before.items()}
    return woken.pop(plain), max(woken.values()), {os.sched_getscheduler(thread) for thread in calmed}


def test_only_the_groups_made_in_the_block_wake_seldom():
    for plain, calmed, policies in run_ranks(2, watch_idle_groups):
        assert calmed < plain / 2
        assert policies == {os.SCHED_BATCH}
