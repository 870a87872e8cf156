"""`sglang-ep verify`

Both servers answer each prompt, and then both read the first one's answer, so that every position can be compared even
after their own tokens part. A server's answer and its reading differ only by rounding, which shows how large that is.
"""

from pathlib import Path
from typing import Any

import numpy as np

from sglang_ep.cli import logprobs
from sglang_ep.cli.client import Client
from sglang_ep.cli.prompts import PROMPTS, read_prompts, token_prompts
from sglang_ep.cli.terminal import CommandError, Lines, Result, notes, progress, table

_BATCH = 16
# A server can agree with itself exactly, and still round otherwise than one with another layout.
_LEAST_TOLERANCE = {"float32": 1e-4, "float16": 5e-3, "bfloat16": 4e-2}
_DTYPE_ALIASES = {"float": "float32", "half": "float16"}
_TIMES_THE_NOISE = 3
# Two tokens this many tolerances apart are no near-tie.
_NEAR_TIE = 10
# Rounding may tip a router's own near-tie in a prompt or two. A wrong expert is met in most.
_SHARE_OF_PROMPTS = 0.25


def run(
    *, url_a: str, url_b: str, prompts: Path | None, new_tokens: int, tolerance: float | None, api_key: str | None
) -> Result:
    texts = read_prompts(prompts) if prompts else list(PROMPTS)
    first, second = Client(url_a, api_key), Client(url_b, api_key)
    infos, remarks = (first.server_info(), second.server_info()), []
    asked: list[Any] = texts
    if infos[0].get("skip_tokenizer_init"):
        if prompts:
            raise CommandError(f"{first.url}: it has no tokenizer, and cannot take --prompts")
        asked = token_prompts()
    if infos[0]["model_path"] != infos[1]["model_path"]:
        remarks.append(f"The servers name different models: {infos[0]['model_path']} and {infos[1]['model_path']}.")

    rows = []
    with progress("Comparing", 4 * len(asked)) as advance:

        def ask(client: Client, inputs: list[Any], count: int) -> list[logprobs.Reply]:
            replies = logprobs.ask(client, inputs, count)
            advance(len(inputs))
            return replies

        for start in range(0, len(asked), _BATCH):
            answers = ask(first, asked[start : start + _BATCH], new_tokens)
            others = ask(second, [answer.tokens[: answer.prompt_length] for answer in answers], new_tokens)
            readings = [ask(client, [answer.tokens for answer in answers], 1) for client in (first, second)]
            rows += [logprobs.compare(*replies) for replies in zip(answers, others, *readings, strict=True)]

    noise = [float(np.median([row["noise"][side] for row in rows])) for side in range(2)]
    if tolerance is None:
        dtypes = [_DTYPE_ALIASES.get(name := str(info.get("dtype")), name) for info in infos]
        least = max(_LEAST_TOLERANCE.get(dtype, _LEAST_TOLERANCE["bfloat16"]) for dtype in dtypes)
        # A fault can make a server disagree with itself, so the noisier one counts only if its precision is another.
        alike = all(infos[0].get(key) == infos[1].get(key) for key in ("dtype", "quantization", "kv_cache_dtype"))
        tolerance = max(least, _TIMES_THE_NOISE * (min(noise) if alike else max(noise)))
        if least > _LEAST_TOLERANCE["float32"]:
            remarks.append(
                "In 16 bits, rounding can hide a fault in a few experts. Launch both with --dtype float32 to see one."
            )
    suspects = [
        place for place, row in enumerate(rows) if row["mean"] > tolerance or row["gap"] > _NEAR_TIE * tolerance
    ]
    ok = len(suspects) <= _SHARE_OF_PROMPTS * len(rows)
    if ok and suspects:
        remarks.append(
            f"Only prompts {suspects} are beyond the tolerance, as when rounding tips a router's near-tie. "
            "An expert that few tokens choose looks the same: give more prompts like these with --prompts."
        )
    return {
        "ok": ok,
        "verdict": "rounding" if ok else "wrong",
        "servers": [first.url, second.url],
        "prompts": len(rows),
        "positions": sum(row["positions"] for row in rows),
        "same_tokens": sum(row["same_tokens"] for row in rows),
        "median_difference": float(np.median([row["mean"] for row in rows])),
        "largest_difference": max(row["largest"] for row in rows),
        "own_noise": noise,
        "tolerance": tolerance,
        "beyond_tolerance": suspects,
        "notes": remarks,
    }


def describe(result: Result) -> Lines:
    yield f"A: {result['servers'][0]}  B: {result['servers'][1]}"
    rows = (
        ("Prompts with the same greedy tokens", f"{result['same_tokens']} of {result['prompts']}"),
        ("Mean difference in log-probability, in the median prompt", f"{result['median_difference']:.2g}"),
        ("Largest difference", f"{result['largest_difference']:.2g}"),
        ("A against itself, and B against itself", "{:.2g} and {:.2g}".format(*result["own_noise"])),
        (
            f"Prompts beyond the tolerance of {result['tolerance']:.2g}",
            f"{len(result['beyond_tolerance'])} of {result['prompts']}",
        ),
    )
    yield table((f"{result['positions']:,} positions", ""), rows)
    yield from notes(result)
    if result["ok"]:
        yield "PASS: the servers differ by no more than rounding."
    else:
        yield "FAIL: the servers differ by more than rounding, as they do when a token meets a wrong expert."
