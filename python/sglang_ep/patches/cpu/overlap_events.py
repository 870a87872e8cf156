"""Lets a prefill server run the overlap scheduler on a host with no GPU.

Why: before it sends a cached prefix, it records a CUDA event for the step that may still be writing it.

Drop when: SGLang makes that event with the scheduler's device module.
"""

from types import SimpleNamespace

import torch

from sglang_ep.patches import hooks


def apply() -> None:
    hooks.assign("sglang.srt.disaggregation.prefill.torch", SimpleNamespace(**vars(torch) | {"cuda": torch.cpu}))
