"""Build a model as a speculative draft, on either SGLang release."""

from sglang.srt.layers.moe import utils
from sglang.srt.runtime_context import get_model


def building_a_draft():
    if hasattr(utils, "draft_model_build_scope"):
        return utils.draft_model_build_scope()
    return get_model().override(moe_backends=utils.draft_build_moe_backends(utils.current_moe_backends()))
