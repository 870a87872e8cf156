"""Compile ahead of time, side by side, what a first launch or a test run would otherwise wait for.

python -m devtools.prepare PART ...
"""

import importlib
import sys
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from operator import call

from sglang_ep.balancing.warm_up import warm_up_ahead, warm_up_crossings, warm_up_exact, warm_up_placement


def write_bytecode() -> None:
    """Only for what a server imports, which is a small part of what is installed."""
    sys.dont_write_bytecode = False
    with warnings.catch_warnings(action="ignore"):
        importlib.import_module("devtools.warm")


def compile_cpu_kernels(weights: str, cache: str) -> None:
    import numpy as np
    import torch

    from sglang_ep.balancing.balancer import Balancer
    from sglang_ep.balancing.holdings import Rows
    from sglang_ep.kernels.balance import Source, Tokens
    from sglang_ep.kernels.cpu.audit import warm_up_audit
    from sglang_ep.kernels.cpu.warm_up import warm_up_attention
    from sglang_ep.layers.moe.cpu_runner import warm_up_runner
    from sglang_ep.planning.cost.crossings import Links

    warm_up_runner(getattr(torch, weights))
    warm_up_attention(getattr(torch, cache))
    warm_up_audit()
    for crossing in (0, 1):
        layer = np.zeros((1, 2), np.int64), Rows(2, 1), Source(0, 2, crossing=crossing), 0, torch.device("cpu")
        Balancer(*layer, top_k=1, links=Links(1)).warm_up(1, Tokens())


PARTS = {
    "bytecode": write_bytecode,
    "kernels": partial(compile_cpu_kernels, "bfloat16", "float32"),
    "other-kernels": partial(compile_cpu_kernels, "float32", "bfloat16"),
    "ahead": warm_up_ahead,
    "crossings": warm_up_crossings,
    "exact": warm_up_exact,
    "placement": warm_up_placement,
}

if __name__ == "__main__":
    print(f"Preparing: {', '.join(sys.argv[1:])}")
    with ProcessPoolExecutor(len(sys.argv[1:])) as pool:
        list(pool.map(call, [PARTS[name] for name in sys.argv[1:]]))
