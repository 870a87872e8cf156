"""Builds our models unquantised whatever the checkpoint's format, with matrices that follow its precision.

Why: SGLang's quantised layers need an accelerator, so our loader dequantises instead. And a float32 model that was
narrowed only after loading would need twice its final memory.

Drop when: SGLang's quantisation methods run on any CPU.
"""

import logging
from collections.abc import Callable
from typing import Any

import torch

from sglang_ep.cpu.tuning import follow_checkpoint_precision
from sglang_ep.launch.model_files import runs_our_file
from sglang_ep.patches import hooks

logger = logging.getLogger(__name__)

_LOADER = "sglang.srt.model_loader.loader"


def apply() -> None:
    hooks.around(f"{_LOADER}._get_quantization_config", _unquantised)
    hooks.around("sglang.srt.model_executor.model_runner.ModelRunner.check_quantized_moe_compatibility", _any_blocks)
    hooks.after(f"{_LOADER}._initialize_model", _follow_precision)


def _unquantised(get_config: Callable[..., Any], model_config: Any, *args: Any, **kwargs: Any) -> Any:
    if not runs_our_file(model_config):
        return get_config(model_config, *args, **kwargs)
    if model_config.quantization:
        logger.info("The CPU platform dequantises %s weights as it loads them", model_config.quantization)
    return None


def _any_blocks(check: Callable[..., None], runner: Any) -> None:
    """Once it is dequantised, a rank's part of an expert need not be whole blocks."""
    if not runs_our_file(runner.model_config):
        check(runner)


def _follow_precision(model: torch.nn.Module, model_config: Any, *_: Any, **__: Any) -> None:
    if runs_our_file(model_config) and model_config.dtype == torch.float32:
        follow_checkpoint_precision(model)
