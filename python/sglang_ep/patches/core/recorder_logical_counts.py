"""Has the recorder file each step's counts under the experts that its slots held at that step.

Why: it converts all steps by the placement at the time of the dump, which is wrong if any layer has changed since.

Drop when: SGLang converts each step as it records it.
"""

from sglang_ep.patches import hooks
from sglang_ep.patches.recorders import LogicalStatAccumulator


def apply() -> None:
    hooks.assign("sglang.srt.eplb.expert_distribution._StatAccumulator", LogicalStatAccumulator)
