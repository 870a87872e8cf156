"""Compile the planners before anything waits for them, or load them from Numba's cache."""

from sglang_ep.balancing.deployment import Deployment
from sglang_ep.balancing.holdings import Holdings
from sglang_ep.balancing.moonep.batch_planner import warm_up_batches
from sglang_ep.balancing.windows import PLACEMENT, SLOTS, TABLE
from sglang_ep.planning.dispatch.expected_routes import warm_up_expected_routes
from sglang_ep.planning.dispatch.local_split import split_routes
from sglang_ep.planning.dispatch.replica_table import warm_up_nearer, warm_up_table
from sglang_ep.planning.dispatch.route_tokens import warm_up_routing
from sglang_ep.planning.exact.step import plan_step
from sglang_ep.planning.placement.plan import warm_up_placement
from sglang_ep.planning.slots import warm_up_slots
from sglang_ep.planning.traffic.layer_traffic import warm_up_traffic
from sglang_ep.planning.transfers import warm_up_transfers


def warm_up_for(deployment: Deployment, holdings: Holdings) -> None:
    """Compile those that one launch needs."""
    config, jobs = deployment.config, deployment.jobs(holdings.has_replicas)
    for wanted, warm_up in (
        (TABLE in jobs, warm_up_table),
        (SLOTS in jobs, warm_up_slots),
        (PLACEMENT in jobs, warm_up_placement),
        (PLACEMENT in jobs, warm_up_expected_routes),
        (TABLE in jobs and deployment.links.unit, warm_up_nearer),
        (PLACEMENT in jobs or (deployment.time_model and SLOTS in jobs), warm_up_traffic),
        (config.plans_batches, warm_up_batches),
        (config.prefetch_slots or config.plan.incremental, warm_up_transfers),
    ):
        if wanted:
            warm_up()


def warm_up_exact() -> None:
    plan_step([[1]], [[0]], [[-1]]).sent_by(0)
    warm_up_batches()


def warm_up_ahead() -> None:
    split_routes([1], [[0]])
    for warm_up in (warm_up_transfers, warm_up_slots, warm_up_table, warm_up_expected_routes, warm_up_nearer):
        warm_up()


def warm_up_crossings() -> None:
    warm_up_routing()
    warm_up_traffic()


# Every planner, in groups that share no code and so can be compiled side by side. The slowest is first.
GROUPS = (warm_up_exact, warm_up_ahead, warm_up_placement, warm_up_crossings)
# What a simulation comes to last, so that other processes can compile it meanwhile.
NEEDED_LATE = (warm_up_slots, warm_up_routing, warm_up_table, warm_up_transfers, warm_up_traffic)
