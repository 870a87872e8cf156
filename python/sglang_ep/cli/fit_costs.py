"""`sglang-ep fit-costs`"""

import json
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from sglang_ep.cli.terminal import CommandError, Lines, Result, notes, table
from sglang_ep.formats.faults import naming
from sglang_ep.formats.writing import check_output, replacing
from sglang_ep.planning.cost.model_shape import MODELS
from sglang_ep.planning.cost.timings import to_json

_V3 = MODELS["v3"]
# By `op_name`: the phase, and whether the row is the experts' or DeepEP's.
_KINDS = {
    "moe_context": ("prefill", "experts"),
    "moe_generation": ("decode", "experts"),
    "normal": ("prefill", "links"),
    "ll": ("decode", "links"),
}
# A row that has one of these columns is used only with this value. SGLang gives DeepEP 20 SMs.
_WANTED = {
    "hidden_size": _V3.hidden,
    "inter_size": _V3.width,
    "topk": _V3.top_k,
    "num_topk": _V3.top_k,
    "num_experts": _V3.experts,
    "moe_dtype": "fp8_block",
    "distribution": "uniform",
    "dispatch_sms": 20,
}
_SHOWN = {"prefill": 4096, "decode": 128}


def run(*, tables: tuple[Path, ...], device: str | None, memory_gb: float, output: Path | None) -> Result:
    if missing := [name for name in ("pyarrow", "scipy") if not find_spec(name)]:
        raise CommandError(f"fit-costs needs {' and '.join(missing)}: install sglang-ep's `fit` extra")
    from sglang_ep.planning.cost import timings_fit

    if output:
        check_output(output, (".json",), tables)
    files = [file for path in tables for file in (sorted(path.glob("*.parquet")) if path.is_dir() else [path])]
    rows: dict[tuple[str, str], list[tuple[int, int, float]]] = defaultdict(list)
    devices = set()
    for file in files:
        with naming(file):
            for row in _read(file):
                if (device or "").lower() in row["device"].lower():
                    devices.add(row["device"])
                    rows[_KINDS[row["op_name"]]].append(_measurement(row, timings_fit.NODE_SIZE))
    if not device and len(devices) > 1:
        raise CommandError(f"the tables are of {', '.join(sorted(devices))}: choose with --device, such as H100")
    for name, kind in _KINDS.items():
        if kind not in rows:
            raise CommandError(
                f"no table has a row of `op_name` {name} for DeepSeek-V3 in FP8 on {device or 'any GPU'}"
            )

    measured = {kind: timings_fit.TimedCases(*map(np.array, zip(*found, strict=True))) for kind, found in rows.items()}
    by_part = ({phase: measured[phase, part] for phase in _SHOWN} for part in ("experts", "links"))
    with naming("the tables"):
        timings, cases = timings_fit.fit(device or min(devices), memory_gb, *by_part)
    if output:
        with replacing(output) as written:
            written.write(json.dumps(to_json(timings), indent=1).encode())
    most = min(max(links) for links in timings.links.values())
    return {
        "timings": to_json(timings),
        "median_error": float(np.median([abs(case.error) for case in cases])),
        "cases": [case._asdict() | {"error": case.error} for case in cases],
        "output": output and str(output),
        "notes": [f"DeepEP was measured on at most {most} node(s), and more are taken to be no slower."],
    }


def _read(file: Path) -> Iterator[dict[str, Any]]:
    from pyarrow import csv, parquet

    for row in (parquet.read_table if file.suffix.lower() == ".parquet" else csv.read_csv)(file).to_pylist():
        if not {"op_name", "device"} <= row.keys():
            raise ValueError("it is not a table of times: it has no columns `op_name` and `device`")
        if row["op_name"] in _KINDS and all(row.get(key, value) == value for key, value in _WANTED.items()):
            yield row


def _measurement(row: dict[str, Any], node_size: int) -> tuple[int, int, float]:
    """The ranks, the tokens of each, and the microseconds."""
    try:
        if "latency" in row:
            found = row["moe_ep_size"], row["num_tokens"] // row["moe_ep_size"], row["latency"] * 1e3
        else:
            parts = ("avg_t",) if row["op_name"] == "ll" else ("transmit", "notify")
            time = sum(row[f"{side}_{part}_us"] for side in ("dispatch", "combine") for part in parts)
            found = row["node_num"] * node_size, row["num_token"], time
    except KeyError as error:
        raise ValueError(f"it has no column {error}") from None
    if not all(0 < value < np.inf for value in found):
        raise ValueError(f"a row has {found[0]} ranks, {found[1]} tokens a rank and {found[2]} us")
    return found


def describe(result: Result) -> Lines:
    shown = (case for case in result["cases"] if case["tokens"] == _SHOWN[case["phase"]])
    rows = (
        (case["phase"], *(f"{case[key]:,.0f}" for key in list(case)[1:-1]), f"{case['error']:+.1%}") for case in shown
    )
    yield table(("One layer", "Ranks", "Tokens a rank", "Measured us", "Predicted us", "Error"), rows)
    yield (
        f"Over {len(result['cases'])} cases, each left out of its fit, the median error is "
        f"{result['median_error']:.1%}, and nine in ten are within {result['timings']['error']:.1%}."
    )
    yield from notes(result)
    yield f"Wrote {result['output']}, for --gpu." if result["output"] else "Nothing was written: give -o FILE."
