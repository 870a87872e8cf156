"""What works under `deepep` on a GPU, where SGLang's own choices would fail."""

from sglang.srt.environ import envs
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.token_dispatcher import deepep

from sglang_ep.launch.request import Launch

# They take tokens with this rank's own row ids, which is what our dispatchers give.
STANDARD_INPUT_RUNNERS = ("deep_gemm", "triton", "humming")


def why_not_deepep(launch: Launch) -> str | None:
    if not deepep.use_deepep:
        return "deep_ep does not import"
    # In normal mode, SGLang's dispatcher refuses to combine without it, whatever the runner.
    if not deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM and launch.args.deepep_mode != "low_latency":
        return "DeepGEMM is off"
    return None


def working_runners(launch: Launch) -> list[str]:
    """Those of `STANDARD_INPUT_RUNNERS` that compute the model's experts rightly on this GPU, the best first.

    It is empty for a quantisation that we know no more about than SGLang does.
    """
    model = launch.model_config
    if model.quantization not in (None, "fp8") or model.nvfp4_moe_meta is not None:
        return []
    if model.quantization and model.is_fp4_experts and not envs.SGLANG_DSV4_FP4_DEQUANT.get():
        # DeepGEMM multiplies FP4 only on Blackwell.
        return ["deep_gemm", "humming"] if deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0 else ["humming"]
    # In BF16, SGLang's DeepGEMM runner ignores the clamp.
    clamped = not model.quantization and getattr(launch.model, "swiglu_limit", None)
    return ["deep_gemm", "triton"] if deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM and not clamped else ["triton"]


def runner_of(launch: Launch) -> str:
    """`auto` if the choice is left to SGLang."""
    given = launch.args.moe_runner_backend
    return str(given) if given != "auto" else next(iter(working_runners(launch)), "auto")


def why_no_low_latency(launch: Launch) -> str | None:
    if launch.plan.torch_dispatcher:
        why = "--ep-transport says so" if launch.config.ep_transport == "torch" else why_not_deepep(launch)
        return f"tokens travel over torch.distributed (NCCL), since {why}"
    if runner_of(launch) == "triton":
        return "the experts run on the triton runner, which has no low-latency layout"
    return None


def wrong_runner(launch: Launch) -> str | None:
    given, working = launch.args.moe_runner_backend, working_runners(launch)
    if working and given in ("deep_gemm", "triton") and given not in working:
        return f"cannot run this model's experts here with --moe-runner-backend {given}; use {' or '.join(working)}"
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
