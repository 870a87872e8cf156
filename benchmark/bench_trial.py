"""The baseline, the trial, measured costs and the timers, on real CPU servers.

    PYTHONPATH=test python -m benchmark.bench_trial rollout    # each mode's balance, beside SGLang's EPLB
    PYTHONPATH=test python -m benchmark.bench_trial same       # how often a trial of equal sides holds 1.00
    PYTHONPATH=test python -m benchmark.bench_trial links ROUTES.npz ...    # a trial, and then two launches
    PYTHONPATH=test python -m benchmark.bench_trial slow       # one rank 30% slower
    PYTHONPATH=test python -m benchmark.bench_trial cost       # what timing adds to a step

`links` is `bench_links`' setting. The other servers run a small V4 on two ranks, whose hot experts start on the first.
"""

import argparse
import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmark import bench_links
from benchmark.loads import read_requests
from benchmark.throttled import serve_apart
from devtools.forks import preload_sglang
from devtools.ranks import run_ranks
from devtools.server import ADMIN_KEY, DP_ATTENTION, Server, serve
from devtools.traffic import in_the_background
from support.command import result_of
from support.replaying import prompts_of, skewed_routes, slow_down, write_replaying_model
from support.timing_cost import timing_cost

FLAGS = [*DP_ATTENTION, *["--moe-a2a-backend", "deepep", "--skip-tokenizer-init", "--disable-radix-cache"]]
FLAGS += ["--max-total-tokens", "4096", "--enable-dp-lm-head"]
EPLB = ["--enable-eplb", "--ep-num-redundant-experts", "4", "--eplb-rebalance-num-iterations", "40"]
OURS, KEY = [*EPLB, "--eplb-algorithm", "incremental"], ("--admin-api-key", ADMIN_KEY)


def send(server: Server, seed: int, lengths: tuple[int, ...] = (200, 200), new_tokens: int = 1) -> None:
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    server.post("/generate", input_ids=prompts_of(lengths, seed), sampling_params=sampling)


def status(server: Server) -> dict:
    return server.get("/server_info")["sglang_ep"]


def balancedness(server: Server) -> str:
    """Serve for a few intervals, and then measure over a few more, always on the same prompts."""
    totals = []
    for seeds in (range(60), range(1000, 1120)):
        for seed in seeds:
            send(server, seed)
        totals.append(server.state()["balance"]["prefill"])
    mean, served, baseline = (
        totals[1][name] - totals[0][name] for name in ("mean_load", "peak_as_computed", "peak_as_baseline")
    )
    return f"{mean / served:.3f}, and it puts the baseline at {mean / baseline:.3f}"


def rollout(model: str) -> None:
    write_replaying_model(skewed_routes(), model, 64, 64)
    for name, flags in (("The experts in order", []), ("SGLang's EPLB", EPLB)):
        with serve(model, [*FLAGS, *flags, "--enable-expert-distribution-metrics"], forked=True) as server:
            print(f"{name}: {balancedness(server)}")
    with serve(model, [*FLAGS, *OURS, "--ep-mode", "baseline"], forked=True) as server:
        for mode in ("baseline", "on", "baseline"):
            result_of("mode", server.url, mode, *KEY)
            print(f"{mode}: {balancedness(server)}")


def same(model: str, trials: int, seconds: float) -> None:
    """With no replica and no EPLB, `on` has no choice to make."""
    write_replaying_model(skewed_routes(), model, 64, 64)
    held, rng = {"prefill": [], "decode": []}, np.random.default_rng(0)
    with (
        serve(model, [*FLAGS, "--ep-dispatch-algorithm", "balanced"], forked=True) as server,
        in_the_background(lambda seed: send(server, seed, rng.integers(20, 200, rng.integers(1, 5)), 6)),
    ):
        for _ in range(trials):
            result = result_of("trial", server.url, "--seconds", seconds, *KEY)
            for phase, own in held.items():
                if (found := result[phase])["speed_up"]:
                    own.append((found["low"] <= 1 <= found["high"], found["high"] - found["low"], found["speed_up"]))
    for phase, own in held.items():
        holds, widths, speed_ups = np.transpose(own)
        print(
            f"{phase}: {holds.sum():.0f} of {len(holds)} intervals hold 1.00. Their median width is "
            f"{np.median(widths):.3f}, and the mean estimate {speed_ups.mean():.3f}"
        )


def links(model: str, routes: list[Path], seconds: float) -> None:
    requests, ranks = bench_links.replaying(read_requests(routes), model), bench_links.RANKS
    flags = {"static": bench_links.STOCK["static"], "sglang-ep": [*bench_links.CONTENDERS["sglang-ep"]]}
    flags["sglang-ep"] += ["--ep-mode", "baseline"]
    live, held_out = (bench_links.batches_of(own, 256) for own in (requests[::2], requests[1::2]))
    with ExitStack() as stack:
        clusters = {}
        for name, own in flags.items():
            clusters[name] = cluster = stack.enter_context(serve_apart(Path(model), [*bench_links.FLAGS, *own], ranks))
            bench_links.rebalance(cluster, bench_links.batches_of(requests[::2]))
            cluster.run(False)
        free, ours = bench_links.throttle(clusters, batches := list(islice(held_out, 24))), clusters["sglang-ep"]
        ours.run(True)
        with in_the_background(lambda _: bench_links.prefill(ours, next(live))):
            result = result_of("trial", ours.first.url, "--seconds", seconds, "--keep-faster", *KEY)
            while not (now := status(ours.first))["mode_since_step"] or now["moving"]:
                time.sleep(1)
        ours.run(False)
        found = result["prefill"]
        print(f"The trial: {found['speed_up']:.3f}x ({found['low']:.3f} to {found['high']:.3f})", end=" ")
        print(f"from {found['steps']} steps in {result['seconds']:.0f} s. {result['costs']}. {found['time']}")
        bench_links.compare(clusters, batches, free)


@contextmanager
def _running(server: Server) -> Iterator[None]:
    """An idle server still polls, and would take time from another that is measured."""
    os.killpg(server.process.pid, signal.SIGCONT)
    yield
    os.killpg(server.process.pid, signal.SIGSTOP)


def _slow_and_logged() -> None:
    """Prepare a server in which each rank also writes down its MoE layers' times, apart from our own timers."""
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    slow_down(1, 1.3)
    forward = FusedMoE.forward_impl

    def logged(layer: FusedMoE, *args: object, **options: object) -> object:
        started, result = time.perf_counter(), forward(layer, *args, **options)
        with open(f"layers-{layer.moe_ep_rank}.txt", "a") as file:
            print(time.perf_counter() - started, file=file)
        return result

    FusedMoE.forward_impl = logged


def _moe_seconds(server: Server) -> float:
    """Take the times since the last call. The rank that came last to a layer has waited only within it."""
    files = sorted(server.folder.glob("layers-*.txt"))
    times = np.array([np.loadtxt(file) for file in files])
    for file in files:
        file.unlink()
    return float(times.min(axis=0).sum())


def slow(model: str, batches: int) -> None:
    write_replaying_model(skewed_routes(), model, 512, 1024)
    with ExitStack() as stack:
        servers, lengths = {}, (256, 256)
        for speeds in ("measured", "equal"):
            flags = [*FLAGS, *OURS, "--ep-rank-speeds", speeds]
            servers[speeds] = server = stack.enter_context(serve(model, flags, forked=True, prepare=_slow_and_logged))
            with _running(server):
                for seed in range(320):
                    send(server, seed, lengths)
                print(f"{speeds}: {status(server)['costs']}, {status(server)['time']['prefill']}")
                _moe_seconds(server)
        seconds = {name: [] for name in servers}
        for index in range(batches):
            for name in np.roll(list(servers), index):
                with _running(server := servers[name]):
                    send(server, 1000 + index, lengths)
                    time.sleep(0.05)
                    seconds[name].append(_moe_seconds(server))
    ours, equal = map(np.array, seconds.values())
    draws = np.random.default_rng(0).integers(batches, size=(2000, batches))
    low, high = np.percentile(equal[draws].sum(axis=1) / ours[draws].sum(axis=1), [2.5, 97.5])
    print(f"The MoE layers are {equal.sum() / ours.sum():.3f}x as fast ({low:.3f} to {high:.3f})")


def cost() -> None:
    for phase, (timing, layers) in run_ranks(2, timing_cost)[0].items():
        print(f"{phase}: timing takes {timing * 1e6:.0f} us a step, {timing / layers:.2%} of the MoE layers' time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["rollout", "same", "links", "slow", "cost"])
    parser.add_argument("routes", type=Path, nargs="*")
    parser.add_argument("--times", type=int, help="trials of `same`, or batches of `slow`")
    parser.add_argument("--seconds", type=float, help="the most that a trial may take")
    args = parser.parse_args()
    if (args.what == "links") != bool(args.routes):
        parser.error("`links` takes routes, and the others do not")
    preload_sglang()
    with TemporaryDirectory() as model:
        {
            "rollout": lambda: rollout(model),
            "same": lambda: same(model, args.times or 20, args.seconds or 15),
            "links": lambda: links(model, args.routes, args.seconds or 600),
            "slow": lambda: slow(model, args.times or 150),
            "cost": cost,
        }[args.what]()


if __name__ == "__main__":
    main()
