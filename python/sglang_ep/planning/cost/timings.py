"""How long DeepSeek-V3's experts and DeepEP take on a GPU, in microseconds, as `sglang-ep fit-costs` finds it.

Ours are fitted to the times that NVIDIA measured for ai-dynamo/aiconfigurator (commit 095f58a, Apache-2.0).
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Experts(NamedTuple):
    """One rank's kernels. read_us: for each expert with any route. token_us: for each token of all ranks."""

    fixed_us: float
    read_us: float
    route_us: float
    token_us: float = 0
    least_us: float = 0

    def time(self, routes: np.ndarray, active: np.ndarray, tokens: np.ndarray, power: float) -> np.ndarray:
        """power: 1 adds the reading to the arithmetic. The higher it is, the more the longer one hides the other."""
        work = ((active * self.read_us) ** power + (routes * self.route_us) ** power) ** (1 / power)
        return np.maximum(self.fixed_us + work + tokens * self.token_us, self.least_us)


class Link(NamedTuple):
    """Dispatch and combine together. route_us: for each route that a rank gets."""

    fixed_us: float
    route_us: float


NODE_SIZE = 8
# Decode's kernels read one expert's weights while they multiply by another's.
POWERS = {"prefill": 1.0, "decode": 3.0}


@dataclass(frozen=True)
class Timings:
    """experts: by phase. links: by phase, and then by the number of nodes.

    error: the relative error in a layer's time that nine in ten of the sizes left out of the fit stay within.
    """

    name: str
    memory_gb: float
    error: float
    experts: dict[str, Experts]
    links: dict[str, dict[int, Link]]

    def link(self, phase: str, nodes: int) -> Link:
        """Between the sizes that were measured it is interpolated, and beyond them it is the largest's."""
        sizes, links = zip(*sorted(self.links[phase].items()), strict=True)
        return Link(*(float(np.interp(nodes, sizes, values)) for values in zip(*links, strict=True)))


def to_json(timings: Timings) -> dict[str, Any]:
    experts = {phase: each._asdict() for phase, each in timings.experts.items()}
    links = {phase: {str(n): link._asdict() for n, link in each.items()} for phase, each in timings.links.items()}
    return {"version": 1, **vars(timings), "experts": experts, "links": links}


def from_json(saved: Any) -> Timings:
    try:
        experts = {phase: Experts(**saved["experts"][phase]) for phase in POWERS}
        links = {phase: {int(n): Link(**link) for n, link in saved["links"][phase].items()} for phase in POWERS}
        parts = [*experts.values(), *(link for each in links.values() for link in each.values())]
        numbers = [saved["memory_gb"], saved["error"], *(value for part in parts for value in part)]
        valid = all(0 <= number < np.inf for number in numbers) and all(each.route_us for each in experts.values())
        if saved["version"] == 1 and valid and all(links.values()):
            return Timings(str(saved["name"]), saved["memory_gb"], saved["error"], experts, links)
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise ValueError("it is not a file of `sglang-ep fit-costs`, in a version that we know")


_H100 = Timings(
    name="H100",
    memory_gb=85.5,
    error=0.091,
    experts={
        "prefill": Experts(fixed_us=256, read_us=1.02, route_us=0.0756, token_us=0.00745, least_us=402),
        "decode": Experts(fixed_us=21.4, read_us=16.2, route_us=0.0722),
    },
    links={
        "prefill": {1: Link(83.8, 0.0424), 2: Link(153, 0.0877), 4: Link(215, 0.163), 8: Link(254, 0.573)},
        "decode": {1: Link(26, 0.0842), 2: Link(44.7, 0.233), 4: Link(50.7, 0.351), 8: Link(52.8, 0.406)},
    },
)
# DeepEP was measured on only one node of these.
_H200 = Timings(
    name="H200",
    memory_gb=150.7,
    error=0.122,
    experts={
        "prefill": Experts(fixed_us=219, read_us=1.1, route_us=0.0686, token_us=0.00637, least_us=382),
        "decode": Experts(fixed_us=20.3, read_us=11.6, route_us=0.0686),
    },
    links={
        "prefill": _H100.links["prefill"] | {1: Link(75.7, 0.0434)},
        "decode": _H100.links["decode"] | {1: Link(22.7, 0.0793)},
    },
)
GPUS = {"h100": _H100, "h200": _H200}
