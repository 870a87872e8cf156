"""Prefill throughput of real servers under `--load-balance-method balanced`, on a trace's lengths over 16.

    python -m benchmark.bench_requests TRACE.jsonl.gz cut|pair|padded

cut: two ranks that compute, with no prefix cache, against `total_tokens`.
pair: the same with the trace's shared prefixes, on a prefill and a decode server, against SGLang's default.
padded: eight ranks of a tiny model whose steps are padded to an H100's times, against SGLang's cache-aware router.

One client keeps 8 requests a rank open. The sides take the same blocks of prompts in turn.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmark.estimate_requests import BLOCK, CACHE, CHUNK, CLIENTS_A_RANK, H100, Prompt, read
from devtools.cluster import serve_pair, serve_router
from devtools.server import Server, serve

sys.path.append(str(Path(__file__).parent.parent / "test"))
from support.checkpoints import VOCABULARY, deepseek_v3_config, write_checkpoint

SCALE = 16
BALANCED = ("--load-balance-method", "balanced")
# At a sixteenth of the lengths, its attention weighs about as much as V3's does.
COMPUTING = {"hidden_size": 256, "num_attention_heads": 8, "num_key_value_heads": 8, "kv_lora_rank": 64}
COMPUTING |= {"q_lora_rank": 96, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
COMPUTING |= {"moe_intermediate_size": 128, "num_hidden_layers": 2}
TINY = {"num_attention_heads": 1, "num_key_value_heads": 1, "kv_lora_rank": 8, "num_hidden_layers": 1}


def tokens_of(prompt: Prompt, number: int) -> list[int]:
    """Equal hashes in the trace give equal tokens."""
    length, size = max(prompt.length // SCALE, 1), BLOCK // SCALE
    seeds = [(0, each) for each in prompt.blocks] or [(number + 1, part) for part in range(-(-length // size))]
    return np.concatenate([np.random.default_rng(seed).integers(2, VOCABULARY, size) for seed in seeds])[
        :length
    ].tolist()


def pad_steps(model: str) -> None:
    """`prepare`: each rank's step lasts as its own part would on an H100. The next all-gather waits for the slowest."""
    from sglang.srt.model_executor.model_runner import ModelRunner

    forward, cost = ModelRunner.forward, H100[model]

    def padded(runner, batch, *args, **options):
        started, tokens = time.perf_counter(), SCALE * np.array(batch.global_num_tokens_cpu)
        spans = zip(batch.extend_prefix_lens_cpu or (), batch.extend_seq_lens_cpu or (), strict=True)
        seconds = cost.step(
            sum(cost.own(SCALE * start, SCALE * new) for start, new in spans), tokens.max(), tokens.mean()
        )
        is_prefill = batch.is_extend_in_batch
        output = forward(runner, batch, *args, **options)
        time.sleep(max(started + seconds * is_prefill - time.perf_counter(), 0))
        return output

    ModelRunner.forward = padded


@contextmanager
def side(kind: str, model: Path, ours: bool, ranks: int, times: str) -> Iterator[Server]:
    """Yield what the client talks to."""
    flags = ["--tp", ranks, "--attn-dp-size", ranks, "--moe-a2a-backend", "deepep", "--skip-tokenizer-init"]
    flags += ["--chunked-prefill-size", ranks * CHUNK // SCALE, "--max-total-tokens", CACHE[times] // SCALE]
    flags = [*map(str, flags), "--max-running-requests", str(32 * ranks)]
    if kind == "cut":
        method = BALANCED if ours else ("--load-balance-method", "total_tokens")
        with serve(model, (*flags, "--disable-radix-cache", *method), forked=True) as server:
            yield server
    elif kind == "pair":
        flags += ["--disaggregation-transfer-backend", "mooncake_tcp", *BALANCED * ours]
        with serve_pair(model, flags, flags, forked=True) as pair:
            yield pair.router
    else:
        # The router's thresholds are tightened to suit one node, as in the estimate.
        routing = ("--dp-aware", "--policy", "cache_aware", "--balance-abs-threshold", "8")
        flags += ["--disable-overlap-schedule", *BALANCED * ours]
        with (
            serve(model, flags, forked=True, prepare=partial(pad_steps, times)) as server,
            serve_router(["--worker-urls", server.url, *(("--policy", "round_robin") if ours else routing)]) as router,
        ):
            yield router


def serve_block(server: Server, prompts: list[list[int]], clients: int) -> tuple[float, list[dict]]:
    """Return the requests a second until the last one is sent, after which ranks run dry, and the replies."""
    sent: list[float] = []

    def send(prompt: list[int]) -> dict:
        sent.append(time.perf_counter())
        return server.post("/generate", input_ids=prompt, sampling_params={"temperature": 0, "max_new_tokens": 1})

    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(send, prompts))
    return (len(prompts) - clients) / (max(sent) - min(sent)), replies


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("trace")
    parser.add_argument("kind", choices=("cut", "pair", "padded"))
    parser.add_argument("--model", choices=H100, default="v3", help="whose cache, and under `padded` whose times")
    parser.add_argument("--blocks", type=int, default=3)
    parser.add_argument("--prompts", type=int, default=240, help="in a block")
    args = parser.parse_args()
    ranks, shape = (8, TINY) if args.kind == "padded" else (2, COMPUTING)
    prompts = [tokens_of(each, number) for number, each in enumerate(read(args.trace, args.blocks * args.prompts))]
    ratios = []
    with TemporaryDirectory() as folder, ExitStack() as stack:
        config = deepseek_v3_config(**shape, first_k_dense_replace=0, max_position_embeddings=8192)
        model = write_checkpoint(config, Path(folder))
        sides = {ours: stack.enter_context(side(args.kind, model, ours, ranks, args.model)) for ours in (False, True)}
        for block in range(args.blocks):
            own = prompts[block * args.prompts :][: args.prompts]
            found = {
                ours: serve_block(sides[ours], own, CLIENTS_A_RANK * ranks) for ours in sorted(sides, reverse=block % 2)
            }
            (theirs, their_replies), (ours, our_replies) = found[False], found[True]
            same = sum(a["output_ids"] == b["output_ids"] for a, b in zip(their_replies, our_replies, strict=True))
            cached = [sum(each["meta_info"]["cached_tokens"] for each in found[key][1]) for key in (True, False)]
            ratios.append(ours / theirs)
            print(
                f"Block {block}: {ours:.2f} requests a second against {theirs:.2f}, or {ours / theirs:.3f}x; cached "
                f"{' against '.join(f'{each / sum(map(len, own)):.2f}' for each in cached)}; {same} of {len(own)} same",
                flush=True,
            )
    print(f"{np.exp(np.log(ratios).mean()):.3f}x ({min(ratios):.3f} to {max(ratios):.3f})")


if __name__ == "__main__":
    main()
