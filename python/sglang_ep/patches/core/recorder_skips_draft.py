"""Keeps a draft model's passes and routes out of the recorder.

Why: each of the draft's passes would take a step. With three guesses a step, EPLB's window would hold a quarter of the
load that it should. And V4's draft gives the recorder its routes with no layer index, which raises.

Drop when: SGLang's recorder ignores the draft's runner.
"""

from collections.abc import Callable

from sglang.srt.runtime_context import get_flags

from sglang_ep.patches import hooks

_RECORDER = "sglang.srt.eplb.expert_distribution"


def apply() -> None:
    hooks.after(
        f"{_RECORDER}.should_record_forward_pass", lambda wanted, _: wanted and not get_flags().moe.speculative_context
    )
    hooks.around(f"{_RECORDER}._ExpertDistributionRecorderReal._on_hook", _unless_draft)


def _unless_draft(record: Callable[..., None], *args: object, **kwargs: object) -> None:
    if not get_flags().moe.speculative_context:
        record(*args, **kwargs)
