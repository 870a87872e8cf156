"""Where weights come from: files, read no further than needed, and tensors in memory."""

import json
from contextlib import nullcontext

import pytest
import torch
from safetensors.torch import load_file

from benchmark.bench_load import measure_load, write_v3
from devtools.runtime import load_model, on_ranks
from support import formats
from support.checkpoints import deepseek_v3_config, write_checkpoint
from support.runner import model_runner

pytestmark = pytest.mark.slow


def test_a_rank_reads_only_its_own_experts_and_streams_them(tmp_path):
    write_v3(tmp_path, layers=3, hidden=512, width=128, vocabulary=32000)
    stored = sum(file.stat().st_size for file in tmp_path.glob("*.safetensors"))
    for rank in on_ranks(tmp_path, ("--tp", "2", "--ep-size", "2"), measure_load, ranks=2):
        assert rank.weights < 0.55 * stored
        assert rank.read < 1.05 * rank.weights
        assert 0.9 * rank.weights < rank.peak < 1.3 * rank.weights


def load_from_memory(folder, other):
    def reusing_a_buffer(tensors):
        for name, tensor in tensors:
            yield name, (lent := tensor.clone())
            lent.zero_()

    model, expected = load_model(folder), load_model(other).state_dict()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.load_weights([("model.norm.weight", torch.full((64,), 2.0))])
    with pytest.raises(ValueError, match=r"lm_head\.weight in the given tensors has shape \[1\]"):
        model.load_weights([("model.norm.weight", torch.zeros(64)), ("lm_head.weight", torch.zeros(1))])
    partly = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    # Backwards, so that each scale comes before its weight.
    model.load_weights(reusing_a_buffer(sorted(load_file(other / "model.safetensors").items(), reverse=True)))
    return before, partly, model.state_dict(), expected


def test_an_update_may_be_a_subset_or_a_stream(tmp_path):
    first = write_checkpoint(deepseek_v3_config(), tmp_path / "first")
    other, _ = formats.quantise(write_checkpoint(deepseek_v3_config(), tmp_path / "other", seed=1), "fp8", tmp_path)
    before, partly, streamed, expected = on_ranks(first, (), load_from_memory, first, other)[0]
    torch.testing.assert_close(partly, before | {"model.norm.weight": torch.full((64,), 2.0)}, rtol=0, atol=0)
    torch.testing.assert_close(streamed, expected, rtol=0, atol=0)


def placed_experts(stock_layer):
    from unittest import mock

    from sglang.srt.layers.moe.ep_moe import layer
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

    with mock.patch.object(layer, "get_moe_impl_class", return_value=FusedMoE) if stock_layer else nullcontext():
        return model_runner().model.model.layers[2].mlp.experts.w2_weight.data


@pytest.mark.parametrize("stock_layer", [False, True], ids=["our MoE layer", "SGLang's"])
def test_every_slot_gets_its_expert_even_three_on_one_rank(stock_layer, tmp_path):
    stored, _ = formats.read(write_checkpoint(deepseek_v3_config(), tmp_path))
    placement = [7, 7, 7, *range(15, -1, -1), 7]
    location = json.dumps({"physical_to_logical_map": [placement] * 4})
    flags = ("--tp", "2", "--ep-size", "2", "--ep-num-redundant-experts", "4", "--init-expert-location", location)
    rows = torch.cat(on_ranks(tmp_path, (*flags, "--max-total-tokens", "64"), placed_experts, stock_layer, ranks=2))
    expected = torch.stack([stored[f"model.layers.2.mlp.experts.{expert}.down_proj.weight"] for expert in placement])
    assert torch.equal(rows.float(), expected.float())


def test_a_checkpoint_that_torch_saved_loads_alike(tmp_path):
    tensors, config = formats.read(write_checkpoint(deepseek_v3_config(), tmp_path / "safetensors"))
    (tmp_path / "pickled").mkdir()
    torch.save(tensors, tmp_path / "pickled" / "pytorch_model.bin")
    (tmp_path / "pickled" / "config.json").write_text(json.dumps(config))
    both = on_ranks(tmp_path / "safetensors", (), lambda: [load_model(f).state_dict() for f in tmp_path.iterdir()])[0]
    torch.testing.assert_close(*both, rtol=0, atol=0)
