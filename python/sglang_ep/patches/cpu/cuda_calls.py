"""Where SGLang would call CUDA on a host that has no GPU.

Turns on the CPU branches of four SGLang modules, which avoid pinned memory, Triton and accelerator-only custom
ops.

Why: they test a module-level `_is_cpu` that is true only under SGLang's own CPU engine, and that engine needs a build
for Intel AMX or Arm.

Drop when: they ask the platform for its capabilities.

Makes `torch.get_device_module()` give `torch.cpu`, with the two calls added that EPLB makes on it. Has
`torch.cuda.synchronize()` return at once.

Why: a CUDA build of torch answers `torch.cuda` even on a host with no GPU, and EPLB and the recorder then synchronise
a device that is not there. SGLang's model files do so by name when a draft takes its target's embedding.

Drop when: SGLang's `eplb` package and model files go through `current_platform`.

Has a process group's all-to-all go straight to torch.distributed. Has SGLang's model files return an MLP's output to
the DP replicas with an all-reduce and a slice.

Why: the all-to-all, which a decode server under DP attention uses for the logits, is a custom op with no CPU kernel.
With expert parallelism and no all-to-all backend, the model files would use `reduce_scatterv`, which only NCCL has.

Drop when: SGLang gives both a CPU branch, as it has the other collectives.

Lets two-batch overlap, and a prefill server's overlap scheduler, run on a host with no GPU.

Why: the first asks CUDA for its number of multiprocessors, to share them between DeepEP and DeepGEMM. The second,
before it sends a cached prefix, records a CUDA event for the step that may still be writing it.

Drop when: SGLang asks only where it runs DeepGEMM, and makes that event with the scheduler's device module.

Shares the recorder's mean utilisation between ranks through host memory.

Why: with `--eplb-min-rebalancing-utilization-threshold`, SGLang builds that one number on `device="cuda"`.

Drop when: SGLang uses the platform's device there.

Keeps the routes for `--enable-return-routed-experts` in ordinary memory, and in 32 bits.

Why: SGLang registers that buffer with CUDA on any device that it does not know. Its gather of the routes takes
32 bits, where some routers in plain torch give 64.

Drop when: SGLang asks the platform how to allocate on the host, and casts the routes.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from sglang.srt.distributed.parallel_state import GroupCoordinator
from sglang.srt.layers.dp_attention import memcpy_cpu
from sglang.srt.mem_cache.pool_host.common import ALLOC_MEMORY_FUNCS
from sglang.srt.runtime_context import get_exec

from sglang_ep.patches import hooks

_MODULES = (
    "distributed.parallel_state",
    "layers.dp_attention",
    "layers.logits_processor",
    "model_executor.forward_batch_info",
)
_CPU = SimpleNamespace(**vars(torch.cpu), empty_cache=lambda: None, is_current_stream_capturing=lambda: False)
_GROUP = "sglang.srt.distributed.parallel_state.GroupCoordinator"
_STRATEGY = "sglang.srt.batch_overlap.operations_strategy"


def apply() -> None:
    for module in _MODULES:
        hooks.assign(f"sglang.srt.{module}._is_cpu", True)
    hooks.assign("sglang.srt.layers.dp_attention.memcpy_func", memcpy_cpu)

    hooks.around("torch.get_device_module", _device_module)
    hooks.assign("torch.cuda.synchronize", torch.cpu.synchronize)

    hooks.replace(f"{_GROUP}.all_to_all_single", GroupCoordinator._all_to_all_single)
    hooks.replace("sglang.srt.layers.moe.utils.should_use_dp_reduce_scatterv", lambda: False)

    no_gpu = SimpleNamespace(get_device_properties=lambda device: SimpleNamespace(multi_processor_count=0))
    hooks.assign(f"{_STRATEGY}.torch", SimpleNamespace(cuda=no_gpu))
    hooks.assign(f"{_STRATEGY}.DeepEPConfig", SimpleNamespace(get_instance=lambda: SimpleNamespace(num_sms=0)))
    hooks.assign("sglang.srt.disaggregation.prefill.torch", SimpleNamespace(**vars(torch) | {"cuda": torch.cpu}))

    hooks.replace(
        "sglang.srt.eplb.expert_distribution._StatAccumulator._get_global_average_utilization_rate",
        _utilisation,
    )

    ALLOC_MEMORY_FUNCS["cpu"] = _allocate_on_host
    hooks.around("sglang.srt.state_capturer.routed_experts.RoutedExpertsCapturer.capture", _in_32_bits)


def _device_module(original: Callable[..., Any], device: Any = None) -> Any:
    return _CPU if device is None else original(device)


def _utilisation(accumulator: Any) -> float | None:
    threshold = get_exec().moe.eplb_min_rebalancing_utilization_threshold
    if math.isclose(threshold, 1.0) or not accumulator._enable:
        return None
    # Only the first rank keeps the history.
    longest_window = [accumulator._history.mean().get(max(accumulator.window_sizes), 0.0)]
    dist.broadcast_object_list(longest_window, src=0)
    return float(longest_window[0])


def _in_32_bits(capture: Callable[..., None], capturer: object, layer_id: int, topk_indices: torch.Tensor) -> None:
    capture(capturer, layer_id, topk_indices.to(torch.int32).contiguous())


def _allocate_on_host(shape: tuple[int, ...], dtype: torch.dtype, **_: Any) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="cpu")
