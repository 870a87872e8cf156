"""Refuse a quantisation that our loader does not know."""

from typing import Any

from sglang_ep.models.loading.formats import QUANT_METHODS
from sglang_ep.settings import LaunchError

# Channel INT8 checkpoints are published with no `quantization_config`, and are launched with this name.
_UNDECLARED = "w8a8_int8"
_AWQ_LAYOUT = {"bits": 4, "w_bit": 4, "zero_point": True, "version": "gemm"}


def check_quantisation(args: Any, config: Any, who: str) -> None:
    declared = getattr(config, "quantization_config", None) or {}
    method = declared.get("quant_method")
    if declared and method not in QUANT_METHODS:
        raise LaunchError(
            f"{who} cannot load `quantization_config` with `quant_method` {method}; "
            f"sglang-ep's model files load {', '.join(QUANT_METHODS)}"
        )
    if args.quantization and (
        args.quantization not in QUANT_METHODS or not (declared or args.quantization == _UNDECLARED)
    ):
        raise LaunchError(
            f"{who} cannot run with --quantization {args.quantization}: "
            "sglang-ep's model files load a checkpoint that is quantised already"
        )
    if method == "awq":
        for key, supported in _AWQ_LAYOUT.items():
            if str(declared.get(key, supported)).lower() != str(supported).lower():
                raise LaunchError(f"{who} loads AWQ only with `{key}` {supported}, and the config has {declared[key]}")
