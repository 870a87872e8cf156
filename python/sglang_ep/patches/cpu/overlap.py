"""Lets two-batch overlap, and a prefill server's overlap scheduler, run on a host with no GPU.

Why: the first asks CUDA for its number of multiprocessors, to share them between DeepEP and DeepGEMM. The second,
before it sends a cached prefix, records a CUDA event for the step that may still be writing it.

Drop when: SGLang asks only where it runs DeepGEMM, and makes that event with the scheduler's device module.
"""

from types import SimpleNamespace

import torch

from sglang_ep.patches import hooks

_STRATEGY = "sglang.srt.batch_overlap.operations_strategy"


def apply() -> None:
    no_gpu = SimpleNamespace(get_device_properties=lambda device: SimpleNamespace(multi_processor_count=0))
    hooks.assign(f"{_STRATEGY}.torch", SimpleNamespace(cuda=no_gpu))
    hooks.assign(f"{_STRATEGY}.DeepEPConfig", SimpleNamespace(get_instance=lambda: SimpleNamespace(num_sms=0)))
    hooks.assign("sglang.srt.disaggregation.prefill.torch", SimpleNamespace(**vars(torch) | {"cuda": torch.cpu}))
