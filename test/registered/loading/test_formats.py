"""Each quantised format loads to the values that an independent dequantiser gives, whole and in a rank's slices."""

import re

import pytest
import torch

from devtools.runtime import choose_shared_experts, load_model, model_config, on_ranks
from support import formats
from support.checkpoints import RELEASED_V3_KEYS, deepseek_v3_config, deepseek_v4_config, write_checkpoint

pytestmark = pytest.mark.slow

# Several blocks each way, partial ones at the edges, and halves that end within a block.
SIZES = {"hidden_size": 160, "moe_intermediate_size": 192, "n_routed_experts": 8, "q_lora_rank": 160}
V3 = SIZES | {"num_hidden_layers": 2, "intermediate_size": 320, "kv_lora_rank": 160, "v_head_dim": 56}
V4 = SIZES | {"num_hidden_layers": 2, "num_hash_layers": 1, "head_dim": 96, "o_lora_rank": 80}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    v3 = write_checkpoint(deepseek_v3_config(**V3), tmp_path_factory.mktemp("v3"))
    v4 = write_checkpoint(deepseek_v4_config(**V4), tmp_path_factory.mktemp("v4"))
    return {
        name: formats.quantise(v4 if name == "fp4" else v3, name, tmp_path_factory.mktemp("format"))
        for name in formats.FORMATS
    }


def load_each(checkpoints):
    return {name: [load_model(folder).state_dict() for folder in pair] for name, pair in checkpoints.items()}


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "tp 2"])
def loaded(checkpoints, request):
    return on_ranks(checkpoints["fp8"][0], ("--tp", str(request.param)), load_each, checkpoints, ranks=request.param)


@pytest.mark.parametrize("name", formats.FORMATS)
def test_a_format_loads_to_its_dequantised_values(loaded, name):
    for rank in loaded:
        torch.testing.assert_close(*rank[name], rtol=0, atol=0, check_dtype=False)


def test_weights_take_the_least_precision_that_holds_them(loaded):
    dtypes = {name: pair[0]["model.layers.1.mlp.experts.w13_weight"].dtype for name, pair in loaded[0].items()}
    assert dtypes == dict.fromkeys(formats.FORMATS, torch.float32) | {"fp4": torch.bfloat16}
    assert loaded[0]["fp8"][0]["lm_head.weight"].dtype == torch.bfloat16


# We keep `kv_b_proj` only as its two absorbed halves, and have no scales for an FP8 cache.
OWN_WAY = re.compile(r"kv_b_proj|\.[kv]_scale$")


def load_as_on_a_gpu(checkpoints):
    """With SGLang's quantised layers and its own MoE layer, in our model file and in SGLang's. Nothing is computed."""
    from unittest import mock

    from safetensors.torch import load_file
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.layers.quantization import get_quantization_config
    from sglang.srt.models import deepseek_v2 as stock

    from sglang_ep.models.deepseek_v2 import DeepseekV3ForCausalLM
    from sglang_ep.models.loading.stored import list_tensors

    torch.set_default_dtype(torch.float16)
    results = {}
    for name, (method, folder) in checkpoints.items():
        config, file = choose_shared_experts(model_config(folder)).hf_config, folder / "model.safetensors"
        with (
            mock.patch("sglang.srt.layers.moe.ep_moe.layer.get_moe_impl_class", return_value=FusedMoE),
            mock.patch.object(stock, "get_moe_impl_class", return_value=FusedMoE),
            mock.patch.object(stock.DeepseekV3ForCausalLM, "post_load_weights"),
            mock.patch("sglang.srt.layers.quantization.moe_wna16.get_device_capability", return_value=(9, 0)),
        ):
            declared = getattr(config, "quantization_config", {})
            quant_config = method and get_quantization_config(method).from_config(declared)
            ours, theirs = (
                DeepseekV3ForCausalLM(config, quant_config),
                stock.DeepseekV3ForCausalLM(config, quant_config),
            )
            ours.load_weights([(tensor.name, tensor) for tensor in list_tensors(folder, [file])])
            theirs.load_weights(load_file(file).items())
        results[name] = [
            {key: value.data.double() for key, value in model.named_parameters() if not OWN_WAY.search(key)}
            for model in (ours, theirs)
        ]
    return results


def test_sglangs_quantised_layers_get_what_sglangs_loader_gives_them(tmp_path):
    whole_blocks = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 256, "q_lora_rank": 128}
    heads = {"kv_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 64}
    config = deepseek_v3_config(**V3 | whole_blocks | heads, **RELEASED_V3_KEYS)
    source = write_checkpoint(config, tmp_path / "source", dtype=torch.float16)
    methods = {"fp8": "fp8", "int8 block": "blockwise_int8", "int8 channel": "w8a8_int8", "awq": "moe_wna16"}
    checkpoints = {"plain": (None, source)}
    for name, method in methods.items():
        (tmp_path / name).mkdir()
        checkpoints[name] = method, formats.quantise(source, name, tmp_path / name)[0]
    for rank in on_ranks(source, ("--tp", "2"), load_as_on_a_gpu, checkpoints, ranks=2):
        for name, (ours, theirs) in rank.items():
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=lambda text, name=name: f"{name}: {text}")
