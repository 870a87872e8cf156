"""`sglang-ep simulate`"""

from pathlib import Path
from typing import Any

from sglang_ep.balancing.windows import PHASES
from sglang_ep.cli.simulate_text import describe
from sglang_ep.cli.simulating import open_load, simulating
from sglang_ep.cli.terminal import CommandError, Result
from sglang_ep.config import BALANCED
from sglang_ep.simulator.compare import compare
from sglang_ep.simulator.hardware import Hardware
from sglang_ep.simulator.prompts import Prompts, open_prompts
from sglang_ep.simulator.settings import Setup
from sglang_ep.simulator.traffic import Traffic
from sglang_ep.simulator.whole_step import SGLANGS_METHODS, Contender, WholeStep, forecast_result

__all__ = ["describe", "run"]


def run(
    *,
    load: Path,
    score: Path | None,
    dense_layers: int | None,
    experts: int | None,
    step_tokens: int | None,
    max_steps: int | None,
    ranks: list[int] | None,
    prompts: str | None,
    everything: bool,
    **options: Any,
) -> Result:
    source = open_load(load, dense_layers, experts)
    other = open_load(score, dense_layers, experts) if score else None
    hardware = Hardware.choose(source, *map(options.pop, ("model", "gpu", "preset", "mem_fraction")))
    opened = open_prompts(prompts) if prompts else None
    if opened and not (hardware.gpu and hardware.known):
        raise CommandError("--prompts needs a GPU's times and the model's sizes: give --gpu and --model")
    setups = [Setup(hardware, count, scores_rule=everything, **options) for count in ranks or [hardware.usual_ranks()]]
    with simulating() as advance:
        traffic = Traffic(source, other, step_tokens, max_steps)
        result = compare(traffic, setups, advance)
        result["whole_step"] = opened and _whole_step(result, opened, hardware, traffic, options["rebalance_interval"])
    result["notes"] = [*source.notes, *(other.notes if other else ()), *result["notes"]]
    return {"load": source.summary(), "score": other and other.summary(), "all": everything, **result}


def _whole_step(result: Result, prompts: Prompts, hardware: Hardware, traffic: Traffic, interval: int) -> Result:
    """With no launch to go by, the first comparison is with SGLang's defaults, which have no EPLB."""
    phases = []
    for layout in result["layouts"]:
        advice, ranks, unbalanced = layout["advice"], layout["ranks"], layout["sweep"][0]
        rows = unbalanced, advice["baseline"] or unbalanced, advice["setting"] or unbalanced
        for phase in (phase for phase in PHASES if phase in layout["phase"] and advice["fits"]):
            methods = SGLANGS_METHODS[phase][0], "", BALANCED
            sides = (
                Contender.of(*own, layout, bool(result["batch_overlap"]), interval)
                for own in zip(methods, rows, strict=True)
            )
            server = WholeStep(hardware, phase, ranks, layout["nodes"], ranks, traffic.tokens_a_rank[phase])
            phases.append(server.compare(prompts, *sides))
    return forecast_result(prompts, hardware, "SGLang's default", True, phases)
