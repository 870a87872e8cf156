"""Ask a server for its log-probabilities, and compare two servers' for one prompt."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from sglang_ep.cli.client import Client
from sglang_ep.cli.terminal import CommandError, Result

# The highest few are compared in order. More are asked for, to find tokens that several replies have.
_HIGHEST, _CANDIDATES = 5, 20
_NUDGED = 3
_BATCH = 16
# Replaces a NaN or an infinity, so that it counts as a large difference.
_FARTHEST = 100.0


class Reply(NamedTuple):
    """tokens: the prompt's, then the answer's. logprobs: [tokens - 1, 6] the token's, then the highest.

    by_token: at each of those positions, all that the server gave. source: what `parse` made it from.
    has_highest: for the prompt too. SGLang's router passes on only the tokens' own, which then fill those columns.
    """

    tokens: list[int]
    logprobs: np.ndarray
    by_token: list[dict[int, float]]
    prompt_length: int
    source: dict[str, Any]
    has_highest: bool


def ask(client: Client, inputs: list[str] | list[list[int]], new_tokens: int) -> list[Reply]:
    if len(inputs) > _BATCH:
        return [
            reply for at in range(0, len(inputs), _BATCH) for reply in ask(client, inputs[at : at + _BATCH], new_tokens)
        ]

    def generate(given: object) -> Any:
        return client.generate(
            **{"text" if isinstance(inputs[0], str) else "input_ids": given},
            sampling_params={"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True},
            return_logprob=True,
            logprob_start_len=0,
            top_logprobs_num=_CANDIDATES,
        )

    # For a batch, the router leaves out the prompts' log-probabilities.
    with ThreadPoolExecutor(_BATCH) as pool:
        replies = list(pool.map(generate, inputs)) if client.router else generate(inputs)
    try:
        return [parse(reply["meta_info"]) for reply, _ in zip(replies, inputs, strict=True)]
    except (KeyError, TypeError, ValueError, IndexError):
        raise CommandError(
            f"{client.url}: its answers lack the log-probabilities of their prompts and tokens"
        ) from None


def parse(meta: dict[str, Any]) -> Reply:
    chosen, highest = (meta[f"input_{name}_logprobs"] + meta[f"output_{name}_logprobs"] for name in ("token", "top"))
    if not meta["output_token_logprobs"] or not meta["input_token_logprobs"]:
        raise ValueError
    if not (has_highest := bool(meta["input_top_logprobs"])):
        highest = [[token] * _HIGHEST for token in meta["input_token_logprobs"]] + highest
    # Nothing predicts the first token.
    entries = [[token, *top] for token, top in zip(chosen[1:], highest[1:], strict=True)]
    rows = [[entry[0] for entry in position[: 1 + _HIGHEST]] for position in entries]
    by_token = [{entry[1]: entry[0] for entry in position} for position in entries]
    source = {
        key: meta[key] for side in ("input", "output") for key in (f"{side}_token_logprobs", f"{side}_top_logprobs")
    }
    tokens = [int(token[1]) for token in chosen]
    return Reply(tokens, np.array(rows, np.float64), by_token, len(meta["input_token_logprobs"]), source, has_highest)


def read_back(client: Client, answers: list[Reply]) -> tuple[list[Reply], list[Reply]]:
    """Its prefill of each answer, and of each `nudged` answer."""
    tokens = [answer.tokens for answer in answers]
    return ask(client, tokens, 1), ask(client, list(map(nudged, tokens)), 1)


def compare(answer: Reply, other: Reply, reading: Reply, other_reading: Reply) -> Result:
    """answer, other: what A and B generated. reading, other_reading: A's and B's prefill of A's answer."""
    pairs = list(zip(answer.tokens, other.tokens, strict=False))
    shared = next((place for place, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))
    whole, common = slice(len(answer.logprobs)), slice(shared - 1)
    # Decode and prefill take different paths through a server, and either may be at fault.
    differences = _differences(reading, other_reading, whole), _differences(answer, other, common)
    generated = answer.prompt_length - 1
    decoded = _differences(answer, other, slice(generated, shared - 1))
    gap = 0.0
    if shared < len(pairs):
        # Each server's lead over its runner-up, which is small on both sides of a near-tie.
        gap = _finite(
            np.array([reply.logprobs[shared - 1, 1] - reply.logprobs[shared - 1, 2] for reply in (answer, other)])
        ).max()
    own = (
        _differences(answer, reading, slice(generated, whole.stop)),
        _differences(other, other_reading, slice(generated, min(shared, whole.stop))),
    )
    return {
        "positions": len(answer.logprobs),
        "same_tokens": answer.tokens == other.tokens,
        "mean": float(max(part.mean() for part in (*differences, decoded) if part.size)),
        "largest": float(max(part.max(initial=0) for part in differences)),
        "gap": float(gap),
        "noise": [float(part[:, -_HIGHEST:].mean()) if part.size else 0.0 for part in own],
    }


def nudged(tokens: list[int]) -> list[int]:
    """With two early tokens exchanged, which changes every later position a little, and so all of its rounding."""
    return [*tokens[:1], *reversed(tokens[1:_NUDGED]), *tokens[_NUDGED:]]


def repeated(readings: list[Reply]) -> tuple[float, float]:
    """readings: A's and B's prefill of an answer, then the same for the `nudged` answer.

    Returns the mean A - B difference that both pairs show, twice: negative where their signs differ, and absolute.
    """
    positions = zip(*(reply.by_token[_NUDGED:-1] for reply in readings), strict=True)
    rows = [[known[token] for known in four] for four in positions for token in set(four[0]).intersection(*four[1:])]
    if not rows:
        return 0.0, 0.0
    values = _finite(np.array(rows, np.float64))
    first, second = (values[:, ::2] - values[:, 1::2]).T
    in_both = np.minimum(np.abs(first), np.abs(second))
    return float((in_both * np.sign(first * second)).mean()), float(in_both.mean())


def _differences(first: Reply, second: Reply, positions: slice) -> np.ndarray:
    columns = slice(None if first.has_highest and second.has_highest else 1)
    with np.errstate(invalid="ignore"):
        return _finite(np.abs(first.logprobs[positions, columns] - second.logprobs[positions, columns]))


def _finite(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(values, nan=_FARTHEST, posinf=_FARTHEST, neginf=-_FARTHEST)
