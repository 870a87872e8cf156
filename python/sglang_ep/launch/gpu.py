"""What carries tokens under `deepep` on a GPU, and in which modes."""

from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.token_dispatcher import deepep

from sglang_ep.launch.request import Launch
from sglang_ep.launch.runners import deepep_runner

# They take tokens with this rank's own row ids, which is what our dispatchers give.
STANDARD_INPUT_RUNNERS = ("deep_gemm", "triton", "humming")


def why_not_deepep(launch: Launch) -> str | None:
    if not deepep.use_deepep:
        return "deep_ep does not import"
    # In normal mode, SGLang's dispatcher refuses to combine without it, whatever the runner.
    if not deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM and launch.args.deepep_mode != "low_latency":
        return "DeepGEMM is off"
    return None


def why_no_low_latency(launch: Launch) -> str | None:
    if launch.plan.torch_dispatcher:
        why = "--ep-transport says so" if launch.config.ep_transport == "torch" else why_not_deepep(launch)
        return f"tokens travel over torch.distributed (NCCL), since {why}"
    if deepep_runner(launch) == "triton":
        return "the experts run on the triton runner, which has no low-latency layout"
    return None


def missing_deepep(launch: Launch) -> str | None:
    why = launch.config.ep_transport == "deepep" and why_not_deepep(launch)
    return f"cannot run with --ep-transport deepep, since {why}" if why else None


def needs_low_latency(launch: Launch) -> str | None:
    args, why = launch.args, why_no_low_latency(launch)
    if why and args.deepep_mode == "low_latency":
        return f"cannot run with --deepep-mode low_latency: {why}"
    if why and args.enable_single_batch_overlap:
        return f"cannot run with --enable-single-batch-overlap: {why}"
    return None


def slots_in_graph(launch: Launch) -> str | None:
    """Such slots are filled by Python in each layer. Only SGLang's DeepEP layer runs that, in a `breakable` graph."""
    backend = launch.args.cuda_graph_config.prefill.backend
    if backend == "disabled" or (backend == "breakable" and not why_no_low_latency(launch)):
        return None
    return (
        f"cannot fill its slots within a step under --cuda-graph-backend-prefill {backend}: "
        "give `disabled`, or --moonep-plan ahead with --moonep-slot-memory per-layer"
    )
