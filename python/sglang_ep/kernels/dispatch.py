"""Choose the dispatch kernels for a device. `reference.py` documents them."""

import os
from types import ModuleType

import torch

from sglang_ep.kernels import reference


def kernels_for(device: torch.device) -> ModuleType:
    """Triton's on a GPU, and wherever its interpreter is on."""
    if device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1":
        from sglang_ep.kernels import triton

        return triton
    return reference
