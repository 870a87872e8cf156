"""Estimate a prefill server with DP attention on a trace of requests, step by step, under our policy and SGLang's.

    python -m benchmark.estimate_requests TRACE.jsonl.gz [--model v3] [--ranks 8]

TRACE has a request a line, with `input_length` and any `hash_ids`, one for each 512 tokens, as Mooncake's traces do.
Our policy is told only what a server tells it: the ranks' states a step late, and each step's time with noise.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np

from sglang_ep.check.released import CONFIGS
from sglang_ep.requests.cost import StepCost, first_guess
from sglang_ep.requests.cut import Span
from sglang_ep.simulator.prompts import BLOCK, Prompt, read_prompts
from sglang_ep.simulator.serving import PrefillServer
from sglang_ep.simulator.whole_step import CLIENTS_A_RANK

__all__ = ["BLOCK", "CACHE", "CHUNK", "CLIENTS_A_RANK", "H100", "Prompt", "read"]

# Fitted to SGLang's kernels as timed on H100s, in microseconds a layer, with an assumed 60 ms of launches in a step.
# `--prompts` has a model of its own, which also gives our policy its first guess. This one tells the policy nothing.
H100 = {
    "v4-flash": StepCost(*(43e-6 * each for each in (420, 0.66, 4.5e-6, 0.18, 0.25)), 0.06),
    "v3": StepCost(*(61e-6 * each for each in (1039, 0.44, 8.6e-5, 0.336, 0.585)), 0.06),
}
CACHE = {"v4-flash": 2_000_000, "v3": 400_000}
CHUNK = 4096
METHODS = ("follow_bootstrap_room", "total_tokens", "cache_aware", "balanced")


def step_seconds(cost: StepCost, batches: list[list[Span]]) -> float:
    tokens = [sum(tokens for _, tokens in batch) for batch in batches]
    return cost.step(max(sum(cost.own(*span) for span in batch) for batch in batches), max(tokens), np.mean(tokens))


def server(model: str, ranks: int, method: str) -> PrefillServer:
    seconds = partial(step_seconds, H100[model])
    return PrefillServer(ranks, method, seconds, first_guess(CONFIGS[model], CHUNK), CACHE[model], CHUNK)


def first_token_waits(server: PrefillServer, prompts: list[Prompt], rate: float) -> list[float]:
    """Send so many prompts a second, at random times. Returns each one's time to its first token."""
    arrivals = np.random.default_rng(0).exponential(1 / rate, len(prompts)).cumsum()
    outcome, sent, waits = server.outcome, 0, []
    while len(waits) < len(prompts):
        if len(waits) == sent:
            outcome.seconds = max(outcome.seconds, arrivals[sent])
        while sent < len(prompts) and arrivals[sent] <= outcome.seconds:
            server.receive(sent + 1, prompts[sent])
            sent += 1
        waits += [outcome.seconds - arrivals[key - 1] for key in server.step()]
    return waits


def read(path: str, count: int) -> list[Prompt]:
    return read_prompts(Path(path), count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace")
    parser.add_argument("--model", choices=H100, default="v4-flash")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--requests", type=int, default=4000)
    parser.add_argument("--load", type=float, default=0.8, help="of the best throughput of SGLang's, for the latencies")
    args = parser.parse_args()
    prompts, layout = read(args.trace, args.requests), (args.model, args.ranks)
    full = {method: server(*layout, method).serve(prompts, clients=CLIENTS_A_RANK * args.ranks) for method in METHODS}
    best = max(full[method].throughput for method in METHODS[:-1])
    for method, outcome in full.items():
        waits = first_token_waits(server(*layout, method), prompts, args.load * best)
        cached = outcome.cached / sum(prompt.length for prompt in prompts)
        print(
            f"{method:21} throughput {outcome.throughput / best:.3f}, cached {cached:.2f}; "
            f"first token in {np.mean(waits):.3f} s, p99 {np.quantile(waits, 0.99):.2f} s"
        )


if __name__ == "__main__":
    main()
