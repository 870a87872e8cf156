"""What the start-up check adds to a launch, and the audit to a step, on Granite and two ranks.

    python -m benchmark.bench_audit

Two servers' speeds differ by more than the audit takes. So its calls are timed within one server, beside their steps.
"""

import argparse
import functools
import json
import re
import time
from collections import Counter
from pathlib import Path

import numpy as np

from devtools.server import GRANITE, MOONEP_WITH_EPLB, serve

FLAGS = (*MOONEP_WITH_EPLB, "--eplb-algorithm", "incremental")
CALLS = ("before_step", "slots_filled", "samples", "check_routes", "after_step", "fault")
TIMES = "times.jsonl"


def time_the_audit() -> None:
    """Have each rank write a line for each step that it serves: its phase, its seconds, and the audit's."""
    from sglang_ep.balancing.audit import Audit
    from sglang_ep.runtime import EpRuntime

    step: Counter[str] = Counter()

    def timed(function):
        @functools.wraps(function)
        def call(*args, **options):
            started = time.perf_counter()
            result = function(*args, **options)
            step["audit"] += time.perf_counter() - started
            return result

        return call

    def before_step(runtime, own_tokens, prefill, *args, begin=EpRuntime.before_step):
        step.clear()
        step.update(prefill=prefill, started=time.perf_counter())
        begin(runtime, own_tokens, prefill, *args)

    def stop_on_mismatch(runtime, end=EpRuntime.stop_on_mismatch):
        end(runtime)
        line = json.dumps([step["prefill"], time.perf_counter() - step["started"], step["audit"]])
        with open(TIMES, "a") as file:
            file.write(line + "\n")

    for name in CALLS:
        setattr(Audit, name, timed(getattr(Audit, name)))
    EpRuntime.before_step, EpRuntime.stop_on_mismatch = before_step, stop_on_mismatch


def measure_launch() -> None:
    started = time.perf_counter()
    with serve(GRANITE, FLAGS) as server:
        launch = time.perf_counter() - started
        check = float(re.search(r"start-up check passed in ([\d.]+) s", server.log)[1])
    print(f"The start-up check takes {check:.1f} s of a launch's {launch:.1f} s: {check / launch:.1%}")


def measure_steps(rounds: int) -> None:
    rng = np.random.default_rng(0)
    with serve(GRANITE, FLAGS, forked=True, prepare=time_the_audit) as server:
        Path(server.folder, TIMES).write_text("")
        before = server.state()["sglang_ep"]
        for _ in range(rounds):
            # Each round has other words, so that experts are copied and moved.
            prompts = rng.choice(rng.integers(100, 40000, 200), (8, 128)).tolist()
            server.post("/generate", input_ids=prompts, sampling_params={"max_new_tokens": 32, "ignore_eos": True})
        steps = np.array([json.loads(line) for line in Path(server.folder, TIMES).read_text().splitlines()])
        after = server.state()["sglang_ep"]
    for phase, own in (("Prefill", steps[steps[:, 0] == 1]), ("Decode", steps[steps[:, 0] == 0])):
        whole, audit = own[:, 1:].mean(axis=0) * 1e3
        print(f"{phase}: {audit:.2f} ms of a step's {whole:.0f} ms, or {audit / whole:.2%}, over {len(own) // 2} steps")
    checked = {kind: after["audit"][kind] - before["audit"][kind] for kind in after["audit"]}
    print(f"It checked {checked['experts']:,} experts and {checked['routes']:,} routes, with {after['moves']} moves")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=10, help="of 8 requests each")
    args = parser.parse_args()
    measure_steps(args.rounds)
    # Second, so that nothing is left to compile.
    measure_launch()


if __name__ == "__main__":
    main()
