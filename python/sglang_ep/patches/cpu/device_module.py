"""Makes `torch.get_device_module()` give `torch.cpu`, with the two calls added that EPLB makes on it. Has
`torch.cuda.synchronize()` return at once.

Why: a CUDA build of torch answers `torch.cuda` even on a host with no GPU, and EPLB and the recorder then synchronise
a device that is not there. SGLang's model files do so by name when a draft takes its target's embedding.

Drop when: SGLang's `eplb` package and model files go through `current_platform`.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from sglang_ep.patches import hooks

_CPU = SimpleNamespace(**vars(torch.cpu), empty_cache=lambda: None, is_current_stream_capturing=lambda: False)


def apply() -> None:
    hooks.around("torch.get_device_module", _device_module)
    hooks.assign("torch.cuda.synchronize", torch.cpu.synchronize)


def _device_module(original: Callable[..., Any], device: Any = None) -> Any:
    return _CPU if device is None else original(device)
