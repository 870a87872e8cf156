"""Keeps a draft model's passes out of the recorder's steps.

Why: the draft's routes are not counted, but each of its passes still takes a step. With three guesses a step, EPLB's
window would hold a quarter of the load that it should, and the rest would be zeros.

Drop when: SGLang's recorder ignores the draft's runner.
"""

from sglang.srt.runtime_context import get_flags

from sglang_ep.patches import hooks


def apply() -> None:
    hooks.after(
        "sglang.srt.eplb.expert_distribution.should_record_forward_pass",
        lambda wanted, _: wanted and not get_flags().moe.speculative_context,
    )
