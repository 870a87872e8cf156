"""The layer index that the recorder files each layer's routes under."""

from contextlib import AbstractContextManager

from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder


def layer_context(index: int) -> AbstractContextManager[None]:
    """Entered around each decoder layer. `DecoderStack` does so for all our models."""
    return get_global_expert_distribution_recorder().with_current_layer(index)


def require_layer_index(index: int | None) -> None:
    if index is None:
        raise RuntimeError(
            "Expert routes were recorded with no layer index. The model must run each decoder layer inside "
            "`sglang_ep.eplb.layer_context.layer_context(index)`, as `DecoderStack` does."
        )
