"""Fit `planning/cost/attention.py` to aiconfigurator's tables, and judge it on sizes that the fit has not seen.

    python -m benchmark.fit_attention FOLDER

FOLDER has the H100's Parquet tables for V3's MLA, V4's two kinds of attention, and V4's hyper-connections.
A case is one batch size, new length and context. It is predicted by a fit that had no case of its number of tokens.
"""

import argparse
from pathlib import Path

import numpy as np
from pyarrow import parquet
from scipy.optimize import least_squares

from sglang_ep.check.released import CONFIGS
from sglang_ep.planning.cost.attention import Attention

TABLES = {"prefill": "context", "decode": "generation"}
WITHIN = 0.15
# Errors beyond a tenth count for less, so that a stray measurement does not move the fit.
ROBUST = {"loss": "soft_l1", "f_scale": 0.1}
# By the batch size, the new tokens of each request, and the context before them.
Cases = dict[tuple[int, int, int], float]


def rows_of(folder: Path, name: str, **wanted: object) -> list[dict]:
    (path,) = folder.glob(f"h100_*{name}*.parquet")
    return parquet.read_table(path, filters=[(key, "=", value) for key, value in wanted.items()]).to_pylist()


def v3_cases(folder: Path, phase: str) -> Cases:
    rows = rows_of(folder, f"{TABLES[phase]}_mla", num_heads=128, kernel_source="fa3")
    # Decode's table has the context under `isl`.
    sizes = ((row["isl"], 0) if phase == "prefill" else (1, row["isl"]) for row in rows)
    return {(row["batch_size"], *size): row["latency"] * 1e3 for row, size in zip(rows, sizes, strict=True)}


def v4_cases(folder: Path, phase: str) -> Cases:
    """The two layers that have only a window are counted with the heavily compressed ones, which are the nearer."""
    config = CONFIGS["v4-flash"]
    wanted = {"model": "sgl-project/DeepSeek-V4-Flash-FP8", "tp_size": 1, "gemm_type": "fp8_block"}
    sparse, heavy = (
        {(row["batch_size"], row["isl"], row["step"]): row["latency"] for row in rows_of(folder, name, **wanted)}
        for name in (f"csa_{TABLES[phase]}", f"hca_{TABLES[phase]}")
    )
    connections = [
        np.array(sorted((row["num_tokens"], row["latency"]) for row in rows_of(folder, "mhc", **own))).T
        for own in ({"op_name": half, "hidden_size": config["hidden_size"]} for half in ("pre", "post"))
    ]
    share, cases = config["compress_ratios"].count(4) / config["num_hidden_layers"], {}
    for case in sorted(sparse.keys() & heavy.keys()):
        mixing = sum(np.interp(case[0] * case[1], *half) for half in connections)
        cases[case] = (share * sparse[case] + (1 - share) * heavy[case] + mixing) * 1e3
    return cases


def predict(attention: Attention, sizes: np.ndarray) -> np.ndarray:
    """sizes: [cases, 3], as the keys of `Cases`."""
    batch, new, context = sizes.T
    return attention.of_batch(batch * attention.of_request(context, new), context)


def fit(sizes: np.ndarray, times: np.ndarray) -> Attention:
    def errors(values: np.ndarray) -> np.ndarray:
        return np.log(predict(Attention(*values), sizes) / times)

    # A table that has no context says nothing of those terms, and they stay at 0.
    usual = np.array([times.min(), 1, 0.5, 1e-5, 1e-5, 1e-5, 50, times.min()])
    known = np.array([1, 1, 1, 1, *[sizes[:, 2].any()] * 3, 1])
    found = least_squares(lambda parts: errors(parts * usual * known), known * 0.99, bounds=(0, np.inf), **ROBUST)
    return Attention(*(float(f"{value:.3g}") for value in found.x.round(3) * usual * known))


def judge(cases: Cases) -> tuple[Attention, np.ndarray]:
    """Return the fit to all cases, and each one's relative error under the fit that left it out."""
    sizes, times, errors = np.array(list(cases), float), np.array(list(cases.values())), np.zeros(len(cases))
    odd = np.log2(sizes[:, 0] * sizes[:, 1]).astype(int) % 2 == 1
    for seen in (odd, ~odd):
        errors[~seen] = predict(fit(sizes[seen], times[seen]), sizes[~seen]) / times[~seen] - 1
    return fit(sizes, times), errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    for model, cases_of in (("v3", v3_cases), ("v4-flash", v4_cases)):
        for phase in TABLES:
            fitted, errors = judge(cases_of(folder, phase))
            print(
                f"{model}, {phase}: {fitted}. Of {len(errors)} cases, {np.mean(abs(errors) <= WITHIN):.0%} are within "
                f"{WITHIN:.0%}; the median error is {np.median(abs(errors)):.1%}"
            )


if __name__ == "__main__":
    main()
