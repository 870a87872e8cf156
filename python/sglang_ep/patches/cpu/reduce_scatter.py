"""Has SGLang's model files return an MLP's output to the DP replicas with an all-reduce and a slice.

Why: under DP attention with expert parallelism and no all-to-all backend, they would use `reduce_scatterv`, which
exists only on NCCL.

Drop when: SGLang checks for an NCCL communicator before choosing it.
"""

from sglang_ep.patches import hooks


def apply() -> None:
    hooks.replace("sglang.srt.layers.moe.utils.should_use_dp_reduce_scatterv", lambda: False)
