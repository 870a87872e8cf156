"""Tokens a second on Granite: the tuned two-rank server, beside SGLang's torch fallbacks and transformers.

    python -m benchmark.bench_serving GSM8K_JSONL [--against CHECKOUT]

All three get the same chat prompts at once, decode greedily in float32, and have all the cores. Prefill is timed.
With --against, the contender is instead another checkout of sglang-ep. Two checkouts differ by less than the host's
speed drifts, so both servers stay up and take each batch in turn. To fit, they serve only the model's first --layers.
"""

import argparse
import json
import os
import signal
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from devtools.server import GRANITE, MOONEP_WITH_EPLB, Server, serve

Tokens = list[list[int]]

# One rank with every core: SGLang's own model file, MoE loop and attention, on torch's matmul.
FALLBACKS = ("--ep-model-files", "sglang", "--attention-backend", "torch_native", "--dtype", "float32")


def timed(
    generate: Callable[[Tokens], Tokens], batches: list[Tokens], prepare: Callable[[], None] = lambda: None
) -> tuple[list[float], Tokens]:
    """Each batch's tokens a second, and all the outputs."""
    generate([batches[0][0][:8]])
    rates, outputs = [], []
    for prompts in batches:
        prepare()
        start = time.perf_counter()
        answers = generate(prompts)
        rates.append(sum(map(len, answers)) / (time.perf_counter() - start))
        outputs += answers
    return rates, outputs


def ask(server: Server, new_tokens: int, prompts: Tokens) -> Tokens:
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    return [reply["output_ids"] for reply in server.post("/generate", input_ids=prompts, sampling_params=sampling)]


def flush(server: Server) -> None:
    """No batch may profit from the system prompt that an earlier one left in the radix cache."""
    server.post("/flush_cache?timeout=30")


def run_server(model: str, flags: tuple[str, ...], batches: list[Tokens], new_tokens: int):
    with serve(model, flags) as server:
        return timed(partial(ask, server, new_tokens), batches, partial(flush, server))


def run_transformers(model: str, batches: list[Tokens], new_tokens: int):
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    network.generation_config.eos_token_id = None

    def generate(prompts: Tokens) -> Tokens:
        inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        return network.generate(**inputs, do_sample=False, max_new_tokens=new_tokens)[:, -new_tokens:].tolist()

    return timed(generate, batches)


def compare_checkouts(args: argparse.Namespace, batches: list[Tokens]) -> None:
    flags = (*MOONEP_WITH_EPLB, "--max-total-tokens", "8192", "--watchdog-timeout", "3600")
    contenders = {str(folder): {"PYTHONPATH": str(folder.resolve() / "python")} for folder in args.against}
    contenders["this checkout"] = {}
    servers, seconds, outputs = {}, {name: [] for name in contenders}, {name: [] for name in contenders}
    with TemporaryDirectory() as model, ExitStack() as stack:
        AutoModelForCausalLM.from_pretrained(args.model, num_hidden_layers=args.layers).save_pretrained(model)
        AutoTokenizer.from_pretrained(args.model).save_pretrained(model)
        for name, env in contenders.items():
            servers[name] = stack.enter_context(serve(model, flags, env=env))
            ask(servers[name], 4, batches[0])
            flush(servers[name])
            # An idle server still polls, and would take time from the one that is measured.
            os.killpg(servers[name].process.pid, signal.SIGSTOP)
        for index, prompts in enumerate(batches):
            for name in np.roll(list(servers), index):
                os.killpg(servers[name].process.pid, signal.SIGCONT)
                start = time.perf_counter()
                outputs[name] += ask(servers[name], args.new_tokens, prompts)
                seconds[name].append(time.perf_counter() - start)
                flush(servers[name])
                os.killpg(servers[name].process.pid, signal.SIGSTOP)

    ours = np.array(seconds.pop("this checkout"))
    draws = np.random.default_rng(0).integers(len(ours), size=(2000, len(ours)))
    for name, theirs in seconds.items():
        low, high = np.percentile(np.array(theirs)[draws].sum(axis=1) / ours[draws].sum(axis=1), [2.5, 97.5])
        same = sum(a == b for a, b in zip(outputs["this checkout"], outputs[name], strict=True))
        print(f"Speed over {name}: {sum(theirs) / ours.sum():.3f}x ({low:.3f} to {high:.3f}); {same} answers are equal")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("questions", type=Path, help="JSON lines, each with a `question`")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--prompts", type=int, default=16, help="prompts at once")
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--batches", type=int, default=3, help="each has prompts of its own")
    parser.add_argument("--against", type=Path, nargs="+", help="checkouts with their kernels compiled")
    parser.add_argument("--layers", type=int, default=6, help="with --against")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    with args.questions.open() as lines:
        questions = [json.loads(line)["question"] for line in islice(lines, args.prompts * args.batches)]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    batches = [prompts[start : start + args.prompts] for start in range(0, len(prompts), args.prompts)]
    print(
        f"{len(batches)} batches of {args.prompts} prompts, {statistics.mean(map(len, prompts)):.0f} tokens on average"
    )
    if args.against:
        compare_checkouts(args, batches)
        return

    results = {
        "sglang-ep": run_server(args.model, MOONEP_WITH_EPLB, batches, args.new_tokens),
        "torch fallbacks": run_server(args.model, FALLBACKS, batches, args.new_tokens),
        "transformers": run_transformers(args.model, batches, args.new_tokens),
    }
    medians = {name: statistics.median(rates) for name, (rates, _) in results.items()}
    for name, (rates, outputs) in results.items():
        same = sum(ours == theirs for ours, theirs in zip(outputs, results["transformers"][1], strict=True))
        each = ", ".join(f"{rate:.1f}" for rate in rates)
        print(f"{name:16} {medians[name]:5.1f} tok/s ({each}); {same} of {len(outputs)} answers equal transformers'")
    print(f"sglang-ep over the faster baseline: {medians.pop('sglang-ep') / max(medians.values()):.2f}x")


if __name__ == "__main__":
    main()
