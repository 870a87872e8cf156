"""Forecast a server's tokens a second, with its attention, its requests' balancing and its experts' together."""

from dataclasses import dataclass
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from sglang_ep.balancing.windows import DECODE, PREFILL
from sglang_ep.config import BALANCED
from sglang_ep.planning.cost.model import sglang_stall_seconds
from sglang_ep.requests.cost import StepCost
from sglang_ep.requests.cut import Span
from sglang_ep.simulator.advice import OVERLAPPED_TIME, PLAIN_TIME
from sglang_ep.simulator.hardware import Hardware
from sglang_ep.simulator.prompts import Prompt, Prompts
from sglang_ep.simulator.serving import CACHE_AWARE, DecodeServer, Outcome, PrefillServer
from sglang_ep.simulator.settings import Result, Setting

# What SGLang offers for choosing a rank, with its default first.
SGLANGS_METHODS = {
    PREFILL: ("follow_bootstrap_room", "total_tokens", CACHE_AWARE),
    DECODE: ("round_robin", "total_requests", "total_tokens"),
}
# The requests that are open on each rank of a prefill server, and the part of a decode server's batch that is.
CLIENTS_A_RANK, _DECODE_LOAD = 8, 0.8
# Not measured: no prefill step is quicker than its kernel launches.
_LAUNCH_SECONDS = 0.06
# Each client sends at least so many requests. More are served while they take no more than about so many steps.
_LEAST_TURNS, _USUAL_STEPS = 6, 2000


class Contender(NamedTuple):
    """One way to launch a server. method: for choosing a rank. kv_tokens: a rank's cache; None if it is not known.

    moe: its MoE layers' time over that with even routes. interval: the steps between SGLang's rebalances, if any.
    """

    method: str
    setting: Setting
    kv_tokens: int | None
    moe: float = 1
    interval: int | None = None

    @classmethod
    def of(cls, method: str, row: Result, layout: Result, overlaps: bool, interval: int | None) -> "Contender":
        """Take it from a row of one of `simulate`'s layouts. A rebalance of SGLang's is counted apart, as a stall."""
        interval = interval if row["method"] == "eplb" else None
        moving_ms = row["estimated_ms_per_rebalance"] / interval if interval else 0
        moe = (row[OVERLAPPED_TIME if overlaps else PLAIN_TIME] - moving_ms) / layout["even_ms_per_step"]
        return cls(method, Setting.of_row(row), row["kv_tokens_per_rank"], moe, interval)


@dataclass(frozen=True)
class WholeStep:
    """A server in one phase. gpus: that the experts are spread over. dp_ranks: that each have requests of their own.

    batch: the most tokens of a DP rank in a prefill step, or requests in a decode step.
    """

    hardware: Hardware
    phase: str
    gpus: int
    nodes: int
    dp_ranks: int
    batch: int

    def compare(self, prompts: Prompts, launch: Contender, best: Contender, ours: Contender) -> Result:
        """best: SGLang's best balancing of the experts, which is tried with each of its methods for the requests."""
        theirs = [best._replace(method=method) for method in SGLANGS_METHODS[self.phase][1:]]
        if launch.setting.plain and launch.method != BALANCED:
            theirs.append(launch)
        served = {side: self._serve(prompts.requests, side) for side in {launch, ours, *theirs}}
        seconds = {side: outcome.seconds + self._stalled(side, outcome) for side, outcome in served.items()}
        speeds = {side: outcome.tokens / seconds[side] for side, outcome in served.items()}
        sides = {"launch": launch, "best": max(theirs, key=speeds.__getitem__), "ours": ours}
        return {
            "phase": self.phase,
            "ranks": self.gpus,
            "tokens_per_second": {name: speeds[side] for name, side in sides.items()},
            "load_balance_method": {name: side.method for name, side in sides.items()},
            "kv_tokens_per_rank": {name: side.kv_tokens for name, side in sides.items()},
            "over_launch": speeds[ours] / speeds[launch],
            "over_best": speeds[ours] / speeds[sides["best"]],
            "launch_stall_seconds_an_hour": 3600 * self._stalled(launch, served[launch]) / seconds[launch],
        }

    def _stalled(self, side: Contender, outcome: Outcome) -> float:
        stall = sglang_stall_seconds(self.hardware.model, self.gpus, self.nodes, side.setting.redundant)
        return outcome.steps / side.interval * stall if side.interval else 0.0

    def _serve(self, prompts: list[Prompt], side: Contender) -> Outcome:
        capacity, (token, pair) = max(side.kv_tokens or 0, 1), self.hardware.sizes
        length, output = np.mean([(each.length, each.output) for each in prompts], axis=0)
        if self.phase == DECODE:
            clients = max(round(self.dp_ranks * _DECODE_LOAD * min(self.batch, capacity / (length + output))), 1)
            layout = self.dp_ranks, side.method, _Clock(self, side).decode, StepCost(0, token, pair, 0, 0)
            return DecodeServer(*layout, capacity, self.batch).serve(_enough(prompts, clients, 0), clients=clients)
        # Short prompts need more clients to fill the batches.
        clients, clock = self.dp_ranks * max(CLIENTS_A_RANK, round(2 * self.batch / length)), _Clock(self, side)
        server = PrefillServer(self.dp_ranks, side.method, clock.prefill, clock.as_step_cost(), capacity, self.batch)
        usual = int(_USUAL_STEPS * self.dp_ranks * self.batch / length)
        return server.serve(_enough(prompts, clients, usual), clients=clients)


class _Clock:
    """Gives a step's seconds. Every layer waits for the slowest rank's own work, and then runs its experts."""

    def __init__(self, server: WholeStep, side: Contender) -> None:
        hardware, self._server, self._moe = server.hardware, server, side.moe
        self._costs, self._attention = hardware.costs(server.phase, server.nodes), hardware.attention(server.phase)
        self._dense_us = hardware.dense_us(server.phase, 0)
        self._a_dense_token_us = hardware.dense_us(server.phase, 1) - self._dense_us
        # The GPUs of a DP rank divide its heads, and then its tokens.
        self._sharing = server.gpus / server.dp_ranks

    def prefill(self, batches: list[list[Span]]) -> float:
        work = [sum(self._attention.of_request(*span) for span in batch) for batch in batches]
        deepest = [max(batch, default=(0, 0))[0] for batch in batches]
        tokens = [sum(tokens for _, tokens in batch) for batch in batches]
        return max(self._seconds(*map(np.array, (work, deepest, tokens))), _LAUNCH_SECONDS)

    def decode(self, requests: np.ndarray, tokens: np.ndarray) -> float:
        context = tokens / np.maximum(requests, 1)
        return self._seconds(requests * self._attention.of_request(context, 1), context, requests)

    def as_step_cost(self) -> StepCost:
        """Give our policy a first guess, as a server would have after its first steps."""
        model, costs, attention, a_gpu = self._server.hardware.model, self._costs, self._attention, 1e-6 / self._sharing
        own = np.multiply((attention.token_us + self._a_dense_token_us, attention.pair_us), model.layers * a_gpu)
        moe = np.multiply((costs.rank_link_us + 1e-9, costs.route_us), model.moe_layers * model.top_k * a_gpu)
        return StepCost(self._seconds(*np.zeros((3, 1))), *own.tolist(), *moe.tolist())

    def _seconds(self, work_us: np.ndarray, deepest: np.ndarray, tokens: np.ndarray) -> float:
        """Each is [DP ranks]."""
        model, costs, tokens = self._server.hardware.model, self._costs, tokens / self._sharing
        own = (
            self._attention.of_batch(work_us / self._sharing, deepest)
            + self._dense_us
            + self._a_dense_token_us * tokens
        )
        mean, most = (np.full(self._server.gpus, each * model.top_k) for each in (tokens.mean(), tokens.max()))
        placed = model.experts / self._server.gpus
        moe = costs.rank_time(mean, placed * -np.expm1(-mean / placed)).max() + costs.link_time(most)
        return float(model.layers * own.max() + model.moe_layers * self._moe * moe) / 1e6


def _enough(prompts: list[Prompt], clients: int, usual: int) -> list[Prompt]:
    """Take the usual number, or as many as the clients need. One that is taken again has no prefix to share."""
    count = max(min(usual, len(prompts)), _LEAST_TURNS * clients)
    return [
        *prompts[:count],
        *islice(cycle(each._replace(blocks=[]) for each in prompts), max(count - len(prompts), 0)),
    ]


def forecast_result(prompts: Prompts, hardware: Hardware, launch: str, has_load: bool, phases: list[Result]) -> Result:
    """launch: what to call the side that the gain is over first. phases: from `WholeStep.compare`."""
    return {
        "prompts": prompts.source,
        "longest_prompt": max(prompt.length for prompt in prompts.requests),
        "model": hardware.model.name,
        "gpu": hardware.gpu_name,
        "launch": launch,
        "counts_experts": has_load,
        "phases": phases,
    }
