"""Has routers give their expert ids to the FlashInfer runners, wherever those ids have to be mapped.

Why: those runners would route from the logits inside their kernels, and know nothing of replicas or of a placement.
For NVFP4, SGLang raises in the first step.

Drop when: SGLang chooses the standard format whenever it remaps.
"""

from sglang.srt.layers.moe.topk import TopK, TopKOutputFormat, is_expert_remapping_enabled
from sglang.srt.runtime_context import get_server_args

from sglang_ep.config import EpConfig
from sglang_ep.patches import hooks


def apply() -> None:
    hooks.after("sglang.srt.layers.moe.topk.TopK.bind_runner_backend", _give_ids)


def _give_ids(_: None, router: TopK, *__: object, **___: object) -> None:
    mapped = not router.is_draft and (is_expert_remapping_enabled() or EpConfig.of(get_server_args()).plan.balanced)
    if mapped and router.topk_config.output_format == TopKOutputFormat.BYPASSED:
        router.topk_config.output_format = TopKOutputFormat.STANDARD
