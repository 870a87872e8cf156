"""Leaves the model's head counts and widths as its config gives them.

Why: on a CPU, SGLang pads them for its own engine's kernels, and only that engine's loaders pad the weights to match.
A model with fewer KV heads than ranks, or with narrow experts, would fail to load.

Drop when: SGLang pads only under its own CPU engine.
"""

from sglang_ep.patches import hooks


def apply() -> None:
    hooks.replace(
        "sglang.srt.configs.update_config.adjust_config_with_unaligned_cpu_tp", lambda model_config, *_: model_config
    )
