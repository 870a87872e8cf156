"""Has a process group's all-to-all go straight to torch.distributed.

Why: it goes through a custom op that has no CPU kernel. A decode server under DP attention uses it for the logits.

Drop when: SGLang gives it a CPU branch, as it has the other collectives.
"""

from sglang.srt.distributed.parallel_state import GroupCoordinator

from sglang_ep.patches import hooks


def apply() -> None:
    hooks.replace(
        "sglang.srt.distributed.parallel_state.GroupCoordinator.all_to_all_single", GroupCoordinator._all_to_all_single
    )
