"""Makes the recorder raise a clear error when routes reach it with no layer index.

Why: it would index its counts with None, which fails far from the cause or writes to every layer at once.

Drop when: SGLang checks for the index, or takes it from the router, which knows its layer.
"""

from typing import Any

from sglang_ep.eplb.layer_context import require_layer_index
from sglang_ep.patches import hooks


def apply() -> None:
    for gatherer in ("_SelectExpertsSinglePassGatherer", "_DetailSinglePassGatherer"):
        hooks.before(f"sglang.srt.eplb.expert_distribution.{gatherer}.on_select_experts", _check)


def _check(_: Any, layer_idx: int | None, topk_ids: Any) -> None:
    require_layer_index(layer_idx)
