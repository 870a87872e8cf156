"""Turns on the CPU branches of four SGLang modules, which avoid pinned memory, Triton and accelerator-only custom
ops.

Why: they test a module-level `_is_cpu` that is true only under SGLang's own CPU engine, and that engine needs a build
for Intel AMX or Arm.

Drop when: they ask the platform for its capabilities.
"""

from sglang.srt.layers.dp_attention import memcpy_cpu

from sglang_ep.patches import hooks

_MODULES = (
    "distributed.parallel_state",
    "layers.dp_attention",
    "layers.logits_processor",
    "model_executor.forward_batch_info",
)


def apply() -> None:
    for module in _MODULES:
        hooks.assign(f"sglang.srt.{module}._is_cpu", True)
    hooks.assign("sglang.srt.layers.dp_attention.memcpy_func", memcpy_cpu)
