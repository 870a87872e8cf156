"""The GPU's dispatcher on gloo, with block-FP8 experts and tokens, against the dense layer."""

import pytest
import torch

from devtools.interpreter import interpreted
from devtools.ranks import run_ranks
from sglang_ep.layers.moe.gpu.wide_layer import widen
from support import device_cases


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_with_the_reference_kernels(ranks):
    device_cases.check(run_ranks(ranks, device_cases.run_all))


@pytest.mark.slow
def test_with_the_triton_kernels_interpreted():
    world = interpreted(run_ranks, 2, device_cases.run_all, "cpu", True)
    assert {rank["kernels"] for rank in world} == {"sglang_ep.kernels.triton"}
    device_cases.check(world)


@pytest.fixture
def layer():
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    layer = FusedMoE.__new__(FusedMoE)
    torch.nn.Module.__init__(layer)
    layer.num_local_experts = 3
    layer.w13_weight = torch.nn.Parameter(torch.randn(3, 4, 6).to(torch.float8_e4m3fn), requires_grad=False)
    layer.w2_weight = torch.nn.Parameter(torch.randn(3, 2, 6).transpose(1, 2), requires_grad=False)
    layer.register_buffer("padded_scale", torch.rand(3, 2, 8)[..., :5].transpose(1, 2))
    layer.alpha, layer.workspace = torch.rand(3), torch.zeros(7)
    return layer


PER_EXPERT = ("w13_weight", "w2_weight", "padded_scale", "alpha")


def test_every_per_expert_tensor_gains_rows_that_sglang_does_not_see(layer):
    before = {name: getattr(layer, name).data for name in PER_EXPERT}
    wide = widen(layer, 2)
    for name, old in before.items():
        own, all_rows = getattr(layer, name), getattr(wide, name)
        assert torch.equal(own.float(), old.float())
        assert (len(all_rows), all_rows.data_ptr(), all_rows.stride()) == (5, own.data_ptr(), old.stride())
    assert wide.workspace is layer.workspace
    assert (layer.num_local_experts, wide.num_local_experts) == (3, 5)


def test_an_update_keeps_the_memory_that_graphs_hold_unless_it_replaced_it(layer):
    first = widen(layer, 2)
    layer.w2_weight.data = torch.ones(3, 6, 2)
    second = widen(layer, 2, first)
    assert second.w13_weight.data_ptr() == first.w13_weight.data_ptr() == layer.w13_weight.data_ptr()
    assert second.w2_weight.data_ptr() == layer.w2_weight.data_ptr() != first.w2_weight.data_ptr()
    assert second.w2_weight[:3].all()


def test_experts_that_are_interleaved_in_memory_are_refused_by_name(layer):
    layer.alpha = torch.rand(4, 3).T
    with pytest.raises(ValueError, match="alpha"):
        widen(layer, 2)
