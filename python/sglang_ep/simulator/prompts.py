"""The requests that a forecast is for: a trace of them, a running server's lengths, or a typical length."""

import gzip
import io
import json
import re
import zlib
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import requests

from sglang_ep.formats.faults import naming
from sglang_ep.simulator.errors import InputError

# A trace has a hash for each so many tokens of a prompt.
BLOCK = 512
MOST_PROMPTS, LONGEST, USUAL_OUTPUT = 4000, 2**21, 256
# The standard deviation of the logarithms of the lengths that are drawn round a typical one.
_SPREAD, _LONGEST_LINE, _TIMEOUTS = 1.0, 2**20, (10, 60)


class Prompt(NamedTuple):
    """blocks: equal ones stand for an equal prefix. output: the tokens that are generated."""

    length: int
    blocks: list[int]
    output: int = USUAL_OUTPUT


class Prompts(NamedTuple):
    """source: where they are from, in words."""

    requests: list[Prompt]
    source: str


def open_prompts(given: str) -> Prompts:
    """given: the value of `--prompts`."""
    rng = np.random.default_rng(0)
    if "://" in given:
        lengths, outputs = _from_histograms(given.rstrip("/").removesuffix("/v1").removesuffix("/metrics"), rng)
        drawn = [Prompt(length, [], output) for length, output in zip(lengths, outputs, strict=True)]
        return Prompts(drawn, f"lengths like those that {given} has served, with no shared prefixes")
    if re.fullmatch(r"-?\d+(,\d{3})*", given):
        if not 1 <= (typical := int(given.replace(",", ""))) <= LONGEST:
            raise InputError(f"--prompts {given} is not a length from 1 to {LONGEST:,} tokens")
        lengths = (typical * rng.lognormal(0, _SPREAD, MOST_PROMPTS)).round().clip(1, LONGEST).astype(int).tolist()
        spread = f"two thirds of them within a factor of {np.exp(_SPREAD):.1f}"
        source = (
            f"prompts round {typical:,} tokens, {spread}, with no shared prefixes and {USUAL_OUTPUT} tokens of output"
        )
        return Prompts([Prompt(length, []) for length in lengths], source)
    if not Path(given).exists():
        raise InputError(f"--prompts {given} is no file, no URL that begins with http://, and no whole number")
    read = read_prompts(Path(given), MOST_PROMPTS)
    return Prompts(read, f"{len(read):,} requests of {given}")


def read_prompts(path: Path, count: int) -> list[Prompt]:
    """Read a trace's first requests: JSON lines with `input_length`, and any `output_length` and `hash_ids`."""
    with naming(path), path.open("rb") as raw:
        start = raw.peek(2)[:2]
        file = gzip.GzipFile(fileobj=raw) if start == b"\x1f\x8b" else raw
        try:
            encoding = json.detect_encoding(file.peek(4)[:4])
            text = io.TextIOWrapper(file, encoding)
            lines = enumerate(iter(lambda: text.readline(_LONGEST_LINE), ""), 1)
            prompts = list(islice((_prompt(number, line) for number, line in lines if line.strip()), count))
        except (EOFError, zlib.error) as error:
            raise ValueError(f"it is truncated or damaged: {error}") from None
        if not prompts:
            raise ValueError("it is empty")
        return prompts


def _prompt(number: int, line: str) -> Prompt:
    try:
        request = json.loads(line)
        length, blocks = request["input_length"], request.get("hash_ids") or []
        output = request.get("output_length", USUAL_OUTPUT)
        valid = 1 <= length <= LONGEST and 0 <= output <= LONGEST and all(isinstance(each, int) for each in blocks)
    except (KeyError, TypeError, ValueError):
        valid = False
    if not valid:
        raise ValueError(
            f"line {number} is not a JSON object with an `input_length` from 1 to {LONGEST:,}, and any "
            "`output_length` and list of whole `hash_ids`"
        )
    return Prompt(int(length), blocks, max(int(output), 1))


def _from_histograms(url: str, rng: np.random.Generator) -> list[list[int]]:
    """Draw the prompts' lengths and the outputs', evenly within each bucket of a server's Prometheus histograms."""
    try:
        text, drawn = requests.get(f"{url}/metrics", timeout=_TIMEOUTS).text, []
    except requests.RequestException as error:
        raise InputError(f"{url}: its /metrics cannot be read ({type(error).__name__})") from None
    for name in ("prompt", "generation"):
        below: Counter[float] = Counter()
        pattern = rf'^sglang[:_]{name}_tokens_histogram_bucket{{(?:.*,)?le="([\d.e+]+|\+Inf)".*}} ([\d.e+]+)'
        for edge, count in re.findall(pattern, text, re.MULTILINE):
            below[min(float(edge), LONGEST)] += round(float(count))
        if not below.total():
            raise InputError(
                f"{url}: it has no histogram of its requests' lengths, which needs --enable-metrics and a finished "
                "request. Give --prompts a trace or a typical length instead"
            )
        edges, counts = np.array([(0, 0), *sorted(below.items())]).T
        lengths = np.interp(rng.uniform(0, counts.max(), MOST_PROMPTS), counts, edges)
        drawn.append(np.ceil(lengths).clip(1).astype(int).tolist())
    return drawn
