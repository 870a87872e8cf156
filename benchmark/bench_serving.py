"""Tokens a second on Granite: the tuned two-rank server, beside SGLang's torch fallbacks and transformers.

    python -m benchmark.bench_serving GSM8K_JSONL [--against CHECKOUT]

All three get the same chat prompts at once, decode greedily in float32, and have all the cores. Prefill is timed.
With --against, the contenders are instead another checkout of sglang-ep, and this one over gloo, in two rounds.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from devtools.server import GRANITE, MOONEP_WITH_EPLB, serve

Tokens = list[list[int]]

# One rank with every core: SGLang's own model file, MoE loop and attention, on torch's matmul.
FALLBACKS = ("--ep-model-files", "sglang", "--attention-backend", "torch_native", "--dtype", "float32")


def timed(generate: Callable[[Tokens], Tokens], batches: list[Tokens]) -> tuple[list[float], Tokens]:
    """Each batch's tokens a second, and all the outputs."""
    generate([batches[0][0][:8]])
    rates, outputs = [], []
    for prompts in batches:
        start = time.perf_counter()
        answers = generate(prompts)
        rates.append(sum(map(len, answers)) / (time.perf_counter() - start))
        outputs += answers
    return rates, outputs


def run_server(model: str, flags: tuple[str, ...], batches: list[Tokens], new_tokens: int, **options):
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    with serve(model, flags, **options) as server:

        def generate(prompts: Tokens) -> Tokens:
            # No batch may profit from the system prompt that an earlier one left in the radix cache.
            server.post("/flush_cache?timeout=30")
            replies = server.post("/generate", input_ids=prompts, sampling_params=sampling)
            return [reply["output_ids"] for reply in replies]

        return timed(generate, batches)


def run_transformers(model: str, batches: list[Tokens], new_tokens: int):
    tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    network.generation_config.eos_token_id = None

    def generate(prompts: Tokens) -> Tokens:
        inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        return network.generate(**inputs, do_sample=False, max_new_tokens=new_tokens)[:, -new_tokens:].tolist()

    return timed(generate, batches)


def compare_checkouts(args: argparse.Namespace, batches: list[Tokens]) -> None:
    contenders = [
        ("this checkout", MOONEP_WITH_EPLB, {}),
        ("the other", MOONEP_WITH_EPLB, {"PYTHONPATH": str(args.against.resolve() / "python")}),
        ("this checkout over gloo", (*MOONEP_WITH_EPLB, "--ep-transport", "torch"), {}),
    ]
    rates, outputs = {name: [] for name, *_ in contenders}, {}
    # The second round is in reverse, so that a drift in the host's speed falls on all alike.
    for name, flags, env in contenders + contenders[::-1]:
        measured, outputs[name] = run_server(args.model, flags, batches, args.new_tokens, env=env)
        rates[name] += measured
    for name, each in rates.items():
        same = sum(ours == theirs for ours, theirs in zip(outputs[name], outputs["the other"], strict=True))
        ratio, listed = (
            statistics.median(each) / statistics.median(rates["the other"]),
            ", ".join(f"{r:.1f}" for r in each),
        )
        print(
            f"{name:24} {statistics.median(each):5.1f} tok/s, {ratio:.2f}x ({listed}); {same} answers equal the other's"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("questions", type=Path, help="JSON lines, each with a `question`")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--prompts", type=int, default=16, help="prompts at once")
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--batches", type=int, default=3, help="each has prompts of its own")
    parser.add_argument("--against", type=Path, help="a checkout with its kernels compiled")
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
