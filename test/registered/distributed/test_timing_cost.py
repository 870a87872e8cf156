"""Timing must not slow what it times."""

import pytest

from devtools.ranks import run_ranks
from support.timing_cost import timing_cost


@pytest.mark.slow
def test_timing_takes_under_half_a_percent_of_even_a_steps_moe_layers():
    for by_phase in run_ranks(2, timing_cost):
        for phase, (timing, layers) in by_phase.items():
            assert timing < 0.005 * layers, phase
