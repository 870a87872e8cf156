"""Servers that start from a load or from the placement that another has saved."""

import json

import numpy as np
import pytest

from devtools.server import DP_ATTENTION, serve, wait_until
from support.checkpoints import RELEASED_V3_KEYS, deepseek_v3_config, random_prompts, write_checkpoint
from support.oracle import REBALANCE_OFTEN, SMALL_MODEL, Oracle, metrics

pytestmark = pytest.mark.slow


def test_a_saved_placement_restarts_a_server_and_a_load_starts_one(tmp_path):
    checkpoint = write_checkpoint(deepseek_v3_config(**RELEASED_V3_KEYS), tmp_path / "model")
    oracle, saved = Oracle(checkpoint), tmp_path / "placement.json"
    load = json.dumps({"logical_count": [[0] * 16] + [[90, 80] + [5] * 14] * 3})
    flags = (*DP_ATTENTION, "--moe-a2a-backend", "deepep", *SMALL_MODEL, "--eplb-save-placement", str(saved))

    def read():
        return np.array(json.loads(saved.read_text())["physical_to_logical_map"])

    # At the default cost, the few routes of one request repay no move.
    first = (*flags, *REBALANCE_OFTEN, "--eplb-algorithm", "incremental", "--init-expert-location", load)
    with serve(checkpoint, first, forked=True) as server:
        oracle.check(server, random_prompts([3]), 16)
        assert "EPLB rebalance skipped: the gain will not repay the moves" in server.log
        wait_until(saved.exists)
    planned, written = read(), saved.stat().st_mtime_ns
    assert planned[0].tolist() == [*range(16), 0, 1, 2, 3]
    assert all({0, 1} <= set(rank) for rank in planned[1:].reshape(6, -1).tolist())

    # SGLang's own algorithm is saved and counted too.
    second = (*flags, *REBALANCE_OFTEN[:-1], "30", "--enable-metrics", "--init-expert-location", str(saved))
    with serve(checkpoint, second, forked=True) as server:
        wait_until(lambda: saved.stat().st_mtime_ns > written)
        assert np.array_equal(read(), planned)
        oracle.check(server, random_prompts([30]), 30)
        wait_until(lambda: not np.array_equal(read(), planned))
        assert metrics(server)["moves_total"] > 0
