"""What the benchmarks on recorded loads share."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sglang.srt.eplb.eplb_algorithms import EplbAlgorithm, rebalance_experts

import sglang_ep

REDUNDANT = 32
# Fit on the first of a pair, and score on the second.
PAIRS = (
    ("prefill_in1024", "prefill_in4096"),
    ("decode_in1000out1000", "decode_in500out1500"),
    ("decode_in1000out1000", "decode_in2000out100"),
    ("prefill_in512", "decode_in1000out1000"),
)


def read_load(folder: Path, name: str) -> np.ndarray:
    """[MoE layers, experts]"""
    load = sglang_ep.read_load(folder / f"{name}.json").astype(np.int64)
    return load[load.any(axis=1)]


def read_requests(paths: list[Path]) -> list[np.ndarray]:
    """Return each request's routes, [tokens, layers, top_k]."""
    files = map(np.load, paths)
    return [own for file in files for own in np.split(file["topk_ids"].astype(int), file["seq_lens"].cumsum()[:-1])]


def sglang_placement(
    load: np.ndarray, *, ranks: int, redundant: int, nodes: int = 1, groups: int | None = None, method: str = "deepseek"
) -> np.ndarray:
    slots = load.shape[1] + redundant
    algorithm = EplbAlgorithm[f"{method}_hierarchical" if groups else method]
    return rebalance_experts(torch.from_numpy(load)[None], slots, slots // ranks, groups or 1, nodes, algorithm)[
        0
    ].numpy()


def timed(function: Callable[..., Any], *args: Any, repeats: int = 3, **options: Any) -> tuple[Any, float]:
    """The result, and the shortest of the times, in seconds."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function(*args, **options)
        seconds.append(time.perf_counter() - start)
    return result, min(seconds)
