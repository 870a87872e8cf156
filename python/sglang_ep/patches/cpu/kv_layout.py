"""Has a decode server refuse a prefill server whose cache is of another precision.

Why: SGLang compares their `--kv-cache-dtype`, and `auto` is float32 or 16 bits, as `--dtype` has it. Pages are copied
as bytes, so the answers would be wrong.

Drop when: SGLang compares the pools' dtypes.
"""

from typing import Any

from sglang_ep.patches import hooks


def apply() -> None:
    hooks.after("sglang.srt.disaggregation.utils.get_pd_kv_layout", _or_dtype)


def _or_dtype(layout: str | None, pool: Any) -> str:
    return layout or str(pool.dtype)
