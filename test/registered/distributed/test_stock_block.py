"""SGLang's DeepSeek MoE block behind the balancer, on each backend, against the dense result, before and after a move.

SGLang's routers, quantisation methods, runners and dispatchers are the real ones. Only the CUDA kernels under them
are stood in for, each held to its installed signature.
"""

from unittest.mock import MagicMock, patch

import pytest
import torch

from sglang_ep.config import LaunchError
from sglang_ep.distributed.transport import Transport
from sglang_ep.layers.moe.layout import expert_tensors
from support import fake_deepep, fake_gemms, fake_gpu, fake_routers
from support.fake_gpu import Backend
from support.installed import stands_in
from support.oracle import COPY_EAGERLY, EXACT, SHARED
from support.stock_block import BALANCED, HASHED, SCORED, Block, Model, check, on_two_ranks

V3 = "deepseek_v3"
# A wrong expert or scale is off by a quarter or more. FP8 activations are 3% off at each of two roundings.
BF16_ERROR, FP8_ERROR = 0.015, 0.12

ON_CPU = {"hashed": Model(layer=HASHED, dtype=torch.float32), "scored": Model(layer=SCORED, dtype=torch.float32)}
# fmt: off
UNDER_BOTH = {
    "FP8, DeepGEMM, DeepEP": (Model("fp8"), Backend("deep_gemm", mode="auto")),
    "FP8, DeepGEMM, DeepEP, fused": (Model("fp8", layer=HASHED, fused=True), Backend("deep_gemm", mode="auto")),
    "FP8, DeepGEMM, NCCL": (Model("fp8"), Backend("deep_gemm", torch_dispatcher=True)),
    "BF16, DeepGEMM, DeepEP": (Model(kind=V3), Backend("deep_gemm")),
    "FP8, Triton, DeepEP": (Model("fp8"), Backend("triton")),
    "BF16, Triton, DeepEP, fused": (Model(kind=V3, fused=True), Backend("triton")),
    "FP8, Triton, NCCL, fused": (Model("fp8", fused=True), Backend("triton", torch_dispatcher=True)),
    "BF16, Triton, NCCL, hashed": (Model(layer=HASHED), Backend("triton", torch_dispatcher=True)),
    "FP4, Humming, DeepEP": (Model("fp4"), Backend("humming")),
    "FP4, Humming, NCCL, hashed": (Model("fp4", layer=HASHED), Backend("humming", torch_dispatcher=True)),
}
UNDER_BALANCED = UNDER_BOTH | {
    "FP8, DeepGEMM, low latency": (Model("fp8", V3), Backend("deep_gemm", mode="low_latency")),
    "FP8, DeepGEMM, two batches": (Model("fp8"), Backend("deep_gemm", mode="auto", overlap="two")),
    "BF16, Triton, DeepEP, two batches": (Model(layer=HASHED), Backend("triton", overlap="two")),
    "BF16, Triton, NCCL, two batches": (Model(), Backend("triton", torch_dispatcher=True, overlap="two")),
    "BF16, Triton": (Model(), Backend("triton", "none")),
    "FP8, Triton, hashed": (Model("fp8", layer=HASHED), Backend("triton", "none")),
    "FP8, Triton, fused": (Model("fp8", V3, fused=True), Backend("triton", "none")),
    "FP8, MegaMoE": (Model("fp8"), Backend("deep_gemm", "megamoe")),
    "FP8, MegaMoE, fused": (Model("fp8", V3, fused=True), Backend("deep_gemm", "megamoe")),
    "FP4, MegaMoE, hashed": (Model("fp4", layer=HASHED), Backend("deep_gemm", "megamoe", sm=100)),
    "FP4, MegaMoE, mega gate": (Model("fp4", "deepseek_v41"), Backend("deep_gemm", "megamoe", sm=100)),
    "FP8, TRT-LLM": (Model("fp8", V3), Backend("flashinfer_trtllm", "none", sm=100)),
    "NVFP4, TRT-LLM": (Model("nvfp4", V3), Backend("flashinfer_trtllm", "none", sm=100)),
    "NVFP4, TRT-LLM, clamped": (Model("nvfp4"), Backend("flashinfer_trtllm_routed", "none", sm=100)),
    "NVFP4, CUTLASS": (Model("nvfp4"), Backend("flashinfer_cutlass", "none", sm=100)),
    "NVFP4, CuTe DSL": (Model("nvfp4", V3), Backend("flashinfer_cutedsl", mode="low_latency", sm=100)),
    "NVFP4, CuTe DSL, single-batch overlap":
        (Model("nvfp4", V3), Backend("flashinfer_cutedsl", mode="low_latency", sm=100, overlap="single")),
}
FILLED = {
    "V3, DeepEP": (Model("fp8", V3, fused=True), Backend("deep_gemm", mode="auto")),
    "V4, hashed, DeepEP": (Model("fp8", layer=HASHED, fused=True), Backend("deep_gemm", mode="auto")),
    "V4, two batches": (Model("fp8", fused=True), Backend("deep_gemm", mode="auto", overlap="two")),
    "V4, hashed, NCCL, two batches":
        (Model(layer=HASHED, fused=True), Backend("triton", torch_dispatcher=True, overlap="two")),
    "V3, low latency": (Model("fp8", V3, fused=True), Backend("deep_gemm", mode="low_latency")),
    "V3, MegaMoE": (Model("fp8", V3, fused=True), Backend("deep_gemm", "megamoe")),
}
DRAFTS = {
    "V4, low latency": (Model("fp8"), Backend("deep_gemm", mode="auto")),
    "V4, low latency, fused": (Model("fp8", fused=True), Backend("deep_gemm", mode="auto")),
    "V3, low latency, fused": (Model("fp8", V3, fused=True), Backend("deep_gemm", mode="auto")),
    "V3, normal, fused": (Model("fp8", V3, fused=True), Backend("deep_gemm")),
    "V4, NCCL": (Model(), Backend("triton", torch_dispatcher=True)),
}
# fmt: on
FLAGS = {
    "balanced": BALANCED,
    "ahead": COPY_EAGERLY,
    "shared": (*COPY_EAGERLY, *SHARED),
    "exact": (*COPY_EAGERLY, *EXACT),
}
LOW_LATENCY = {name: UNDER_BALANCED[name] for name in ("FP8, DeepGEMM, low latency", "NVFP4, CuTe DSL")}
CASES = {"balanced": UNDER_BALANCED, "ahead": UNDER_BOTH | LOW_LATENCY, "shared": UNDER_BOTH, "exact": UNDER_BOTH}
WITH_DRAFTS = ("balanced", "ahead")
# Each is a copy that post-processing has derived, and that the checkpoint does not have.
LEFT_BEHIND = {"FP4, MegaMoE, hashed": "mega_l2_weights[1]", "NVFP4, TRT-LLM": "g1_scale_c"}
# For the start-up check: the balancer, the case, the tensor that is not moved or copied, and when that shows.
NOT_MOVED = {
    "a scale": ("balanced", "FP8, DeepGEMM, DeepEP", "w2_weight_scale_inv", " a rebalance"),
    "a transformed copy": ("balanced", "FP4, MegaMoE, hashed", "mega_l2_weights[1]", " a rebalance"),
    "a derived scale": ("balanced", "NVFP4, TRT-LLM", "g1_scale_c", " a rebalance"),
    "a slot's scale": ("ahead", "FP8, Triton, DeepEP", "w13_weight_scale_inv", "prefetch slots"),
}
IN_DEEPEP = {
    "zeros": (lambda results, *rest: (0 * results, *rest), "gives zeros when it is computed alone"),
    "a large batch": (lambda results, *rest: (results.roll(len(results) // 512, 0), *rest), "from a plain computation"),
}


def serve_on_cpu(model):
    with model.scope():
        with patch.object(Transport, "copy", autospec=True, side_effect=Transport.copy) as exchange:
            block = Block(model)
        warmed = {call.args[0]: [[peer for peer, _ in side] for side in call.args[1:]] for call in exchange.mock_calls}
        return block.serve(reload=True) | {
            "timeout": block.experts.dispatcher.transport._timeout.total_seconds(),
            "warmed": [*warmed.values()],
        }


def serve(model, backend):
    with model.scope(), backend.scope():
        # SGLang repacks these weights in place, and cannot do so twice, with or without us.
        repacked = backend.runner == "humming" or backend.a2a == "megamoe"
        served = Block(model, alt_stream=MagicMock() if backend.overlap == "single" else None).serve(
            reload=not repacked
        )
    return served | {"DeepEP": set(fake_deepep.Buffer.calls), "mega gate": bool(fake_routers.mega_gate_batches)}


def serve_draft(model, backend):
    with model.scope(), backend.scope():
        target, draft = Block(model), Block(model, draft=True)
        # The target runs first, and so sizes DeepEP's buffer.
        target.step(0, (3, 3), prefill=False)
        return [draft.step(1, (40, 0), padding=3), draft.step(2, (7, 8), prefill=False, padding=2)]


def move_without(name, model, backend):
    with model.scope(), backend.scope():
        block = Block(model)
        block.move(leave_out=name)
        return block.step(0, (60, 60))["error"]


def failed_check(block):
    with pytest.raises(LaunchError) as raised:
        block.runtime.check()
    return str(raised.value)


def check_without(name, model, backend):
    with model.scope(), backend.scope():
        block = Block(model)
        del block.runtime.tensors_of(model.layer)[list(expert_tensors(block.experts)).index(name)]
        return failed_check(block)


def check_with_a_wrong_row():
    def take_slots_for_the_first_row(_, arrived):
        arrived.topk_output.topk_ids.masked_fill_(arrived.topk_output.topk_ids >= block.runtime.rows.placed, 0)

    with ON_CPU["scored"].scope():
        block = Block(ON_CPU["scored"])
        block.experts.dispatcher.register_post_dispatch_hook(take_slots_for_the_first_row)
        return failed_check(block)


def check_with_a_wrong_combine(change, model, backend):
    combine = fake_deepep.Buffer.combine
    with (
        model.scope(),
        backend.scope(),
        patch.object(fake_deepep.Buffer, "combine", lambda *args, **options: change(*combine(*args, **options))),
    ):
        return failed_check(Block(model))


def check_with_the_halves_exchanged(model, backend):
    with model.scope(), backend.scope():
        block = Block(model)
        dispatcher = block.experts.dispatcher
        dispatcher.combine_b = lambda *_: dispatcher._combined.popitem()[1]
        return failed_check(block)


def refusal(model, backend):
    with model.scope(), backend.scope(), pytest.raises(LaunchError) as raised:
        Block(model)
    return str(raised.value)


def run_all(balancer):
    from sglang.srt.models import deepseek_v2

    deepseek_v2.silu_and_mul_clamp = fake_gemms.clamped_activation
    results = {name: serve_on_cpu(model) for name, model in ON_CPU.items()}
    results["wrong row"] = balancer == "ahead" and check_with_a_wrong_row()
    fake_gpu.install()
    results |= {name: serve(*case) for name, case in CASES[balancer].items()}
    results |= {name: serve_draft(*case) for name, case in DRAFTS.items() if balancer in WITH_DRAFTS}
    for fault, (under, case, tensor, _) in NOT_MOVED.items():
        results[fault] = under == balancer and check_without(tensor, *UNDER_BALANCED[case])
    if balancer == "balanced":
        results |= {name: move_without(name, *UNDER_BALANCED[case]) for case, name in LEFT_BEHIND.items()}
        for fault, (change, _) in IN_DEEPEP.items():
            results[fault] = check_with_a_wrong_combine(change, *UNDER_BALANCED["FP8, DeepGEMM, DeepEP"])
        results["halves"] = check_with_the_halves_exchanged(*UNDER_BALANCED["BF16, Triton, NCCL, two batches"])
        results["refusal"] = refusal(Model("fp8"), Backend("marlin", torch_dispatcher=True))
    return results


def run_filled():
    from sglang.srt.models import deepseek_v2

    deepseek_v2.silu_and_mul_clamp = fake_gemms.clamped_activation
    fake_gpu.install()
    drafts = {name: serve_draft(*case) for name, case in DRAFTS.items() if case[0].fused}
    model, backend = FILLED["V3, DeepEP"]
    with model.scope(), backend.scope():
        block = Block(model)
        block.module.topk.waterfill_balancer._weight *= 2
        assert "differ from a plain computation" in failed_check(block)
    return {name: serve(*case) for name, case in FILLED.items()}, drafts


@pytest.mark.slow
def test_on_a_gpus_backend_the_shared_expert_may_run_on_any_rank(tmp_path):
    for served, drafts in on_two_ranks(tmp_path, (*BALANCED, "--enable-waterfill"), run_filled):
        for name, case in FILLED.items():
            steps = served[name]["steps"]
            for when, step in steps.items():
                assert (step["error"] < tolerance(*case), step["counted"]) == (True, step["chosen"]), (name, when)
            assert (steps["decode"]["shared"], sum(steps["padded"]["shared"])) == ([7, 8], 31), name
            assert steps["first"]["shared"] != [120, 110], name
        assert all(step["error"] < FP8_ERROR for steps in drafts.values() for step in steps)


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """By balancer, each rank's results."""
    return {
        name: on_two_ranks(tmp_path_factory.mktemp(name), (*flags, "--dist-timeout", "77"), run_all, name)
        for name, flags in FLAGS.items()
    }


def tolerance(model, backend):
    return BF16_ERROR if model.form in ("bf16", "nvfp4") or backend.runner == "triton" else FP8_ERROR


@pytest.mark.slow
@pytest.mark.parametrize("case", ON_CPU)
@pytest.mark.parametrize("balancer", CASES)
def test_on_the_cpu_the_block_equals_the_dense_result(ranks, balancer, case):
    for results in ranks[balancer]:
        check(results[case], 1e-5, moonep=balancer != "balanced")
        assert results[case]["timeout"] == 77


@pytest.mark.slow
@pytest.mark.parametrize(("balancer", "case"), [(balancer, case) for balancer in CASES for case in CASES[balancer]])
def test_on_a_gpus_backend_the_block_equals_the_dense_result(ranks, balancer, case):
    model, backend = CASES[balancer][case]
    modes = {"normal", "low_latency"} if backend.mode == "auto" else {backend.mode}
    modes |= {"overlapped"} if backend.overlap == "single" else set()
    for results in ranks[balancer]:
        check(results[case], tolerance(model, backend), moonep=balancer != "balanced")
        assert results[case]["DeepEP"] == (modes if backend.a2a == "deepep" and not backend.torch_dispatcher else set())
        assert results[case]["mega gate"] == ("mega gate" in case)


@pytest.mark.slow
@pytest.mark.parametrize("case", DRAFTS)
@pytest.mark.parametrize("balancer", WITH_DRAFTS)
def test_a_draft_equals_the_dense_result_and_is_not_counted(ranks, balancer, case):
    for step in (step for results in ranks[balancer] for step in results[case]):
        assert step["error"] < tolerance(*DRAFTS[case])
        assert not any(step["counted"])


@pytest.mark.slow
@pytest.mark.parametrize("tensor", LEFT_BEHIND.values())
def test_a_move_that_leaves_one_tensor_behind_is_caught(ranks, tensor):
    assert min(results[tensor] for results in ranks["balanced"]) > 2 * FP8_ERROR


@pytest.mark.slow
@pytest.mark.parametrize("balancer", CASES)
def test_moves_and_copies_have_reached_every_peer_before_the_kv_cache_is_sized(ranks, balancer):
    for rank, results in enumerate(ranks[balancer]):
        assert results["scored"]["warmed"] == [[[1 - rank]] * 2]


@pytest.mark.slow
@pytest.mark.parametrize("fault", NOT_MOVED)
def test_the_start_up_check_names_a_tensor_that_stays_behind(ranks, fault):
    balancer, case, tensor, where = NOT_MOVED[fault]
    (message,), (model, backend) = {results[fault] for results in ranks[balancer]}, UNDER_BALANCED[case]
    for part in (f"layer {model.layer},", f"backend {backend.a2a}", f"runner {backend.runner}", where):
        assert part in message
    assert f"These of its tensors differ: {tensor}. " in message


@pytest.mark.slow
def test_the_start_up_check_tells_a_wrong_row_from_a_wrong_tensor(ranks):
    for results in ranks["ahead"]:
        assert "with experts in the prefetch slots" in results["wrong row"]
        assert "differ from a plain computation" in results["wrong row"]


@pytest.mark.slow
@pytest.mark.parametrize("fault", IN_DEEPEP)
def test_the_start_up_check_stops_a_fault_in_deepep(ranks, fault):
    assert all(IN_DEEPEP[fault][1] in results[fault] for results in ranks["balanced"])


@pytest.mark.slow
def test_the_start_up_check_stops_a_fault_that_needs_two_batches_under_way(ranks):
    assert all("failed under two-batch overlap" in results["halves"] for results in ranks["balanced"])


@pytest.mark.slow
def test_a_runner_that_cannot_take_our_dispatchers_tokens_is_refused_by_name(ranks):
    assert "marlin runner needs DeepEP" in ranks["balanced"][0]["refusal"]


def test_a_stand_in_cannot_drift_from_the_installed_source():
    combine = stands_in("deep_ep/buffers/legacy.py", "Buffer.combine")
    assert combine(lambda handle, async_finish: (handle, async_finish))("self", "x", "handle") == ("handle", False)
    with pytest.raises(TypeError, match="has no"):
        combine(lambda handel: None)
    with pytest.raises(TypeError, match="unexpected keyword"):
        combine(lambda: None)("self", "x", "handle", asynchronous=True)
    with pytest.raises(TypeError, match=r"has no Buffer\.prefetch"):
        stands_in("deep_ep/buffers/legacy.py", "Buffer.prefetch")(lambda: None)
