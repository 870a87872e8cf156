"""Prefill throughput of real servers under `--load-balance-method balanced`, on a trace's lengths over 16.

    python -m benchmark.bench_requests TRACE.jsonl.gz cut|pair|padded|trial

cut: two ranks that compute, with no prefix cache, against `total_tokens`.
pair: the same with the trace's shared prefixes, on a prefill and a decode server, against SGLang's default.
padded: eight ranks of a tiny model whose steps are padded to an H100's times, against SGLang's cache-aware router.
trial: `cut`'s server of ours alone, under `sglang-ep trial`, which should find what `cut` does.

One client keeps 8 requests a rank open on each side. A host's speed drifts, so sides that compute take turns of a few
seconds, and the one that waits is stopped with its queue as it is. Padded sides mostly sleep, and run together.
A reply counts by its prompt's cost on an H100, since prompts differ a hundredfold. The first block is not counted.
"""

import argparse
import functools
import itertools
import json
import mmap
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from scipy import stats

from benchmark.estimate_requests import BLOCK, CACHE, CHUNK, CLIENTS_A_RANK, H100, Prompt, read
from devtools.cluster import serve_pair, serve_router
from devtools.server import ADMIN_KEY, Server, serve
from sglang_ep.requests.cost import StepCost

sys.path.append(str(Path(__file__).parent.parent / "test"))
from support.checkpoints import VOCABULARY, deepseek_v3_config, write_checkpoint

SCALE, WRONG_BY, TURNS_A_BLOCK, PADDED_RANKS, STEPS = 16, 4, 6, 8, "steps.jsonl"
# Padded steps take this many times an H100's, so that the ranks' real work fits into them on two cores.
SLOWED = {"v4-flash": 3, "v3": 1}
BALANCED = ("--load-balance-method", "balanced")
# A server that has been stopped would otherwise close the connections that its router is about to use.
KEEP_ALIVE = {"SGLANG_TIMEOUT_KEEP_ALIVE": "3600"}
# At a sixteenth of the lengths, its attention weighs about as much as V3's does.
COMPUTING = {"hidden_size": 256, "num_attention_heads": 16, "num_key_value_heads": 16, "kv_lora_rank": 64}
COMPUTING |= {"q_lora_rank": 96, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
COMPUTING |= {"moe_intermediate_size": 128, "num_hidden_layers": 2}
TINY = {"num_attention_heads": 1, "num_key_value_heads": 1, "kv_lora_rank": 8, "num_hidden_layers": 1}


def tokens_of(prompt: Prompt, number: int) -> list[int]:
    """Equal hashes in the trace give equal tokens."""
    length, size = max(prompt.length // SCALE, 1), BLOCK // SCALE
    seeds = [(0, each) for each in prompt.blocks] or [(number + 1, part) for part in range(-(-length // size))]
    parts = [np.random.default_rng(seed).integers(2, VOCABULARY, size) for seed in seeds]
    return np.concatenate(parts)[:length].tolist()


def scaled_cost(model: str) -> StepCost:
    """Return an H100's cost, slowed, for tokens that each stand for `SCALE`."""
    return StepCost(*(SLOWED[model] * np.multiply(H100[model], (1, SCALE, SCALE**2, SCALE, SCALE, 1))).tolist())


def pad_steps(model: str) -> None:
    """`prepare`: each rank's step lasts as its own part would on an H100. The next all-gather waits for the slowest.

    A step counts from the end of the one before it, as under the overlap scheduler, which hides the host's time.
    """
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.runtime_context import get_parallel
    from sglang.srt.server_args import ServerArgs

    from sglang_ep.requests.cost import CostFit

    forward, start, cost = ModelRunner.forward, CostFit.__init__, scaled_cost(model)
    # When each rank's last two steps end. The forked ranks share it.
    ends, steps = np.frombuffer(mmap.mmap(-1, 2 * PADDED_RANKS * 8)).reshape(2, -1), itertools.count()

    def padded(runner, batch, *args, **options):
        now, tokens, step = time.monotonic(), np.array(batch.global_num_tokens_cpu), next(steps)
        spans = zip(batch.extend_prefix_lens_cpu or (), batch.extend_seq_lens_cpu or (), strict=True)
        seconds = cost.step(sum(cost.own(*span) for span in spans), tokens.max(), tokens.mean())
        seconds *= batch.is_extend_in_batch
        ends[step % 2, get_parallel().tp_rank] = end = max(ends[1 - step % 2].max() + seconds, now)
        output = forward(runner, batch, *args, **options)
        time.sleep(max(end - time.monotonic(), 0))
        return output

    ModelRunner.forward, resolved = padded, ServerArgs.resolved_dict
    # The router takes the number of ranks from `dp_size`, which this SGLang leaves at 1 under DP attention.
    ServerArgs.resolved_dict = lambda args: (own := resolved(args)) | {"dp_size": own["attn_dp_size"]}
    CostFit.__init__ = lambda fit, _: start(fit, cost._replace(pair=WRONG_BY * cost.pair, least=0))
    note_steps()


def note_steps() -> None:
    """`prepare`: the first rank writes a line for each timed step: the CPU time that we took, and the fitted cost."""
    from sglang_ep.runtime.request_runtime import RequestRuntime

    spent: Counter[str] = Counter()

    def timed(function):
        @functools.wraps(function)
        def call(runtime, *args):
            started, steps = time.thread_time(), runtime.exchange.fit.steps
            result = function(runtime, *args)
            spent["seconds"] += time.thread_time() - started
            if runtime.exchange.fit.steps > steps:
                with open(STEPS, "a") as file:
                    file.write(json.dumps([spent.pop("seconds"), *runtime.exchange.fit.cost]) + "\n")
            return result

        return call

    for name in ("budget", "row", "gathered"):
        setattr(RequestRuntime, name, timed(getattr(RequestRuntime, name)))


@contextmanager
def launch(kind: str, model: Path, ours: bool, ranks: int, times: str) -> Iterator[Sequence[Server]]:
    """Yield a side's servers. The first prefills, and the last takes the requests."""
    flags = ["--tp", ranks, "--attn-dp-size", ranks, "--moe-a2a-backend", "deepep", "--skip-tokenizer-init"]
    flags += ["--chunked-prefill-size", ranks * CHUNK // SCALE, "--max-total-tokens", CACHE[times] // SCALE]
    flags = [*map(str, flags), "--max-running-requests", str(32 * ranks), *BALANCED * ours]
    if kind in ("cut", "trial"):
        flags += ["--disable-radix-cache", f"--{'ep-baseline-' * ours}load-balance-method", "total_tokens"]
        with serve(model, flags, forked=True, prepare=note_steps) as server:
            yield [server]
    elif kind == "pair":
        flags += ["--disaggregation-transfer-backend", "mooncake_tcp"]
        with serve_pair(model, flags, flags, forked=True, prepare=note_steps) as pair:
            yield pair[:3]
    else:
        # The router's threshold is tightened to suit one node, as in the estimate.
        routing = ("--dp-aware", "--policy", "cache_aware", "--balance-abs-threshold", "8")
        routing = ("--policy", "round_robin") if ours else routing
        flags += ["--disable-overlap-schedule"]
        with (
            serve(model, flags, forked=True, prepare=functools.partial(pad_steps, times), env=KEEP_ALIVE) as server,
            serve_router(["--worker-urls", server.url, "--disable-health-check", *routing]) as router,
        ):
            yield [server, router]


class Side:
    """Servers that run only during their turns, and the client's requests to them."""

    def __init__(self, servers: Sequence[Server], prompts: list[list[int]], pool: ThreadPoolExecutor) -> None:
        self.servers, self.seconds, self.replies = servers, [], {}
        self._signal(signal.SIGSTOP)
        self._numbers = {pool.submit(self._send, prompt): number for number, prompt in enumerate(prompts)}
        self._done = as_completed(self._numbers)

    def turn(self, replies: int, stop: bool = True) -> None:
        started = time.perf_counter()
        self._signal(signal.SIGCONT)
        self.replies |= {self._numbers[reply]: reply.result() for reply in itertools.islice(self._done, replies)}
        if stop:
            self._signal(signal.SIGSTOP)
        self.seconds.append(time.perf_counter() - started)

    def speeds(self, cost: StepCost) -> np.ndarray:
        """Return each counted block's work and seconds, [2, blocks]."""
        lengths = np.array([reply["meta_info"]["prompt_tokens"] for reply in self.replies.values()])
        work = cost.own(0, lengths) + (cost.travel + cost.experts) * lengths
        blocks = len(self.seconds) // TURNS_A_BLOCK
        return np.array([np.reshape(each, (blocks, -1)).sum(axis=1)[1:] for each in (work, self.seconds)])

    @property
    def cached(self) -> float:
        counts = [reply["meta_info"] for reply in self.replies.values()]
        return sum(each["cached_tokens"] for each in counts) / sum(each["prompt_tokens"] for each in counts)

    def _send(self, prompt: list[int]) -> dict:
        greedy = {"temperature": 0, "max_new_tokens": 1}
        return self.servers[-1].post("/generate", input_ids=prompt, sampling_params=greedy)

    def _signal(self, number: int) -> None:
        for server in self.servers:
            os.killpg(server.process.pid, number)


def report(theirs: Side, ours: Side, cost: StepCost, padded: bool) -> None:
    before, after = theirs.speeds(cost), ours.speeds(cost)
    ratio = np.divide(*after.sum(axis=1)) / np.divide(*before.sum(axis=1))
    by_block = np.log(np.divide(*after) / np.divide(*before))
    margin = ratio * stats.t.ppf(0.975, len(by_block) - 1) * stats.sem(by_block)
    both = ours.replies.keys() & theirs.replies.keys()
    same = sum(ours.replies[number]["output_ids"] == theirs.replies[number]["output_ids"] for number in both)
    print(f"{ratio:.3f}x ({ratio - margin:.3f} to {ratio + margin:.3f}), with {same} of {len(both)} answers the same")
    for side in (ours, theirs):
        by_rank = np.bincount([reply["meta_info"]["dp_rank"] for reply in side.replies.values()])
        print(f"{len(side.replies) / sum(side.seconds):.2f} requests a second, and by rank {by_rank}")
    print(f"Cached: {ours.cached:.2f} of the tokens, against {theirs.cached:.2f}")

    steps = np.array([json.loads(line) for line in Path(ours.servers[0].folder, STEPS).read_text().splitlines()])[1:]
    spent, step = steps[:, 0].mean(), sum(ours.seconds) / len(steps)
    print(f"We take {spent * 1e6:.0f} us of a step's {step * 1e3:.0f} ms, or {spent / step:.2%}, in {len(steps)} steps")
    if padded and len(fits := [StepCost(*each) for each in steps[200:, 1:]]):
        chunk = CHUNK // SCALE
        for depth in (0, 32_000, 100_000):
            truth, *fitted = (each.step(each.own(depth / SCALE, chunk), chunk, chunk) for each in (cost, *fits))
            span = f"{min(fitted) / truth:.2f} to {max(fitted) / truth:.2f}"
            print(f"A full step {depth:,} tokens deep, as fitted from step 200 on: {span} of the truth")
        pairs = np.array([fit.pair for fit in fits]) / cost.pair
        print(f"A pair's cost: {pairs.min():.2f} to {pairs.max():.2f} of the truth")


def try_live(server: Server, prompts: list[list[int]], clients: int) -> None:
    """Run the command on a server that has so many clients, which go round the prompts."""
    turns, done, greedy = itertools.cycle(prompts), threading.Event(), {"temperature": 0, "max_new_tokens": 1}

    def client() -> None:
        while not done.is_set():
            server.post("/generate", input_ids=next(turns), sampling_params=greedy)

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        subprocess.run([sys.executable, "-m", "sglang_ep.cli", "trial", server.url, "--admin-api-key", ADMIN_KEY])
        done.set()
    for each in running:
        each.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace")
    parser.add_argument("kind", choices=("cut", "pair", "padded", "trial"))
    parser.add_argument("--model", choices=H100, default="v3", help="whose cache, and under `padded` whose times")
    parser.add_argument("--blocks", type=int, default=8, help="that are counted")
    parser.add_argument("--replies", type=int, default=120, help="in a block")
    args = parser.parse_args()
    ranks, shape = (PADDED_RANKS, TINY) if args.kind == "padded" else (2, COMPUTING)
    clients = CLIENTS_A_RANK * ranks
    # Two ranks of a sixteenth of the size would have forgotten a conversation by the time that it came back.
    every = SCALE if args.kind == "pair" else 1
    trace = [prompt for prompt in read(args.trace, sys.maxsize) if hash(tuple(prompt.blocks[:2])) % every == 0]
    if len(trace) < (needed := (args.blocks + 1) * args.replies + clients):
        parser.error(f"the trace gives {len(trace)} requests, and those blocks need {needed}")
    trace = trace[: needed + clients]
    prompts, sides = [tokens_of(prompt, number) for number, prompt in enumerate(trace)], []
    with TemporaryDirectory() as folder, ExitStack() as stack:
        config = deepseek_v3_config(**shape, first_k_dense_replace=0, max_position_embeddings=8192)
        model = write_checkpoint(config, Path(folder))
        if args.kind == "trial":
            return try_live(*stack.enter_context(launch(args.kind, model, True, ranks, args.model)), prompts, clients)
        for ours in (False, True):
            stack.callback((pool := ThreadPoolExecutor(clients)).shutdown, cancel_futures=True)
            sides.append(Side(stack.enter_context(launch(args.kind, model, ours, ranks, args.model)), prompts, pool))
        turns, replies = range((args.blocks + 1) * TURNS_A_BLOCK), args.replies // TURNS_A_BLOCK
        if args.kind == "padded":
            with ThreadPoolExecutor() as together:
                list(together.map(lambda side: [side.turn(replies, stop=False) for _ in turns], sides))
        else:
            for turn in turns:
                for side in sides[:: (-1) ** turn]:
                    side.turn(replies)
        report(*sides, scaled_cost(args.model), args.kind == "padded")


if __name__ == "__main__":
    main()
