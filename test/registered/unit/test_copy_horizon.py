import numpy as np

from sglang_ep.balancing.moonep.batch_planner import horizon_steps, new_horizon, observe

FIRST_BUSY, SECOND_BUSY, EVEN, IDLE = np.array([[90, 10], [10, 90], [51, 50], [0, 0]])


def after(*steps):
    """Each step is its loads, or a tuple of them if it made a copy."""
    horizon = new_horizon(2)
    for step in steps:
        observe(horizon, step[0] if isinstance(step, tuple) else step, isinstance(step, tuple), 0.0)
    return horizon_steps(horizon)


def test_the_horizon_is_as_long_as_one_rank_has_been_overloaded():
    assert after() == 1
    assert after(*[FIRST_BUSY] * 5) == after(*[FIRST_BUSY, IDLE] * 5) == 5
    assert after(*[FIRST_BUSY] * 500) == 32
    assert after(*[FIRST_BUSY, SECOND_BUSY] * 5) == after(*[FIRST_BUSY] * 5, EVEN) == after(*[EVEN] * 5) == 1


def test_copies_that_do_not_end_the_overload_slow_the_next():
    assert after((FIRST_BUSY,), (FIRST_BUSY,), *[FIRST_BUSY] * 8) == 2
    assert after((FIRST_BUSY,), (EVEN,), *[FIRST_BUSY] * 8) == 8
