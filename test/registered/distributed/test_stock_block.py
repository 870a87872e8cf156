"""SGLang's V4 MoE block under `moonep` and `balanced`, against the dense result.

With the GPU layer, SGLang's quantisation methods, runners and DeepEP dispatcher are the real ones. Only the CUDA
kernels under them are stood in for, each held to its installed signature.
"""

from dataclasses import replace

import pytest
import torch

from support import fake_deepep, fake_gemms
from support.installed import stands_in
from support.oracle import COPY_EAGERLY
from support.stock_block import HASHED, SCORED, TOP_K, Block, on_two_ranks

FLAGS = {"moonep": COPY_EAGERLY, "balanced": ("--moe-a2a-backend", "deepep", "--ep-dispatch-algorithm", "balanced")}
# The runner, the carrier, whether decode is in low-latency mode, and the block.
GPU_CASES = {
    "FP8, DeepGEMM, DeepEP": ("deep_gemm", "deepep", True, {"layer": SCORED, "form": "fp8"}),
    "FP8, DeepGEMM, DeepEP, fused": ("deep_gemm", "deepep", True, {"layer": HASHED, "form": "fp8", "fused": True}),
    "FP8, DeepGEMM, NCCL": ("deep_gemm", "torch", False, {"layer": SCORED, "form": "fp8"}),
    "FP8, Triton, DeepEP": ("triton", "deepep", False, {"layer": SCORED, "form": "fp8"}),
    "BF16, DeepGEMM, DeepEP": ("deep_gemm", "deepep", False, {"layer": SCORED, "limit": None}),
    "BF16, Triton, NCCL, hashed": ("triton", "torch", False, {"layer": HASHED}),
    "FP4, Humming, DeepEP": ("humming", "deepep", False, {"layer": SCORED, "form": "fp4"}),
    "FP4, Humming, NCCL, hashed": ("humming", "torch", False, {"layer": HASHED, "form": "fp4"}),
}
REFUSED = {
    "--deepep-mode normal": ("triton", "deepep", True, {"layer": SCORED}),
    "ignores `swiglu_limit`": ("deep_gemm", "deepep", False, {"layer": SCORED}),
    "--moe-runner-backend marlin": ("marlin", "deepep", False, {"layer": SCORED, "form": "fp8"}),
}


def on_gpu_layer(runner, transport, low_latency, block):
    from sglang.srt.configs.shared_experts import SharedExpertsConfig
    from sglang.srt.layers.moe.utils import DeepEPMode, MoeRunnerBackend
    from sglang.srt.runtime_context import get_flags, get_model, get_resources, get_server_args

    from sglang_ep.settings import Settings

    get_flags().moe.runner_backend = MoeRunnerBackend(runner)
    get_flags().moe.deepep_mode = DeepEPMode.AUTO if low_latency else DeepEPMode.NORMAL
    replace(Settings.of(get_server_args()), ep_transport=transport).attach_to(get_server_args())
    get_resources().buffers.pop("deepep_ep_state", None)
    fake_deepep.Buffer.calls = []
    with get_model().override(shared_experts=SharedExpertsConfig(num_fused_shared_experts=int("fused" in block))):
        # Humming's repacking cannot be done twice, with or without us.
        served = Block(**block).serve(decode=low_latency, reload=runner != "humming")
    return served | {"DeepEP modes": set(fake_deepep.Buffer.calls)}


def run_all():
    from sglang.srt.models import deepseek_v2

    from sglang_ep.patches import gpu_moe_layer
    from sglang_ep.settings import LaunchError

    deepseek_v2.silu_and_mul_clamp = fake_gemms.clamped_activation
    results = {layer: Block(layer, dtype=torch.float32).serve(decode=True) for layer in (HASHED, SCORED)}
    results["timeout"] = Block(SCORED, dtype=torch.float32).experts.dispatcher._transport.timeout
    gpu_moe_layer.apply()
    fake_gemms.install()
    fake_deepep.install()
    results |= {name: on_gpu_layer(*case) for name, case in GPU_CASES.items()}
    for name, case in REFUSED.items():
        with pytest.raises(LaunchError) as raised:
            on_gpu_layer(*case)
        results[name] = str(raised.value)
    return results


@pytest.fixture(scope="module", params=FLAGS)
def balancer(request):
    return request.param


@pytest.fixture(scope="module")
def ranks(balancer, tmp_path_factory):
    return on_two_ranks(tmp_path_factory.mktemp("block"), (*FLAGS[balancer], "--dist-timeout", "777"), run_all)


def check_balanced(balancer, result):
    stats = result["stats"]
    assert stats.peak_as_computed < stats.peak_as_routed
    assert (stats.prefetched_routes > 0) == (balancer == "moonep")
    assert result["rows for EPLB"] == {6}


@pytest.mark.slow
@pytest.mark.parametrize("layer", [HASHED, SCORED], ids=["hashed", "scored"])
def test_with_the_cpu_layer_the_block_equals_the_dense_result(balancer, ranks, layer):
    for rank, results in enumerate(ranks):
        assert results[layer]["layer"] == "ExpertParallelMoE"
        assert all(error < 1e-5 for error in results[layer]["errors"]), results[layer]["errors"]
        assert results[layer]["looked up"] == (7 + rank) * TOP_K
        check_balanced(balancer, results[layer])


@pytest.mark.slow
def test_the_cpu_layers_sockets_wait_as_long_as_the_launch_says(ranks):
    assert [results["timeout"] for results in ranks] == [777, 777]


@pytest.mark.slow
@pytest.mark.parametrize("case", GPU_CASES)
def test_with_the_gpu_layer_the_block_equals_the_dense_result(balancer, ranks, case):
    runner, transport, low_latency, block = GPU_CASES[case]
    # FP8 activations are 3% off at each of two roundings. A wrong expert or scale is off by a quarter or more.
    tolerance = 0.12 if "form" in block and runner != "triton" else 0.015
    for result in (results[case] for results in ranks):
        assert result["layer"] == "DeviceMoE"
        assert all(error < tolerance for error in result["errors"]), result["errors"]
        modes = {"normal", "low latency"} if low_latency else {"normal"}
        assert result["DeepEP modes"] == (modes if transport == "deepep" else set())
        check_balanced(balancer, result)


@pytest.mark.slow
@pytest.mark.parametrize("named", REFUSED)
def test_experts_that_the_gpu_layer_cannot_serve_are_refused_as_they_are_built(ranks, named):
    assert named in ranks[0][named]


def test_a_stand_in_cannot_drift_from_the_installed_source():
    combine = stands_in("deep_ep/buffers/legacy.py", "Buffer.combine")
    assert combine(lambda handle, async_finish: (handle, async_finish))("self", "x", "handle") == ("handle", False)
    with pytest.raises(TypeError, match="has no"):
        combine(lambda handel: None)
    with pytest.raises(TypeError, match="unexpected keyword"):
        combine(lambda: None)("self", "x", "handle", asynchronous=True)
    with pytest.raises(TypeError, match=r"has no Buffer\.prefetch"):
        stands_in("deep_ep/buffers/legacy.py", "Buffer.prefetch")(lambda: None)
