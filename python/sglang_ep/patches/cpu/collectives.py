"""Has a process group's all-to-all go straight to torch.distributed. Has SGLang's model files return an MLP's output to
the DP replicas with an all-reduce and a slice.

Why: the all-to-all, which a decode server under DP attention uses for the logits, is a custom op with no CPU kernel.
With expert parallelism and no all-to-all backend, the model files would use `reduce_scatterv`, which only NCCL has.

Drop when: SGLang gives both a CPU branch, as it has the other collectives.
"""

from sglang.srt.distributed.parallel_state import GroupCoordinator

from sglang_ep.patches import hooks

_GROUP = "sglang.srt.distributed.parallel_state.GroupCoordinator"


def apply() -> None:
    hooks.replace(f"{_GROUP}.all_to_all_single", GroupCoordinator._all_to_all_single)
    hooks.replace("sglang.srt.layers.moe.utils.should_use_dp_reduce_scatterv", lambda: False)
