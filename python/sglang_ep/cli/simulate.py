"""`sglang-ep simulate`"""

from pathlib import Path
from typing import Any

from sglang_ep.cli.loads import open_load
from sglang_ep.cli.simulate_text import describe
from sglang_ep.cli.simulating import simulating
from sglang_ep.cli.terminal import Result
from sglang_ep.simulator.compare import compare
from sglang_ep.simulator.hardware import Hardware
from sglang_ep.simulator.sweep import Limits
from sglang_ep.simulator.traffic import Traffic

__all__ = ["describe", "run"]


def run(
    *,
    load: Path,
    score: Path | None,
    dense_layers: int | None,
    experts: int | None,
    step_tokens: int | None,
    max_steps: int | None,
    redundant: int | None,
    prefetch_slots: int | None,
    eplb_dispatch: str | None,
    everything: bool,
    **options: Any,
) -> Result:
    source = open_load(load, dense_layers, experts)
    other = open_load(score, dense_layers, experts) if score else None
    hardware = Hardware.choose(source, *map(options.pop, ("model", "gpu", "preset", "mem_fraction")))
    limits = Limits(redundant, prefetch_slots, eplb_dispatch, rule=everything)
    with simulating() as advance:
        traffic = Traffic(source, other, step_tokens, max_steps)
        result = compare(source, traffic, hardware, advance, limits=limits, **options)
    result["notes"] = [*source.notes, *(other.notes if other else ()), *result["notes"]]
    return {"load": source.summary(), "score": other and other.summary(), "all": everything, **result}
