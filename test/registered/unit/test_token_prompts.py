"""Embeddings sent to a GPU launch, where SGLang's own class reads V4's config."""

import json
from types import SimpleNamespace

import pytest
import torch

from devtools.ranks import run_ranks
from support.checkpoints import deepseek_v3_config

pytestmark = [pytest.mark.slow, pytest.mark.each_release]


def refusals(folders):
    """By model, each request's."""
    from sglang.srt.managers.embed_types import PositionalEmbeds
    from sglang.srt.managers.io_struct import EmbeddingReqInput, GenerateReqInput
    from sglang.srt.managers.tokenizer_manager import TokenizerManager

    from sglang_ep import compat, host
    from sglang_ep.patches import series

    host.needs_cpu_platform = lambda: False
    series.apply_for(SimpleNamespace(moe_a2a_backend="moonep"))
    requests = [
        GenerateReqInput(input_embeds=[[0.5]]),
        GenerateReqInput(input_ids=[3], positional_embed_overrides=PositionalEmbeds(torch.ones(1, 1), [0])),
        EmbeddingReqInput(input_ids=[3], embed_override_token_id=3, embed_overrides=[torch.ones(1)]),
        GenerateReqInput(input_ids=[3]),
    ]

    def refusal(config, request):
        manager = SimpleNamespace(model_config=SimpleNamespace(hf_text_config=config))
        try:
            TokenizerManager._tokenize_one_request(manager, request).close()
        except ValueError as error:
            return str(error).partition("cannot take ")[2].split(".")[0]
        return None

    configs = [compat.find("get_config")(str(folder), False) for folder in folders]
    return [[refusal(config, request) for request in requests] for config in configs]


def test_only_a_model_with_hash_layers_refuses_them(tmp_path):
    deepseek_v3_config().save_pretrained(v3 := tmp_path / "v3")
    (v4 := tmp_path / "v4").mkdir()
    released = {"architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4", "num_hash_layers": 3}
    (v4 / "config.json").write_text(json.dumps(released))
    refused = ["input_embeds", "positional_embed_overrides", "embed_overrides", None]
    assert run_ranks(1, refusals, [v3, v4]) == [[[None] * 4, refused]]
