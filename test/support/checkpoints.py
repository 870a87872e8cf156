"""Small random checkpoints, written by transformers, with nothing left at a value that could hide a fault."""

import torch
from transformers import AutoModelForCausalLM, DeepseekV3Config, GraniteMoeConfig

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


def deepseek_v3_config():
    return DeepseekV3Config(
        **_COMMON,
        architectures=["DeepseekV3ForCausalLM"],
        num_hidden_layers=4,
        first_k_dense_replace=1,
        num_key_value_heads=4,
        intermediate_size=128,
        moe_intermediate_size=64,
        n_routed_experts=16,
        n_group=4,
        topk_group=2,
        num_experts_per_tok=3,
        q_lora_rank=32,
        kv_lora_rank=32,
        qk_nope_head_dim=16,
        qk_rope_head_dim=8,
        v_head_dim=16,
        # DeepSeek's released configs have these. transformers needs none of them, but SGLang's file does.
        moe_layer_freq=1,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
    )


def write_checkpoint(config, folder, seed=0, dtype=torch.bfloat16):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.ndim > 1:
                tensor.normal_(std=tensor.shape[-1] ** -0.5)
            else:
                tensor.normal_(mean=float("norm" in name), std=0.1)
    model.to(dtype).save_pretrained(folder)
    return folder


def random_prompts(lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(2, VOCABULARY, (length,), generator=generator).tolist() for length in lengths]
