"""Compile the kernels, or load them from Numba's cache, before a request has to wait for that."""

import fcntl
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch

from sglang_ep.kernels.cpu.attention import decode_attention
from sglang_ep.kernels.cpu.matmul import linear


@contextmanager
def one_compiler_at_a_time() -> Iterator[None]:
    """The first rank compiles, and the others then find its work in the cache."""
    with open(__file__, "rb") as lock:
        # Some network file systems refuse the lock. Each rank then compiles for itself, to the same result.
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def warm_up_matmul(weight_dtypes: Iterable[torch.dtype]) -> None:
    for dtype in set(weight_dtypes):
        linear(torch.zeros(1, 1, dtype=torch.float32), torch.zeros(1, 1, dtype=dtype))


def warm_up_attention(cache_dtype: torch.dtype) -> None:
    cache = torch.zeros(1, 1, 1, dtype=cache_dtype)
    decode_attention(cache, cache, cache, np.zeros(1, np.int32), np.ones(1, np.int64), 1.0, 1)
