"""The server arguments that the CPU platform chooses when the user does not."""

from sglang.srt.server_args import ServerArgs

from sglang_ep.cpu.platform import ATTENTION_BACKEND

_RUNNING_REQUESTS_PER_REPLICA = 64
_PREFILL_TOKENS_PER_REPLICA = 2048
_STATIC_MEMORY_FRACTION = 0.9


def cpu_defaults(args: ServerArgs) -> dict[str, object]:
    """Return the server arguments that the CPU platform sets.

    args: SGLang's view of the arguments as resolved so far.
    """
    replicas = args.attn_dp_size
    unless_given = {
        "attention_backend": ATTENTION_BACKEND,
        # SGLang divides these two among the replicas. Its own would allow a CPU to be busy for minutes on one step.
        "max_running_requests": _RUNNING_REQUESTS_PER_REPLICA * replicas,
        "chunked_prefill_size": _PREFILL_TOKENS_PER_REPLICA * replicas,
        # SGLang would hold back 1.5 MB for each token of a chunk, which for a large one is all of a small host.
        "mem_fraction_static": _STATIC_MEMORY_FRACTION,
    }
    if args.disaggregation_mode == "decode":
        # For MHA, SGLang would choose a pool that is registered with CUDA.
        unless_given["disaggregation_decode_retraction_backup"] = "cpu_tensor"
    defaults = {name: value for name, value in unless_given.items() if getattr(args, name) is None}
    if args.dtype == "auto":
        # 16-bit arithmetic is slower on a CPU, not faster. The weights still keep the checkpoint's precision.
        defaults["dtype"] = "float32"
    return defaults | {"disable_cuda_graph": True}
