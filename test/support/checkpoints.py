"""Small random checkpoints, written by transformers, with nothing left at a value that could hide a fault."""

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    DeepseekV2Config,
    DeepseekV3Config,
    DeepseekV4Config,
    GraniteMoeConfig,
)

VOCABULARY = 301
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "max_position_embeddings": 1024,
    "bos_token_id": 0,
    "eos_token_id": 1,
}


def granite_config(**changes):
    shape = {"num_hidden_layers": 3, "num_key_value_heads": 2, "intermediate_size": 40}
    multipliers = {"embedding_multiplier": 2.0, "attention_multiplier": 0.2, "residual_multiplier": 0.7}
    return GraniteMoeConfig(
        **_COMMON | shape | multipliers | changes,
        architectures=["GraniteMoeForCausalLM"],
        num_local_experts=8,
        num_experts_per_tok=2,
        logits_scaling=1.5,
        attention_bias=True,
        tie_word_embeddings=True,
    )


_LATENT_ATTENTION = {
    "num_hidden_layers": 4,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
    "n_routed_experts": 16,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 64, "beta_fast": 8.0, "beta_slow": 1.0}

# DeepSeek's released configs have these. transformers needs none of them, but SGLang's own file does.
RELEASED_V3_KEYS = {"moe_layer_freq": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}


def deepseek_v2_config(**changes):
    """As V2-Lite has it: no query LoRA, and two shared experts. The routing is V2's, within groups."""
    own = {
        "q_lora_rank": None,
        "n_shared_experts": 2,
        "topk_method": "group_limited_greedy",
        "routed_scaling_factor": 3.0,
        "attention_bias": True,
        "rope_parameters": YARN | {"rope_theta": 1000.0, "mscale": 0.707, "mscale_all_dim": 0.707},
    }
    return DeepseekV2Config(**_COMMON | _LATENT_ATTENTION | own | changes, architectures=["DeepseekV2ForCausalLM"])


def deepseek_v3_config(**changes):
    own = {"q_lora_rank": 48, "rope_parameters": YARN | {"rope_theta": 1000.0, "mscale": 1.0, "mscale_all_dim": 0.5}}
    return DeepseekV3Config(**_COMMON | _LATENT_ATTENTION | own | changes, architectures=["DeepseekV3ForCausalLM"])


def deepseek_v4_config(**changes):
    """Every kind of attention and of router. Both the indexer's limit and the SwiGLU's are low enough to bite."""
    own = {
        "num_hidden_layers": 4,
        "compress_ratios": [0, 4, 128, 4],
        "num_hash_layers": 2,
        "head_dim": 32,
        "qk_rope_head_dim": 8,
        "q_lora_rank": 48,
        "o_groups": 2,
        "o_lora_rank": 24,
        # With few heads, all of them are often below zero, and which of the tied entries wins is not defined.
        "index_n_heads": 32,
        "index_head_dim": 16,
        "index_topk": 12,
        "sliding_window": 48,
        "hc_mult": 3,
        "hc_sinkhorn_iters": 4,
        "moe_intermediate_size": 64,
        "n_routed_experts": 16,
        "num_experts_per_tok": 3,
        "swiglu_limit": 1.5,
        "rope_parameters": dict(YARN),
    }
    return DeepseekV4Config(**_COMMON | own | changes, architectures=["DeepseekV4ForCausalLM"])


DEEPSEEK_CONFIGS = {"v2": deepseek_v2_config, "v3": deepseek_v3_config, "v4": deepseek_v4_config}


def _grouped_attention(kind, architecture, **own):
    shape = {"num_hidden_layers": 3, "num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 64}
    return AutoConfig.for_model(kind, **_COMMON | shape | own, num_experts_per_tok=3, architectures=[architecture])


# Families that SGLang's own files serve.
OTHER_CONFIGS = {
    "qwen3": lambda: _grouped_attention(
        "qwen3_moe", "Qwen3MoeForCausalLM", num_experts=16, moe_intermediate_size=32, norm_topk_prob=True
    ),
    "kimi-k2": lambda: deepseek_v3_config(
        **RELEASED_V3_KEYS, n_routed_experts=384, n_group=1, topk_group=1, num_experts_per_tok=8, num_hidden_layers=3,
        moe_intermediate_size=16,
    ),
    "qwen2": lambda: _grouped_attention(
        "qwen2_moe", "Qwen2MoeForCausalLM", num_experts=16, moe_intermediate_size=32, shared_expert_intermediate_size=64
    ),
    "glm4": lambda: _grouped_attention(
        "glm4_moe", "Glm4MoeForCausalLM", n_routed_experts=16, moe_intermediate_size=32, use_qk_norm=True
    ),
    "minimax": lambda: _grouped_attention(
        "minimax_m2", "MiniMaxM2ForCausalLM", num_local_experts=16, scoring_func="sigmoid", use_routing_bias=True,
        use_qk_norm=True, rotary_dim=16,
    ),
}  # fmt: skip


def random_model(config, seed=0):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), config.n_routed_experts).topk(tensor.shape[1]).indices)
        elif name.endswith(("sinks", "position_bias", "base", "scale")):
            tensor.normal_()
        elif tensor.ndim > 1:
            tensor.normal_(std=tensor.shape[-1] ** -0.5)
        else:
            tensor.normal_(mean=float("norm" in name), std=0.1)
    return model


def write_checkpoint(config, folder, seed=0, dtype=torch.bfloat16, **options):
    random_model(config, seed).to(dtype).save_pretrained(folder, **options)
    return folder


def random_prompts(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(2, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]
