"""The gaps between tokens while Granite rebalances, under `incremental` and under SGLang's algorithm.

    python -m benchmark.bench_rebalance

Batches of prompts on one subject after another are streamed from the two-rank server. The outputs are compared with
those of a server that does not rebalance.
"""

import argparse
import itertools
import json
import re
import time
from typing import NamedTuple

import numpy as np
import requests

from devtools.server import DP_ATTENTION, GRANITE, Server, serve

SUBJECTS = {
    "def {}(items):\n    ": ("merge_sort", "flatten", "running_mean", "group_by_key"),
    "Écris un long récit sur {}.\n\n": ("la mer", "un vieux château", "l'hiver à Paris", "une boulangère"),
    "The multiples of {0} are: {0},": ("7", "12", "19", "23"),
    "这是一个关于{}的故事。": ("长城", "春节", "熊猫", "茶"),
}
PLAIN = (*DP_ATTENTION, "--moe-a2a-backend", "deepep")
# Both algorithms end a rebalance with a line that says how long it took.
ENDED = re.compile(r"TP0.*rebalance end.*?([\d.]+) ?s\b.*")


class Run(NamedTuple):
    """gaps: seconds between one request's tokens. during: whether a rebalance was under way in each."""

    outputs: list[list[int]]
    gaps: np.ndarray
    during: np.ndarray
    lines: list[str]


def run(server: Server, new_tokens: int) -> Run:
    outputs, spans, rebalances = [], [], []
    for template, topics in SUBJECTS.items():
        sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
        body = {"text": [template.format(topic) for topic in topics], "sampling_params": sampling, "stream": True}
        tokens, times = {}, []
        with requests.post(f"{server.url}/generate", json=body, stream=True, timeout=900) as response:
            for line in (line for line in response.iter_lines(chunk_size=None) if b"{" in line):
                event = json.loads(line.removeprefix(b"data: "))
                tokens[event["index"]] = event["output_ids"]
                # The first gaps may hold the other requests' prefill.
                if event["index"] == 0 and len(event["output_ids"]) > 2:
                    times.append(time.perf_counter())
                    ended = list(ENDED.finditer(server.log))[len(rebalances) :]
                    rebalances += [(times[-1] - float(match[1]), times[-1], match[0]) for match in ended]
        outputs += [tokens[index] for index in range(len(topics))]
        spans += itertools.pairwise(times)
    starts, ends = np.array(spans).T
    # A line is seen up to a step after it was written, so the gap before counts too.
    slack = np.median(ends - starts)
    during = np.zeros(len(spans), bool)
    for start, end, _ in rebalances:
        during |= (starts <= end) & (ends >= start - slack)
    return Run(outputs, ends - starts, during, [line for *_, line in rebalances])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--new-tokens", type=int, default=100)
    parser.add_argument("--interval", type=int, default=40, help="steps between rebalances")
    args = parser.parse_args()

    eplb = ("--enable-eplb", "--ep-num-redundant-experts", "4", "--eplb-rebalance-num-iterations", str(args.interval))
    reference = None
    for algorithm in (None, "incremental", "deepseek"):
        with serve(args.model, (*PLAIN, *eplb, "--eplb-algorithm", algorithm) if algorithm else PLAIN) as server:
            result = run(server, args.new_tokens)
        reference, median = reference or result, np.median(result.gaps)
        same = sum(ours == theirs for ours, theirs in zip(result.outputs, reference.outputs, strict=True))
        name = algorithm or "no EPLB"
        print(f"{name}: median gap {median * 1e3:.0f} ms; {same} of {len(result.outputs)} outputs unchanged")
        print(f"  longest gap outside a rebalance {result.gaps[~result.during].max() / median:.2f}x the median")
        if result.lines:
            print(f"  longest in {len(result.lines)} rebalances {result.gaps[result.during].max() / median:.2f}x")
            print(*(f"    {line.partition('] ')[2]}" for line in result.lines), sep="\n")


if __name__ == "__main__":
    main()
