"""A weight update while one replica has a request, and so cannot flush its cache."""

import pytest

from devtools.server import DP_ATTENTION, serve
from support import faults
from support.checkpoints import deepseek_v3_config, random_prompts, write_checkpoint
from support.oracle import SMALL_MODEL, Oracle

pytestmark = pytest.mark.slow


def test_no_prefix_outlives_its_weights_and_a_flush_answers_for_every_replica(tmp_path):
    old, new = (write_checkpoint(deepseek_v3_config(), tmp_path / str(seed), seed=seed) for seed in range(2))
    prompt, long = random_prompts([80, 9], seed=70)
    # With overlap scheduling, the idle replica has a step under way too, and neither flushes.
    with serve(old, (*DP_ATTENTION, *SMALL_MODEL, "--disable-overlap-schedule"), forked=True) as server:
        # Requests go to the replicas in turn, so both get the prefix.
        for _ in range(2):
            Oracle(old).check(server, [prompt], 2)
        events = faults.stream(server, long, 900)
        next(events)
        server.post("/pause_generation", mode="in_place")
        # The replicas' replies come in any order.
        for _ in range(8):
            with pytest.raises(RuntimeError, match="flush_cache: 400"):
                server.post("/flush_cache")
        reply = server.post("/update_weights_from_disk", model_path=str(new))
        assert reply["success"]
        assert reply["message"].count("keep their cache") == 1
        server.post("/continue_generation")
        events.close()
        replies = [Oracle(new).check(server, [prompt], 8)[0] for _ in range(4)]
        assert [reply["meta_info"]["cached_tokens"] > 0 for reply in replies] == [False, False, True, True]
