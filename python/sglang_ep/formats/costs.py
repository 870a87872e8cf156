"""What a recording keeps of its server: its launch, and the costs that it had measured."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from sglang_ep.formats.arrays import as_array

# The order of `RecordedCosts.figures`.
FIGURES = ("prefill_route_us", "decode_route_us", "crossing", "move")
_COST_KEYS = ("measured_costs", "measured_slowness", "measured_nodes")
LAUNCH_KEY = "launch_json"
KEYS = (*_COST_KEYS, LAUNCH_KEY)
_LARGEST, _LINE = 2**30, 256


class RecordedLaunch(NamedTuple):
    """model: the last part of its path. config: its config.json, if `record` found that.

    phase: None for a server that does both. ranks, nodes: that the experts are spread over.
    prefills: how many of the recorded steps were prefill's, if the server counted them.
    """

    model: str
    config: dict[str, Any] | None
    phase: str | None
    on_cpu: bool
    ranks: int
    nodes: int
    prefills: int | None = None

    def arrays(self) -> dict[str, np.ndarray]:
        """Give the bytes of JSON text, since a load's formats hold only arrays, and none with long rows."""
        text = json.dumps(self._asdict()).encode()
        return {LAUNCH_KEY: np.array(list(text + b" " * (-len(text) % _LINE)), np.uint8).reshape(-1, 1, _LINE)}

    @classmethod
    def read(cls, content: Mapping[str, object]) -> "RecordedLaunch | None":
        if LAUNCH_KEY not in content:
            return None
        text = as_array(content[LAUNCH_KEY], f"`{LAUNCH_KEY}`").astype(np.uint8).tobytes()
        try:
            saved = json.loads(text)
            launch = cls(*(saved[name] for name in cls._fields))
        except (KeyError, TypeError, ValueError):
            raise ValueError(f"`{LAUNCH_KEY}` is not as `sglang-ep record` writes it") from None
        counted = all(isinstance(count, int) and count > 0 for count in (launch.ranks, launch.nodes))
        counted &= launch.prefills is None or (isinstance(launch.prefills, int) and launch.prefills >= 0)
        if not (counted and isinstance(launch.config, dict | None) and launch.phase in ("prefill", "decode", None)):
            raise ValueError(f"`{LAUNCH_KEY}` has no valid config, phase, ranks, nodes and prefills")
        return launch


class RecordedCosts(NamedTuple):
    """figures: [4], 0 for one that was not sure. slowness: [ranks]. nodes: those that the ranks spanned."""

    figures: np.ndarray
    slowness: np.ndarray
    nodes: int

    def arrays(self) -> dict[str, np.ndarray]:
        return dict(zip(_COST_KEYS, (self.figures, self.slowness, np.array([self.nodes])), strict=True))

    @classmethod
    def read(cls, content: Mapping[str, object]) -> "RecordedCosts | None":
        if not (present := [key for key in _COST_KEYS if key in content]):
            return None
        if missing := [key for key in _COST_KEYS if key not in content]:
            raise ValueError(f"it has `{present[0]}`, but no `{missing[0]}`")
        figures, slowness, nodes = (as_array(content[key], f"`{key}`").astype(np.float64) for key in _COST_KEYS)
        if figures.shape != (len(FIGURES),) or not ((figures == 0) | ((figures > 1e-6) & (figures < _LARGEST))).all():
            raise ValueError(f"`{_COST_KEYS[0]}` must have {len(FIGURES)} finite numbers of 0 or more")
        if slowness.ndim != 1 or not slowness.size or not ((slowness > 0) & (slowness < _LARGEST)).all():
            raise ValueError(f"`{_COST_KEYS[1]}` must have a finite number above 0 for each rank")
        if nodes.size != 1 or nodes.item() not in range(1, len(slowness) + 1) or len(slowness) % nodes.item():
            raise ValueError(f"`{_COST_KEYS[2]}` must be one number that divides the {len(slowness)} ranks")
        return cls(figures, slowness, int(nodes.item()))
