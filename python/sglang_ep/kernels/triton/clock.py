"""Read a GPU's clock. `kernels/choice.py` describes it."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer


def stamp(times: torch.Tensor, index: int, sign: int) -> None:
    _stamp[(1,)](times, index, sign, num_warps=1)


@triton.jit(do_not_specialize=["index", "sign"], do_not_specialize_on_alignment=["times"])
def _stamp(times: tl.tensor, index: tl.tensor, sign: tl.tensor) -> None:
    now = globaltimer()
    tl.store(times + index, tl.load(times + index) + sign * now)
