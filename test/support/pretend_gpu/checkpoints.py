"""Small random V3 and V4 checkpoints in the released formats, and the logits that transformers gives for them."""

from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn.functional import rms_norm
from transformers import AutoConfig, AutoModelForCausalLM

from sglang_ep.check.released import CONFIGS
from support import formats
from support.checkpoints import random_model

VOCABULARY, _HIDDEN, _EXPERTS = 256, 256, 16
# fmt: off
_SMALL = {
    "vocab_size": VOCABULARY, "hidden_size": _HIDDEN, "moe_intermediate_size": 256, "n_routed_experts": _EXPERTS,
    "num_experts_per_tok": 4, "num_attention_heads": 4, "q_lora_rank": 128, "max_position_embeddings": 4096,
}
_SMALL_V3 = _SMALL | {
    "num_hidden_layers": 3, "first_k_dense_replace": 1, "intermediate_size": 256, "n_group": 4, "topk_group": 2,
    "num_key_value_heads": 4,
}
# The first layer routes by hash. The limit is low enough to bite.
_SMALL_V4 = _SMALL | {
    "num_hidden_layers": 2, "num_hash_layers": 1, "compress_ratios": [4, 128], "o_groups": 2, "o_lora_rank": 128,
    "index_n_heads": 4, "swiglu_limit": 2.0, "hc_sinkhorn_iters": 4, "hc_eps": 1e-6, "compress_rope_theta": 160000,
}
# fmt: on
# Most routes go to the first rank's experts, so that a rebalance has something to do.
_FAVOURED = torch.arange(_EXPERTS) < 6


class Checkpoint(NamedTuple):
    """logits: [tokens, vocabulary] after each token, with attention left out. draft_logits: V3's MTP layer's."""

    folder: Path
    logits: torch.Tensor
    draft_logits: torch.Tensor | None


def write(released, folder):
    """released: a key of `CONFIGS`."""
    v3 = CONFIGS[released]["model_type"] == "deepseek_v3"
    config = CONFIGS[released] | (_SMALL_V3 if v3 else _SMALL_V4)
    config["rope_scaling"] = config["rope_scaling"] | {"factor": 4.0, "original_max_position_embeddings": 1024}
    _random_model(config).save_pretrained(folder / "plain")
    form = "fp4" if config.get("expert_dtype") == "fp4" else "fp8"
    stored, dequantised = formats.quantise(folder / "plain", form, folder)
    model = AutoModelForCausalLM.from_pretrained(dequantised, dtype=torch.float32).requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.forward = lambda hidden_states, **_: (torch.zeros_like(hidden_states), None)
    logits = model(torch.arange(VOCABULARY)[None], use_cache=False).logits[0]

    if v3:
        formats.write(stored, _with_draft(formats.read(stored)[0], config["num_hidden_layers"]), config)
        return Checkpoint(stored, logits, _draft_logits(model))
    tensors = formats.read(formats.as_deepseek_releases_v4(stored))[0]
    formats.write(stored, {name.replace("weight_scale_inv", "scale"): each for name, each in tensors.items()}, config)
    return Checkpoint(stored, logits, None)


def _random_model(config):
    unquantised = {key: value for key, value in config.items() if key != "quantization_config"}
    model = random_model(AutoConfig.for_model(**unquantised)).requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_((torch.rand(VOCABULARY, _EXPERTS) + _FAVOURED / 2).topk(tensor.shape[1]).indices)
        elif name.endswith("e_score_correction_bias"):
            tensor.copy_(_FAVOURED / 4)
        elif name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            # Experts differ in size, so that no scale of one would do for all.
            tensor *= 2 ** (2 * torch.rand(_EXPERTS, 1, 1) - 1)
    return model.bfloat16()


def _with_draft(tensors, layers):
    """The MTP layer is a copy of the last, and sees only the token's embedding."""
    last, draft = (f"model.layers.{index}." for index in (layers - 1, layers))
    own = {
        "enorm": torch.ones(_HIDDEN),
        "hnorm": torch.ones(_HIDDEN),
        "eh_proj": torch.eye(_HIDDEN, 2 * _HIDDEN),
        "shared_head.norm": tensors["model.norm.weight"].clone(),
    }
    copied = {name.replace(last, draft): each.clone() for name, each in tensors.items() if name.startswith(last)}
    return tensors | copied | {f"{draft}{name}.weight": each.bfloat16() for name, each in own.items()}


def _draft_logits(model):
    embedded = rms_norm(model.model.embed_tokens.weight, [_HIDDEN], eps=1e-6)
    model.model.layers = model.model.layers[-1:]
    return model(inputs_embeds=embedded[None], use_cache=False).logits[0]
