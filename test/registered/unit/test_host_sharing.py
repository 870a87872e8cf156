from unittest import mock

import pytest

from devtools.ranks import run_ranks
from sglang_ep.cpu.cores import parse_cores, share_of
from sglang_ep.cpu.memory import kv_cache_bytes

GIB = 2**30


def test_ranks_get_equal_runs_of_cores_or_share_too_few():
    assert [share_of([0, 1, 2, 5, 7], rank, 2) for rank in range(2)] == [[0, 1], [2, 5]]
    assert share_of([0, 1], 3, 4) == [0, 1]


def test_a_list_of_cores_is_parsed_or_refused():
    assert parse_cores("0-2,8") == [0, 1, 2, 8]
    with pytest.raises(ValueError, match="not a list of cores"):
        parse_cores("first")


def test_the_kv_cache_leaves_the_host_room_unless_the_user_sizes_it():
    assert kv_cache_bytes(16 * GIB, 2, sized_by_user=False) == 2 * GIB
    assert kv_cache_bytes(1024 * GIB, 2, sized_by_user=False) == 4 * GIB
    assert kv_cache_bytes(16 * GIB, 2, sized_by_user=True) == 8 * GIB


def sleep_of_a_scheduler_that_waits_for_a_prefill():
    from sglang.srt.managers.scheduler import Scheduler

    from sglang_ep.patches.cpu import idle_waits

    idle_waits.apply()
    scheduler = mock.MagicMock(_last_stall_publish_ts=0.0, **{"is_fully_idle.return_value": False})
    with mock.patch("time.sleep") as sleep:
        Scheduler.on_idle(scheduler)
    return sum(call.args[0] for call in sleep.mock_calls)


@pytest.mark.slow
def test_a_decode_server_that_waits_leaves_the_cores_to_the_prefill_server():
    assert run_ranks(1, sleep_of_a_scheduler_that_waits_for_a_prefill)[0] >= 0.001
