import ctypes
import os
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from devtools.ranks import run_ranks
from sglang_ep.cpu.cores import calm_gloo_threads, socket_threads

PR_GET_TIMERSLACK = 30
GLOO_TIMEOUT_NANOSECONDS = 10_000_000


def slack_of_a_new_thread():
    """Only a privileged process may read another thread's. Wakes cannot be counted: any timer on the core adds some."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(ctypes.CDLL(None).prctl, PR_GET_TIMERSLACK).result()


def make_a_group_in_the_block():
    threads, before = socket_threads(), slack_of_a_new_thread()
    with calm_gloo_threads():
        dist.new_group()
        within = slack_of_a_new_thread()
    policies = [os.sched_getscheduler(thread) for thread in socket_threads() - threads]
    return before, within, slack_of_a_new_thread(), policies


def test_only_the_threads_made_in_the_block_time_out_late():
    for before, within, after, policies in run_ranks(2, make_a_group_in_the_block):
        assert within > GLOO_TIMEOUT_NANOSECONDS
        assert after == before != within
        assert policies == [os.SCHED_BATCH]
