"""Keep a two-rank server busy through rebalances, weight updates, trials and changes of mode.

Then check its errors, its audit, its memory and every greedy token.

    python -m benchmark.soak

The model is the tests' small random DeepSeek-V4, in float32. The exit status is 1 if any check fails.
"""

import argparse
import itertools
import json
import random
import shlex
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import requests
import torch

from devtools.reference import NEAR_TIE, Reference
from devtools.server import DP_ATTENTION, Server, serve
from sglang_ep.config import BASELINE, MODE_NUMBERS, OFF, ON

sys.path.append(str(Path(__file__).parent.parent / "test"))
from support.checkpoints import VOCABULARY, deepseek_v4_config, write_checkpoint

FLAGS = shlex.split(
    "--moe-a2a-backend moonep --moonep-copy-cost 0 --enable-eplb --eplb-algorithm incremental --eplb-move-cost 0 "
    "--ep-num-redundant-experts 4 --eplb-rebalance-num-iterations 8 --eplb-max-moves-per-step 4 "
    "--chunked-prefill-size 512 --max-total-tokens 32768 --skip-tokenizer-init"
)
KINDS = {"short": 40, "long": 10, "shared prefix": 15, "streamed": 15, "sampled": 10, "aborted": 10}
# The prompts' tokens come from a few ids, which change this often, so that the load drifts.
REQUESTS_A_SUBJECT, IDS_A_SUBJECT = 50, 24
MOST_GROWTH = 0.01
SECONDS_AN_ACTION = 4


class Request(NamedTuple):
    number: int
    kind: str
    prompt: list[int]
    new_tokens: int


class Outcome(NamedTuple):
    tokens: list[int]
    error: str | None = None


def mixed_requests(count: int, seed: int) -> list[Request]:
    chance, made = random.Random(seed), []
    for number in range(count):
        if number % REQUESTS_A_SUBJECT == 0:
            ids = chance.sample(range(2, VOCABULARY), IDS_A_SUBJECT)
            prefix = chance.choices(ids, k=270)
        (kind,) = chance.choices(list(KINDS), list(KINDS.values()))
        prompt = chance.choices(ids, k=chance.randint(257, 700) if kind == "long" else chance.randint(1, 100))
        new_tokens = 600 if kind == "aborted" else chance.randint(1, 64)
        made.append(Request(number, kind, prefix + prompt if kind == "shared prefix" else prompt, new_tokens))
    return made


def send(server: Server, request: Request) -> Outcome:
    aborted, name = request.kind == "aborted", f"soak {request.number}."
    sampling = {"temperature": int(request.kind == "sampled"), "max_new_tokens": request.new_tokens, "ignore_eos": True}
    body = {"input_ids": request.prompt, "sampling_params": sampling, "rid": name}
    try:
        if aborted or request.kind == "streamed":
            with requests.post(f"{server.url}/generate", json=body | {"stream": True}, stream=True, timeout=900) as sse:
                for index, line in enumerate(line for line in sse.iter_lines(chunk_size=None) if b"{" in line):
                    reply = json.loads(line.removeprefix(b"data: "))
                    if aborted and index == request.number % 8:
                        server.post("/abort_request", rid=name)
        else:
            reply = server.post("/generate", **body)
        tokens, ending = reply["output_ids"], reply["meta_info"]["finish_reason"]["type"]
    except Exception as error:
        return Outcome([], repr(error))
    whole = ending == "abort" if aborted else len(tokens) == request.new_tokens
    return Outcome(tokens, None if whole else f"ended by {ending} after {len(tokens)} tokens")


def soak(server: Server, batch: list[Request], parallel: int) -> tuple[list[Outcome], np.ndarray]:
    """Also returns the resident bytes of all the server's processes, mapped files aside, after each request."""
    processes, outcomes, memory = server.processes(), [], []
    with ThreadPoolExecutor(parallel) as pool:
        for outcome in pool.map(lambda request: send(server, request), batch):
            outcomes.append(outcome)
            sizes = [process.memory_info() for process in processes if process.is_running()]
            memory.append(sum(size.rss - size.shared for size in sizes))
    return outcomes, np.array(memory)


def operate(server: Server, model: Path, done: threading.Event) -> Counter[str]:
    """Do in turn what an operator or a trainer might, until `done` is set. Returns how often each was done."""

    def update() -> None:
        # With the same checkpoint, so that the requests that are running keep their answers.
        server.post("/pause_generation", mode="in_place")
        assert server.post("/update_weights_from_disk", model_path=str(model), flush_cache=False)["success"]
        server.post("/continue_generation")

    def set_state(**state: int) -> None:
        assert all(server.post("/set_internal_state", server_args=state))

    modes = [("mode changes", partial(set_state, ep_mode=MODE_NUMBERS[mode])) for mode in (BASELINE, ON, OFF, ON)]
    actions, counts = [("updates", update), *modes[:2], ("trials", partial(set_state, ep_trial=60))], Counter[str]()
    for kind, action in itertools.cycle([*actions, ("updates", update), *modes[2:]]):
        if done.wait(SECONDS_AN_ACTION):
            break
        action()
        counts[kind] += 1
    return counts


def report(passed: bool, text: str) -> bool:
    print(f"{'ok    ' if passed else 'FAILED'} {text}", flush=True)
    return passed


def check_tokens(model: Path, batch: list[Request], outcomes: list[Outcome]) -> bool:
    # The model is too small to gain from threads.
    torch.set_num_threads(1)
    reference = Reference(model)
    greedy = [pair for pair in zip(batch, outcomes, strict=True) if pair[0].kind != "sampled" and pair[1].tokens]
    differing = unexplained = 0
    for request, (tokens, _) in greedy:
        shortfalls = reference.shortfalls(request.prompt, tokens)
        differing += int(shortfalls.count_nonzero())
        if shortfalls.max() > NEAR_TIE:
            tie = reference.deciding_tie(request.prompt, tokens)
            unexplained += tie is None
            cause = f"decided by {tie}" if tie else f"and no tie decides it: {tokens}"
            print(f"       request {request.number} has a token {shortfalls.max():.1e} below the likeliest, {cause}")
    return report(
        not unexplained,
        f"{differing} of {sum(len(outcome.tokens) for _, outcome in greedy)} greedy tokens differ from transformers'; "
        f"{unexplained} of {len(greedy)} replies beyond a near-tie",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--parallel", type=int, default=32)
    parser.add_argument("--rebalances", type=int, default=100, help="the fewest that pass")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.requests < 4 or args.parallel < 1:
        parser.error("--requests must be 4 or more, and --parallel 1 or more")

    batch = mixed_requests(args.requests, args.seed)
    with TemporaryDirectory() as folder:
        model = write_checkpoint(deepseek_v4_config(), Path(folder), args.seed)
        with serve(model, (*DP_ATTENTION, *FLAGS)) as server:
            started = time.perf_counter()
            with ThreadPoolExecutor(1) as operator:
                operating = operator.submit(operate, server, model, done := threading.Event())
                try:
                    outcomes, memory = soak(server, batch, args.parallel)
                finally:
                    done.set()
            print(f"{dict(Counter(request.kind for request in batch))} in {time.perf_counter() - started:.0f} s")
            errors = [outcome.error for outcome in outcomes if outcome.error]
            tracebacks, rebalances = server.log.count("Traceback"), server.log.count("EPLB rebalance end")
            copies = 0 if errors else server.moonep_totals()["copies"]
            alarms, audit = server.log.count("audit stops"), None if errors else server.state()["sglang_ep"]["audit"]
            actions = {} if errors else dict(operating.result())
        # The first quarter is the warm-up, in which buffers reach their largest size.
        peaks = [quarter.max() / 2**20 for quarter in np.array_split(memory, 4)]
        growth = peaks[-1] / peaks[1] - 1
        checks = [
            report(not errors and not tracebacks, f"{len(errors)} errors, {tracebacks} tracebacks {errors[:1] or ''}"),
            report(rebalances >= args.rebalances, f"{rebalances} rebalances, and {copies} copies into prefetch slots"),
            report(not alarms and len(actions) == 3, f"{alarms} alarms from the audit of {audit}, with {actions}"),
            report(
                growth <= MOST_GROWTH,
                f"peak memory by quarter {', '.join(f'{peak:.0f}' for peak in peaks)} MiB: {growth:+.2%} after the 2nd",
            ),
            check_tokens(model, batch, outcomes),
        ]
    sys.exit(not all(checks))


if __name__ == "__main__":
    main()
