"""Models of the released shapes, on the meta device: every tensor is claimed once, and fills every parameter once."""

import math
from collections import Counter

import pytest
import torch
from transformers import AutoModelForCausalLM, DeepseekV2Config, DeepseekV3Config, DeepseekV4Config
from transformers.core_model_loading import revert_weight_conversion

from devtools.runtime import choose_shared_experts, model_config, on_ranks

pytestmark = pytest.mark.slow

V2_LITE = {"hidden_size": 2048, "intermediate_size": 10944, "moe_intermediate_size": 1408, "q_lora_rank": None}
V2_LITE |= {"num_hidden_layers": 27, "first_k_dense_replace": 1, "num_attention_heads": 16, "num_experts_per_tok": 6}
CONFIGS = {
    "V2-Lite": DeepseekV2Config(**V2_LITE, architectures=["DeepseekV2ForCausalLM"]),
    "V3": DeepseekV3Config(architectures=["DeepseekV3ForCausalLM"]),
    "V4-Flash": DeepseekV4Config(architectures=["DeepseekV4ForCausalLM"]),
}


def claims(spellings):
    """For each spelling, the elements taken from each tensor, and the elements of any parameter left unwritten."""
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.model_loader.loader import _initialize_model

    from sglang_ep.models.loading.loader import Matcher
    from sglang_ep.models.loading.stored import HeldTensor

    with torch.device("meta"):
        model = _initialize_model(choose_shared_experts(model_config()), LoadConfig())
    results = []
    for shapes in spellings:
        matcher, taken = Matcher(model, model.checkpoint_naming), Counter()
        unwritten = Counter({parameter: parameter.numel() for parameter in model.parameters()})
        for name, shape in shapes.items():
            is_table = name.endswith("tid2eid")
            values = torch.zeros(shape, dtype=torch.int64) if is_table else torch.empty(shape, device="meta")
            matcher.add(HeldTensor.of(name, values))
        for weight, share in matcher.take(unfinished_too=True):
            for piece in share.pieces:
                size = math.prod(span.stop - span.start for span in piece.region)
                taken[weight.parts["weight"].name] += size
                unwritten[piece.parameter] -= size
        matcher.require_all()
        results.append((taken, [name for name, parameter in model.named_parameters() if unwritten[parameter]]))
    return results


@pytest.mark.parametrize("name", CONFIGS)
def test_every_tensor_is_claimed_exactly_once(name, tmp_path):
    CONFIGS[name].save_pretrained(tmp_path)
    with torch.device("meta"):
        reference = AutoModelForCausalLM.from_config(CONFIGS[name])
    in_memory = reference.state_dict()
    as_saved = revert_weight_conversion(reference, dict(in_memory))
    assert len(as_saved) > 10 * len(in_memory)
    spellings = [{key: tuple(tensor.shape) for key, tensor in tensors.items()} for tensors in (in_memory, as_saved)]
    for shapes, (taken, unfilled) in zip(spellings, on_ranks(tmp_path, (), claims, spellings)[0], strict=True):
        assert taken == {key: math.prod(shape) for key, shape in shapes.items()}
        assert unfilled == []
