"""Ask a server for its log-probabilities, and compare two servers' for one prompt."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from sglang_ep.cli.client import Client
from sglang_ep.cli.terminal import CommandError, Result
from sglang_ep.formats.faults import naming, require_size
from sglang_ep.formats.writing import replacing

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


# What `verify` asks. The subjects differ so that the tokens reach many experts.


PROMPTS = (
    "The lighthouse keeper counted the steps twice, since there had been one more on the way down than on the way up.",
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n    if len(ordered) % 2:",
    "A tank holds 480 litres and drains at 12 litres a minute. After a quarter of an hour it holds 480 - 12 * 15 =",
    "Le marché ouvre à l'aube, et les pêcheurs y apportent ce que la nuit leur a laissé. Ce matin-là, pourtant,",
    "山里的小村子只有一条路通向外面。每到冬天，大雪封住路口，村民们就",  # noqa: RUF001
    "SELECT region, COUNT(*) AS orders FROM sales WHERE shipped_at IS NULL AND total > 250 GROUP BY",
    "The tenant shall return the premises in the condition in which they were received, fair wear excepted, unless",
    "Enzymes lower the activation energy of a reaction without being used up. When the temperature rises too far,",
    "Der Zug hatte vierzig Minuten Verspätung, und als er endlich einfuhr, stand auf dem Bahnsteig nur noch",
    '{"sensor": "boiler-7", "readings": [71.5, 72.0, 74.25], "unit": "celsius", "alarm": false, "history": [{',
    "Para hacer una buena tortilla, corta las patatas en láminas finas y fríelas despacio. Mientras tanto,",
    "Let f be continuous on [0, 1], with f(0) < 0 < f(1). To show that f has a root, take the set of all x such that",
    "Customer: my parcel says delivered but there's nothing here!! Agent: Sorry about that. Let me check",
    "Поезд остановился посреди степи, и проводник объявил, что дальше придётся",
    "Revenue rose 4.2% in the third quarter, while operating margin narrowed to 11% as freight and wages",
    "#include <stdio.h>\n\nint main(void) {\n    for (unsigned mask = 1u; mask != 0; mask <<= 1) {\n        printf(",
)
# Low enough for any vocabulary, which a server does not report.
_IDS, _LENGTH = range(3, 128), 48


def token_prompts() -> list[list[int]]:
    """For a server with no tokenizer."""
    generator = random.Random(0)
    return [generator.choices(_IDS, k=_LENGTH) for _ in PROMPTS]


def read_prompts(path: Path) -> list[str]:
    with naming(path):
        require_size(path.stat().st_size, "the file", 16 * 2**20)
        content = path.read_bytes()
        lines = content.decode(json.detect_encoding(content)).splitlines()
        if not (prompts := [line for line in lines if line.strip()]):
            raise ValueError("it is empty")
        return prompts


# What `verify` takes from server A, and the file that keeps it for after a restart.


_FORMAT, _VERSION = "sglang-ep verify", 1
# `/server_info` has much else, the server's API keys among it.
_INFO = ("model_path", "dtype", "quantization", "kv_cache_dtype", "startup_time", "random_seed", "port")


@dataclass(frozen=True)
class Answers:
    """replies: for each prompt, the answer, the server's prefill of that, and its prefill of the `nudged` answer."""

    url: str
    info: dict[str, Any]
    new_tokens: int
    replies: list[tuple[Reply, Reply, Reply]]

    @classmethod
    def ask(cls, client: Client, info: dict[str, Any], prompts: list[str] | list[list[int]], tokens: int) -> "Answers":
        answers = ask(client, prompts, tokens)
        replies = zip(answers, *read_back(client, answers), strict=True)
        return cls(client.url, {key: info.get(key) for key in _INFO}, tokens, list(replies))

    @classmethod
    def read(cls, path: Path) -> "Answers":
        with naming(path):
            require_size(path.stat().st_size, "the file")
            try:
                saved = json.loads(path.read_bytes())
                if (saved["format"], saved["version"]) != (_FORMAT, _VERSION) or not saved["replies"]:
                    raise KeyError
                replies = [(parse(answer), parse(read), parse(nudged)) for answer, read, nudged in saved["replies"]]
                return cls(saved["url"], {key: saved["info"][key] for key in _INFO}, int(saved["new_tokens"]), replies)
            except (KeyError, TypeError, ValueError, IndexError):
                raise ValueError(
                    "it is not a whole file of `sglang-ep verify --save`, in a version that we know"
                ) from None

    def write(self, path: Path) -> None:
        replies = [[reply.source for reply in three] for three in self.replies]
        with replacing(path) as file:
            file.write(json.dumps({"format": _FORMAT, "version": _VERSION, **vars(self), "replies": replies}).encode())

    def are_from(self, info: dict[str, Any]) -> bool:
        """Whether that is the same running server, under whatever name. No two take equally long to start."""
        return bool(self.info["startup_time"]) and self.info == {key: info.get(key) for key in _INFO}
