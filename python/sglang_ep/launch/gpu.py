"""What an NVIDIA GPU can run: the runner for a model's experts, and what carries the tokens.

SGLang accepts any pair of runner and backend. A wrong one fails only once the weights have loaded, or in a step.
"""

from typing import NamedTuple

from sglang.srt.environ import envs
from sglang.srt.layers import deep_gemm_wrapper
from sglang.srt.layers.moe.token_dispatcher import deepep
from sglang.srt.runtime_context import get_platform

from sglang_ep.launch.rule import Launch

# They take tokens with this rank's own row ids, which is what our dispatchers give.
STANDARD_INPUT_RUNNERS = ("deep_gemm", "triton", "humming")
_FP4, _FP8, _BF16 = "FP4", "FP8", "BF16"
_BLACKWELL_ONLY = ("flashinfer_trtllm", "flashinfer_trtllm_routed")
# SGLang joins these to no dispatcher of DeepEP's, whatever the weights.
_NO_DEEPEP_PATH = (*_BLACKWELL_ONLY, "flashinfer_cutlass", "flashinfer_mxfp4", "hpc_ops", "marlin", "triton_kernel")
_FP4_ONLY = ("flashinfer_mxfp4", "humming", "marlin")


class Fault(NamedTuple):
    """why: the rest of a refusal's sentence. instead: a runner that would work, if one is known."""

    why: str
    instead: str | None


def _precision(launch: Launch) -> str | None:
    """Return that of the routed experts, or None for a quantisation that we know no more about than SGLang does."""
    model = launch.model_config
    if model.quantization not in (None, "fp8") or model.nvfp4_moe_meta is not None:
        return None
    if not model.quantization:
        return _BF16
    return _FP4 if model.is_fp4_experts and not envs.SGLANG_DSV4_FP4_DEQUANT.get() else _FP8


def deepep_runners(launch: Launch) -> list[str]:
    """List those that compute the experts rightly under DeepEP, the best first. `triton` needs our dispatcher."""
    if not (precision := _precision(launch)):
        return []
    if precision == _FP4:
        # DeepGEMM multiplies FP4 only on Blackwell.
        return ["deep_gemm", "humming"] if deep_gemm_wrapper.DEEPGEMM_SCALE_UE8M0 else ["humming"]
    # In BF16, SGLang's DeepGEMM runner ignores the clamp.
    clamped = precision == _BF16 and getattr(launch.model, "swiglu_limit", None)
    return ["deep_gemm", "triton"] if deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM and not clamped else ["triton"]


def deepep_runner(launch: Launch) -> str:
    """Return the one that a launch of ours gets under DeepEP, or `auto` if the choice is left to SGLang."""
    given = launch.args.moe_runner_backend
    return str(given) if given != "auto" else next(iter(deepep_runners(launch)), "auto")


def runner_fault(launch: Launch, *, ours: bool = True) -> Fault | None:
    """Find what keeps a resolved launch's experts, or its MTP layer's, from running. ours: our patches are applied."""
    args = launch.args
    if fault := _fault(launch, "--moe-runner-backend", args.moe_runner_backend, args.moe_a2a_backend, ours):
        return fault
    # A draft from another checkpoint may have other experts, or none.
    own_draft = args.speculative_draft_model_path in (None, args.model_path)
    if own_draft and args.speculative_algorithm in ("EAGLE", "NEXTN"):
        backend = args.speculative_moe_a2a_backend or args.moe_a2a_backend
        runner = args.speculative_moe_runner_backend or args.moe_runner_backend
        fault = _fault(launch, "--speculative-moe-runner-backend", runner, backend, ours)
    return fault and fault._replace(instead=None)


def wrong_runner(launch: Launch) -> str | None:
    return (fault := runner_fault(launch)) and fault.why


def _fault(launch: Launch, flag: str, given: str, backend: str, ours: bool) -> Fault | None:
    precision, blackwell = _precision(launch), get_platform().is_blackwell
    experts = f"this model's {precision} experts" if precision else "this model's experts"
    if backend == "megamoe" and precision == _FP4 and not blackwell:
        use = "--moe-a2a-backend deepep with --moe-runner-backend humming"
        return Fault(f"cannot run {experts} under --moe-a2a-backend megamoe, which needs Blackwell: use {use}", None)
    runner = given
    if given == "auto" and precision:
        # SGLang's quantisation method then chooses, from these two.
        takes_deep_gemm = backend == "deepep" and precision != _BF16 and deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM
        runner = "deep_gemm" if takes_deep_gemm else "triton"

    if backend == "deepep":
        working = [each for each in deepep_runners(launch) if ours or each != "triton"]
        fails = runner not in working if precision else runner in _NO_DEEPEP_PATH
        if not precision and blackwell and "fp4" in f"{launch.model_config.quantization} {launch.quantisation}".lower():
            working = ["flashinfer_cutedsl"]
    elif backend == "none" and precision == _FP4:
        working = ["flashinfer_mxfp4", "humming", "deep_gemm" if blackwell else "marlin"]
        fails = runner not in working
    else:
        working = ["triton"] if backend == "none" and precision else []
        fails = (runner in _BLACKWELL_ONLY and not blackwell) or bool(working and runner in _FP4_ONLY)
    if not fails:
        return None
    chosen = f"{flag} {given}" if given == runner else f"{flag} auto, which is {runner}"
    use = f"use {' or '.join(working)}" if working else f"leave {flag} out, or use another backend"
    why = f"cannot run {experts} on this GPU under --moe-a2a-backend {backend} with {chosen}; {use}"
    return Fault(why, next(iter(working), None))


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
