"""Lets two-batch overlap plan a prefill on a host with no GPU.

Why: SGLang asks CUDA for its number of multiprocessors, to share them between DeepEP and DeepGEMM.

Drop when: SGLang asks only where it runs DeepGEMM.
"""

from types import SimpleNamespace

from sglang_ep.patches import hooks

_STRATEGY = "sglang.srt.batch_overlap.operations_strategy"


def apply() -> None:
    no_gpu = SimpleNamespace(get_device_properties=lambda device: SimpleNamespace(multi_processor_count=0))
    hooks.assign(f"{_STRATEGY}.torch", SimpleNamespace(cuda=no_gpu))
    hooks.assign(f"{_STRATEGY}.DeepEPConfig", SimpleNamespace(get_instance=lambda: SimpleNamespace(num_sms=0)))
