"""Makes `plan_placement` the planner of `--eplb-algorithm incremental` when `--init-expert-location` gives a load.

Why: SGLang's algorithms are a fixed list.

Drop when: SGLang lets a plugin register an EPLB algorithm.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from sglang_ep.config import HIERARCHICAL, INCREMENTAL_ALGORITHMS
from sglang_ep.patches import hooks
from sglang_ep.planning.dispatch.plain import slots_of_experts
from sglang_ep.planning.placement.plan import plan_placement

_ALGORITHMS = "sglang.srt.eplb.eplb_algorithms"


def apply() -> None:
    hooks.around(f"{_ALGORITHMS}.compute_algorithm", _name)
    hooks.around(f"{_ALGORITHMS}.rebalance_experts", _plan)


def _name(compute: Callable[..., Any], raw_algorithm: str, **options: Any) -> Any:
    return raw_algorithm if raw_algorithm in INCREMENTAL_ALGORITHMS else compute(raw_algorithm, **options)


def _plan(plan: Callable[..., Any], **options: Any) -> Any:
    if options["algorithm"] not in INCREMENTAL_ALGORITHMS:
        return plan(**options)
    load, slots = options["tokens_per_expert"].cpu().numpy(), options["num_physical_experts"]
    experts, ranks = load.shape[-1], slots // options["num_local_physical_experts"]
    placement = plan_placement(
        load,
        ranks=ranks,
        redundant=slots - experts,
        nodes=min(options["num_nodes"], ranks),
        groups=options["num_groups"] if options["algorithm"] == HIERARCHICAL else None,
    )
    table = torch.from_numpy(np.stack([slots_of_experts(row, experts) for row in placement]))
    return torch.from_numpy(placement), table, (table >= 0).sum(dim=-1)
