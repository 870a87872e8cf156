"""`sglang-ep verify`

Both servers answer each prompt. Both then prefill A's answer (a "reading"), so that every position can be compared even
if their answers diverge. A server's answer and its reading differ only by rounding, which measures its noise.
Last, both read a slightly changed answer: a difference from rounding then changes, and one from a wrong expert repeats.
"""

from pathlib import Path

import numpy as np

from sglang_ep.cli import logprobs
from sglang_ep.cli.client import Client
from sglang_ep.cli.logprobs import PROMPTS, Answers, read_prompts, token_prompts
from sglang_ep.cli.terminal import CommandError, Lines, Result, notes, progress, table
from sglang_ep.formats.writing import check_output, keep_copy

_NEW_TOKENS = 32
# A server can agree with itself exactly, and still round differently from one with another parallel layout.
_LEAST_TOLERANCE = {"float32": 1e-4, "float16": 0.05, "bfloat16": 0.2}
_DTYPE_ALIASES = {"float": "float32", "half": "float16"}
_TIMES_THE_NOISE = 3
# If the servers pick different tokens, a lead of more than this many tolerances is too large for rounding.
_NEAR_TIE = 10
# Rounding may flip a router's near-tie in a few prompts, but a wrong expert affects most of them.
_SHARE_OF_PROMPTS = 0.25
_SHARE_THAT_REPEATS, _STANDARD_ERRORS, _LEAST_PROMPTS = 0.15, 3, 8


def run(
    *,
    url_a: str,
    url_b: str | None,
    save: Path | None,
    against: Path | None,
    router: str | None,
    prompts: Path | None,
    new_tokens: int | None,
    tolerance: float | None,
    api_key: str | None,
) -> Result:
    if [url_b, save, against].count(None) != 2:
        raise CommandError("give two URLs, or one with --save, or one with --against")
    if against and (prompts or new_tokens):
        raise CommandError(f"--prompts and --new-tokens are those that {against} was saved with; leave them out")
    if router and url_b:
        raise CommandError("--router is for one server, with --save or --against")
    if save:
        check_output(save, inputs=(prompts,))
    saved, texts = Answers.read(against) if against else None, read_prompts(prompts) if prompts else None
    client = Client(url_b or url_a, api_key, router=router)
    info = _info(client)
    first = saved or _ask(Client(url_a, api_key, router=router), texts, new_tokens or _NEW_TOKENS)
    if save:
        kept = keep_copy(save) if save.exists() else None
        first.write(save)
        return {"saved": str(save), "kept": kept and str(kept), "url": first.url, "prompts": len(first.replies)}

    with progress("Comparing"):
        result = _judge(_compare(first, client), (first.info, info), tolerance)
    same = first.are_from(info) or (not against and first.url == client.url)
    if same and against:
        result["notes"].append("The server has not been restarted since it gave these answers.")
    result["not_used"] = _not_used(info, client.server_info())
    servers = [str(against or first.url), client.url]
    return result | {"servers": servers, "same_server": same and not against}


def _info(client: Client) -> Result:
    info = client.server_info()
    if (phase := info.get("disaggregation_mode")) in ("prefill", "decode") and not client.router:
        raise CommandError(f"{client.url}: it is a {phase} server, and cannot answer alone; give --router too")
    return info


def _not_used(before: Result, after: Result) -> list[str]:
    """Name what server B's answers have not been through. before, after: its `/server_info` round the comparison."""

    def through_slots(info: Result) -> float:
        return sum(state.get("moonep", {}).get("prefetched_routes", 0) for state in info.get("internal_states") or [])

    status = after.get("sglang_ep", {})
    used = {
        "replica": after.get("ep_num_redundant_experts"),
        "prefetch slot": through_slots(after) > through_slots(before),
        "moved expert": status.get("moves"),
    }
    return [what for what, was in used.items() if not was]


def _ask(client: Client, texts: list[str] | None, new_tokens: int) -> Answers:
    info = _info(client)
    if info.get("skip_tokenizer_init") and texts:
        raise CommandError(f"{client.url}: it has no tokenizer, and cannot take --prompts")
    with progress(f"Asking {client.url}"):
        return Answers.ask(
            client, info, token_prompts() if info.get("skip_tokenizer_init") else texts or list(PROMPTS), new_tokens
        )


def _judge(rows: list[Result], infos: tuple[Result, Result], tolerance: float | None) -> Result:
    remarks = []
    if infos[0]["model_path"] != infos[1]["model_path"]:
        remarks.append(f"The servers name different models: {infos[0]['model_path']} and {infos[1]['model_path']}.")
    noise = [float(np.median([row["noise"][side] for row in rows])) for side in range(2)]
    repeats, is_systematic = _repetition(np.array([row["repeated"] for row in rows]))
    # Weights in another precision differ in the same way every time, and that is still rounding.
    alike = all(infos[0].get(key) == infos[1].get(key) for key in ("dtype", "quantization", "kv_cache_dtype"))
    is_systematic &= alike and tolerance is None
    if tolerance is None:
        dtypes = [_DTYPE_ALIASES.get(name := str(info.get("dtype")), name) for info in infos]
        least = max(_LEAST_TOLERANCE.get(dtype, _LEAST_TOLERANCE["bfloat16"]) for dtype in dtypes)
        # A fault can make a server disagree with itself, so the noisier one counts only if the precisions differ.
        tolerance = max(least, _TIMES_THE_NOISE * (min(noise) if alike else max(noise)))
        if least > _LEAST_TOLERANCE["float32"]:
            remarks.append("In 16 bits, rounding can hide a fault that few tokens meet. --dtype float32 shows more.")
    suspects = [place for place, row in enumerate(rows) if max(row["mean"], row["gap"] / _NEAR_TIE) > tolerance]
    ok = len(suspects) <= _SHARE_OF_PROMPTS * len(rows) and not is_systematic
    if ok and suspects:
        remarks.append(
            f"Only prompts {suspects} are beyond the tolerance, as when rounding tips a router's near-tie. "
            "An expert that few tokens choose looks the same: give more prompts like these with --prompts."
        )
    return {
        "ok": ok,
        "verdict": "rounding" if ok else "wrong",
        "prompts": len(rows),
        "positions": sum(row["positions"] for row in rows),
        "same_tokens": sum(row["same_tokens"] for row in rows),
        "median_difference": float(np.median([row["mean"] for row in rows])),
        "largest_difference": max(row["largest"] for row in rows),
        "share_that_repeats": repeats,
        "own_noise": noise,
        "tolerance": tolerance,
        "beyond_tolerance": suspects,
        "notes": remarks,
    }


def _compare(first: Answers, second: Client) -> list[Result]:
    answers = [answer for answer, _, _ in first.replies]
    others = logprobs.ask(second, [answer.tokens[: answer.prompt_length] for answer in answers], first.new_tokens)
    seconds = zip(others, *logprobs.read_back(second, answers), strict=True)
    return [
        logprobs.compare(answer, other, read, other_read)
        | {"repeated": logprobs.repeated([read, other_read, nudged, other_nudged])}
        for (answer, read, nudged), (other, other_read, other_nudged) in zip(first.replies, seconds, strict=True)
    ]


def _repetition(repeated: np.ndarray) -> tuple[float, bool]:
    """repeated: [prompts, 2]. Returns the share of the difference that repeats, and whether that shows a fault."""
    signed, whole = repeated.T
    share = float(signed.sum() / whole.sum()) if whole.any() else 0.0
    chance = _STANDARD_ERRORS * signed.std(ddof=1) / np.sqrt(len(signed)) if len(signed) >= _LEAST_PROMPTS else np.inf
    return share, bool(share > _SHARE_THAT_REPEATS and signed.mean() > max(chance, _LEAST_TOLERANCE["float32"]))


def describe(result: Result) -> Lines:
    if "saved" in result:
        if result["kept"]:
            yield f"The file that was there is kept as {result['kept']}."
        yield f"Saved {result['prompts']} answers of {result['url']}. Compare with: --against {result['saved']}"
        return
    yield f"A: {result['servers'][0]}  B: {result['servers'][1]}"
    rows = (
        ("Prompts with the same greedy tokens", f"{result['same_tokens']} of {result['prompts']}"),
        ("Mean difference in log-probability, in the median prompt", f"{result['median_difference']:.2g}"),
        ("Largest difference", f"{result['largest_difference']:.2g}"),
        ("Share of the difference that repeats (rounding: about 0)", f"{result['share_that_repeats']:.2f}"),
        ("A against itself, and B against itself", "{:.2g} and {:.2g}".format(*result["own_noise"])),
        (
            f"Prompts beyond the tolerance of {result['tolerance']:.2g}",
            f"{len(result['beyond_tolerance'])} of {result['prompts']}",
        ),
    )
    yield table((f"{result['positions']:,} positions", ""), rows)
    yield from notes(result)
    if result["same_server"]:
        yield (
            f"A and B are the same server, which {'agrees' if result['ok'] else 'DISAGREES'} with itself. That shows "
            "only its noise. To check a change, use --save before it and --against after."
        )
    elif result["ok"]:
        yield "PASS: the servers differ by no more than rounding."
        if unused := result["not_used"]:
            yield f"These answers met no {' and no '.join(unused)} on B, so they say nothing of those."
    else:
        yield "FAIL: the servers differ by more than rounding, as they do when a token meets a wrong expert."
