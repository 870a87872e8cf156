"""The routes that SGLang's own MoE block gives a trainer for a hash layer, with replicas and out of order."""

import pytest
import torch
from sglang.srt.state_capturer import routed_experts

from devtools.runtime import model_config
from support import fake_gemms, fake_gpu, fake_routers
from support.checkpoints import VOCABULARY
from support.dense_moe import random_tokens
from support.stock_block import BALANCED, HASHED, Batch, Block, Model, on_two_ranks

pytestmark = [pytest.mark.slow, pytest.mark.each_release]

TOKENS = 24
DISPATCH = {"balanced": BALANCED, "static": ("--moe-a2a-backend", "deepep", "--ep-dispatch-algorithm", "static")}


def captured(model, prefill):
    """[tokens, top_k] of this rank: what the capturer holds, and the checkpoint's own table."""
    block = Block(model)
    routed_experts.set_global_experts_capturer(capturer := new_capturer())
    ids = torch.randint(VOCABULARY, (TOKENS,), generator=torch.Generator().manual_seed(block.rank))
    block.runtime.before_step(TOKENS, prefill)
    with (batch := Batch(prefill, ids, TOKENS)).context():
        block.module(random_tokens(TOKENS).to(model.dtype), batch, input_ids_global=ids)
    block.runtime.after_step()
    return capturer.device_cache.buffer[:TOKENS, HASHED].tolist(), block.dense.hashed[ids].tolist()


def new_capturer():
    create, sizes = routed_experts.RoutedExpertsCapturer.create, {"num_tokens": 64, "max_running_requests": 4}
    if hasattr(routed_experts, "PP_ROUTED_EXPERTS_KEY"):
        options = {"stage_start_layer": 0, "stage_end_layer": model_config().num_hidden_layers}
    else:
        from sglang.srt.runtime_context import get_model

        options = {"model": type("Model", (), {"shared_experts_config": get_model().shared_experts})}
    return create(model_config=model_config(), device="cpu", **sizes, **options)


def by_each_router(fused_gate):
    from sglang.srt.models import deepseek_v2

    deepseek_v2.silu_and_mul_clamp = fake_gemms.clamped_activation
    with (model := Model(layer=HASHED, dtype=torch.float32)).scope():
        found = [captured(model, prefill) for prefill in (True, False)]
    if fused_gate:
        fake_gpu.install()
        model, backend = Model("fp4", "deepseek_v41", HASHED), fake_gpu.Backend("deep_gemm", "megamoe", sm=100)
        with model.scope(), backend.scope():
            found.append(captured(model, prefill=False))
        assert fake_routers.mega_gate_batches
    return found


@pytest.mark.parametrize("dispatch", DISPATCH)
def test_a_hash_layers_routes_are_the_checkpoints_expert_ids(tmp_path, dispatch):
    flags = (*DISPATCH[dispatch], "--attn-dp-size", "2", "--enable-return-routed-experts")
    for found in on_two_ranks(tmp_path, flags, by_each_router, dispatch == "balanced"):
        for returned, expected in found:
            assert returned == expected
