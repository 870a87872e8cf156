"""Builds rotary embeddings on the CPU with SGLang's general factory.

Why: its CPU factory accepts only DeepSeek's YaRN, and asserts on plain RoPE.

Drop when: `get_rope_cpu` handles every kind.
"""

from typing import Any

from sglang.srt.layers.rotary_embedding import get_rope

from sglang_ep.patches import hooks


def apply() -> None:
    hooks.replace("sglang.srt.layers.rotary_embedding.factory.get_rope_cpu", _get_rope)


def _get_rope(*args: Any) -> Any:
    *without_device, _ = args
    return get_rope(*without_device)
