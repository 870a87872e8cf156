"""Reads a DeepSeek-V4 config with transformers' own class, extended by what SGLang asks of it.

Why: SGLang's class is V3's under another name. It takes the keys of DeepSeek's releases, but not those that
transformers writes.

Drop when: SGLang uses transformers' class.
"""

from sglang_ep import compat
from sglang_ep.models.deepseek_common.config import V4Config


def apply() -> None:
    registry = compat.find("_CONFIG_REGISTRY")
    if V4Config.model_type not in registry:
        raise KeyError(f"SGLang has no config class of its own for {V4Config.model_type}")
    registry[V4Config.model_type] = V4Config
