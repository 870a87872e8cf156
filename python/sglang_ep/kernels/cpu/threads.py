"""One thread count for torch and for the Numba kernels."""

import numba
import torch


def use_threads(count: int) -> None:
    # Numba goes first: starting its pool resets the OpenMP count that it shares with torch.
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
    torch.set_num_threads(count)
