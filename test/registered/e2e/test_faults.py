"""Ranks that die, bad requests, and aborts and flushes while experts move."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from devtools.server import DP_ATTENTION, serve
from support import faults
from support.checkpoints import VOCABULARY, deepseek_v4_config, random_prompts, write_checkpoint
from support.dumps import read_private_dump
from support.oracle import COPY_EAGERLY, KEEP_MOVING, SMALL_MODEL, Oracle, generate, rebalances

pytestmark = pytest.mark.slow

FLAGS = (*COPY_EAGERLY, *faults.ALWAYS_MIGRATING, *KEEP_MOVING, *SMALL_MODEL, "--deepep-mode", "normal")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(deepseek_v4_config(), tmp_path_factory.mktemp("v4"))


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return Oracle(checkpoint)


@pytest.fixture(scope="module")
def server(checkpoint):
    """The last test to use it kills it."""
    flags = (*DP_ATTENTION, *FLAGS, "--enable-metrics", "--crash-dump-folder", "crashes")
    with serve(checkpoint, flags, forked=True, prepare=faults.traps) as running:
        yield running


def test_aborts_and_flushes_in_the_middle_of_rebalances_change_no_token(server, oracle):
    def aborted(number, prompt):
        events = faults.stream(server, prompt, 600, rid=f"aborted {number} ")
        next(itertools.islice(events, number % 3, None))
        server.post("/abort_request", rid=f"aborted {number} ")
        *_, last = events
        assert last["meta_info"]["finish_reason"]["type"] == "abort"
        return last

    # An idle server takes no steps, so a migration waits for the next request wherever it has got to.
    before, flushed_in_a_migration = rebalances(server), 0
    for number in itertools.count():
        doomed, kept = random_prompts([259 + number, 33], seed=number)
        with ThreadPoolExecutor() as pool:
            cut_short = pool.submit(aborted, number, doomed)
            oracle.check(server, [kept], 6)
        faults.check_so_far(oracle, doomed, cut_short.result())
        flushed_in_a_migration += is_migrating(server)
        assert "flushed" in server.post("/flush_cache?timeout=60")
        assert oracle.check(server, [doomed], 2)[0]["meta_info"]["cached_tokens"] == 0
        if flushed_in_a_migration >= 2 and rebalances(server) >= before + 2:
            break
        assert number < 60
    assert "Traceback" not in server.log


def is_migrating(server):
    """Some layers have their new placement, and the rebalance has not ended."""
    logged = sum(map(int, re.findall(r"EPLB rebalance end: .* (\d+) moves", server.log)))
    exported = re.search(r"^sglang_ep_moves_total (\S+)", requests.get(f"{server.url}/metrics", timeout=60).text, re.M)
    return float(exported[1]) > logged


@pytest.mark.parametrize("token", [-1, VOCABULARY])
def test_a_token_id_outside_the_vocabulary_fails_only_its_request(server, oracle, token):
    with pytest.raises(RuntimeError, match=f"400 .* token id {token},"):
        generate(server, [5, token], 2)
    oracle.check(server, [[0, VOCABULARY - 1]], 2)


def test_the_server_outlives_sglangs_profiler(server, oracle, tmp_path):
    server.post("/start_profile", output_dir=str(tmp_path), with_stack=False)
    oracle.check(server, random_prompts([5]), 2)
    server.post("/stop_profile")
    oracle.check(server, random_prompts([5]), 2)
    assert len(list(tmp_path.glob("*.trace.json.gz"))) == 2


@pytest.mark.each_release
def test_a_rank_killed_during_dispatch_ends_the_server_with_a_private_dump(server, oracle):
    faults.kill_while_streaming(server, oracle, faults.DISPATCH, rank=1)
    (dump,) = server.folder.glob("crashes/*/*.pkl")
    assert [len(body["input_ids"]) for body, _ in read_private_dump(dump)[-2:]] == [41, 263]


def test_a_rank_killed_during_a_rebalance_ends_the_server(checkpoint, oracle):
    with serve(checkpoint, ("--tp", "2", *FLAGS), forked=True, prepare=faults.traps) as server:
        faults.kill_while_streaming(server, oracle, faults.REBALANCE, rank=0)
