"""Bytes between ranks, prefill throughput over throttled links, and moves, on real servers beside SGLang's EPLB.

    PYTHONPATH=test python -m benchmark.bench_links ROUTES.npz [MORE.npz ...] --then OTHER.npz
    PYTHONPATH=test python -m benchmark.bench_links --granite GSM8K_JSONL

With routes, a small V4 replays them: all its layers route by hash, and token t has the routes of the traces' token t.
Each server rebalances on half of the requests, and is measured on the others. The links are then throttled until they
take 60% of a step under SGLang's EPLB, as of a layer on 32 H100s, and the servers take each batch in turn.
"""

import argparse
import json
import time
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmark.loads import read_requests
from benchmark.throttled import Cluster, serve_apart
from devtools.forks import preload_sglang
from devtools.server import GRANITE
from sglang_ep.planning.loads import arrivals
from support.replaying import write_replaying_model

RANKS, REPLICAS, INTERVAL, LINKS_SHARE = 4, 8, 96, 0.6
FLAGS = f"""--moe-a2a-backend deepep --deepep-mode normal --ep-num-redundant-experts {REPLICAS} --enable-eplb
--eplb-rebalance-num-iterations {INTERVAL} --eplb-save-placement live.json --enable-dp-lm-head --skip-tokenizer-init
--disable-radix-cache --disable-overlap-schedule --max-total-tokens 4096 --watchdog-timeout 3600""".split()
STOCK = {name: ["--eplb-algorithm", "deepseek", "--ep-dispatch-algorithm", name] for name in ("static", "dynamic")}
CONTENDERS = STOCK | {"sglang-ep": ["--eplb-algorithm", "incremental"]}
Batches = Iterator[list[list[int]]]


def replaying(requests: list[np.ndarray], folder: str) -> list[np.ndarray]:
    """Write a model that replays a few layers of these requests' routes, and return each request's token ids."""
    write_replaying_model(routes := np.concatenate(requests)[:, 3::6], folder)
    return np.split(np.arange(len(routes)), np.cumsum([len(own) for own in requests])[:-1])


def batches_of(requests: list[np.ndarray], length: int = 64) -> Batches:
    """Cut the requests' tokens into prompts of this length, one for each rank, without end."""
    stream = cycle(
        np.concatenate([requests[at] for at in np.random.default_rng(0).permutation(len(requests))]).tolist()
    )
    while True:
        yield [list(islice(stream, length)) for _ in range(RANKS)]


def prefill(cluster: Cluster, prompts: list[list[int]]) -> list[list[int]]:
    replies = cluster.first.post(
        "/generate", input_ids=prompts, sampling_params={"temperature": 0, "max_new_tokens": 1}
    )
    return [reply["output_ids"] for reply in replies]


def rebalances(cluster: Cluster) -> int:
    return sum(map(cluster.first.log.count, ("rebalance end", "rebalance skipped")))


def rebalance(cluster: Cluster, batches: Batches) -> int:
    """Serve until the next rebalance has ended or is skipped, and return its moves."""

    def placement() -> np.ndarray:
        # The file is written on another thread.
        time.sleep(1)
        return np.array(json.loads((cluster.first.folder / "live.json").read_text())["physical_to_logical_map"])

    done, before = rebalances(cluster), placement()
    while rebalances(cluster) == done:
        prefill(cluster, next(batches))
    return int(arrivals(before, placement(), RANKS).sum())


def measure(clusters: dict[str, Cluster], batches: list[list[list[int]]]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return each server's seconds for each batch, and its bytes over each link."""
    seconds, carried = {name: [] for name in clusters}, dict.fromkeys(clusters, 0)
    for index, prompts in enumerate(batches):
        answers = []
        for name in np.roll(list(clusters), index):
            before = (cluster := clusters[name]).carried()
            cluster.run(True)
            start = time.perf_counter()
            answers.append(prefill(cluster, prompts))
            seconds[name].append(time.perf_counter() - start)
            cluster.run(False)
            carried[name] += cluster.carried() - before
        if any(own != answers[0] for own in answers):
            print(f"The servers' answers differ in batch {index}")
    return {name: (np.array(seconds[name]), carried[name]) for name in clusters}


def throttle(clusters: dict[str, Cluster], batches: list[list[list[int]]]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Set the links' rate for their share of SGLang's step. Returns what `measure` had found before."""
    free = measure(clusters, batches[:8])
    best = min(STOCK.keys() & clusters, key=lambda name: free[name][1].max())
    wanted = free[best][0].mean() * LINKS_SHARE / (1 - LINKS_SHARE)
    # No link is busy all the time, so the rate that the bytes suggest is corrected by a trial.
    clusters[best].throttle(rate := free[best][1].max() / len(batches[:8]) / wanted)
    rate *= (measure({best: clusters[best]}, batches[:8])[best][0].mean() - free[best][0].mean()) / wanted
    for cluster in clusters.values():
        cluster.throttle(rate)
    print(f"The links are throttled to {rate / 1e6:.1f} MB/s")
    return free


def compare(clusters: dict[str, Cluster], batches: list[list[list[int]]], free: dict[str, tuple]) -> None:
    slow = measure(clusters, batches)
    ours, ours_carried = slow["sglang-ep"]
    draws = np.random.default_rng(0).integers(len(ours), size=(2000, len(ours)))
    for name in sorted(STOCK.keys() & clusters):
        (theirs, carried), unthrottled = slow[name], free[name][0].mean()
        low, high = np.percentile(theirs[draws].sum(axis=1) / ours[draws].sum(axis=1), [2.5, 97.5])
        print(
            f"Over SGLang's EPLB with {name} dispatch, where the links take {1 - unthrottled / theirs.mean():.0%}: "
            f"bytes {ours_carried.sum() / carried.sum():.3f}, on the busiest link "
            f"{ours_carried.max() / carried.max():.3f}; throughput {theirs.sum() / ours.sum():.3f}x "
            f"({low:.3f} to {high:.3f}), and unthrottled {unthrottled / free['sglang-ep'][0].mean():.3f}x"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("routes", type=Path, nargs="*", help="each with `topk_ids` and `seq_lens`")
    parser.add_argument("--then", type=Path, nargs="+", default=[], help="the routes that the traffic changes to")
    parser.add_argument("--granite", type=Path, help="serve these problems with Granite's first 4 layers instead")
    parser.add_argument("--batches", type=int, default=24)
    args = parser.parse_args()
    if bool(args.routes) == bool(args.granite) or (args.granite and args.then):
        parser.error("give either routes or --granite")
    preload_sglang()

    with TemporaryDirectory() as model, ExitStack() as stack:
        if args.granite:
            AutoModelForCausalLM.from_pretrained(GRANITE, num_hidden_layers=4).save_pretrained(model)
            problems = map(json.loads, args.granite.read_text().splitlines())
            texts = [f"{problem['question']}\n{problem['answer']}" for problem in problems]
            requests, later = AutoTokenizer.from_pretrained(GRANITE)(texts)["input_ids"], []
        else:
            first = read_requests(args.routes)
            numbers = replaying(first + read_requests(args.then), model)
            requests, later = numbers[: len(first)], numbers[len(first) :]
        clusters, moves = {}, {}
        for name, flags in CONTENDERS.items():
            clusters[name] = cluster = stack.enter_context(serve_apart(Path(model), [*FLAGS, *flags], RANKS))
            moves[name] = [rebalance(cluster, batches_of(requests[::2]))]
            cluster.run(False)
        held_out = list(islice(batches_of(requests[1::2], 512), args.batches))
        compare(clusters, held_out, throttle(clusters, held_out))
        if any(rebalances(cluster) > 1 for cluster in clusters.values()):
            raise SystemExit("A rebalance came during the measurement: give fewer --batches")
        for name, cluster in clusters.items() if later else ():
            cluster.throttle(1e9)
            cluster.run(True)
            moves[name] += [rebalance(cluster, batches_of(own)) for own in (requests[1::2], later)]
            cluster.run(False)
            print(f"{name}: moves at first, on the same traffic, and after its change: {moves[name]}")


if __name__ == "__main__":
    main()
