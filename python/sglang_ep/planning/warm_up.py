"""Every compiled planner, in groups that share no code and so can be compiled side by side."""

from sglang_ep.planning.batch_planner import warm_up_batches
from sglang_ep.planning.copy_sources import warm_up_sources
from sglang_ep.planning.expected_routes import warm_up_expected_routes
from sglang_ep.planning.local_split import split_routes
from sglang_ep.planning.placement.plan import warm_up_placement
from sglang_ep.planning.replica_table import warm_up_table
from sglang_ep.planning.slot_planner import warm_up_slots
from sglang_ep.planning.step import plan_step


def warm_up_exact() -> None:
    plan_step([[1]], [[0]], [[-1]]).sent_by(0)
    warm_up_batches()


def warm_up_ahead() -> None:
    split_routes([1], [[0]])
    for warm_up in (warm_up_sources, warm_up_slots, warm_up_table, warm_up_expected_routes):
        warm_up()


# The slowest first.
GROUPS = (warm_up_exact, warm_up_ahead, warm_up_placement)
