"""Reads a DeepSeek-V4 config with transformers' own class, extended by what SGLang asks of it.

Why: SGLang's class is V3's under another name. It takes the keys of DeepSeek's releases, but not those that
transformers writes.

Drop when: SGLang uses transformers' class.
"""

from sglang.srt.utils.hf_transformers.common import _CONFIG_REGISTRY

from sglang_ep.models.deepseek_common.v4_config import V4Config


def apply() -> None:
    if V4Config.model_type not in _CONFIG_REGISTRY:
        raise KeyError(f"SGLang has no config class of its own for {V4Config.model_type}")
    _CONFIG_REGISTRY[V4Config.model_type] = V4Config
