"""The configs of the released checkpoints, as far as a launch's flags depend on them."""

from typing import Any

_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
_YARN = {"type": "yarn", "beta_fast": 32, "beta_slow": 1}
# fmt: off
_COMMON = {
    "torch_dtype": "bfloat16", "hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 10000, "vocab_size": 129280,
    "tie_word_embeddings": False, "n_shared_experts": 1, "norm_topk_prob": True, "topk_method": "noaux_tc",
    "qk_rope_head_dim": 64, "num_nextn_predict_layers": 1, "n_routed_experts": 256, "moe_intermediate_size": 2048,
}
_V3 = _COMMON | {
    "architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "quantization_config": _FP8,
    "num_hidden_layers": 61, "first_k_dense_replace": 3, "moe_layer_freq": 1, "hidden_size": 7168,
    "intermediate_size": 18432, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4, "scoring_func": "sigmoid",
    "routed_scaling_factor": 2.5, "num_attention_heads": 128, "num_key_value_heads": 128, "q_lora_rank": 1536,
    "kv_lora_rank": 512, "qk_nope_head_dim": 128, "v_head_dim": 128, "max_position_embeddings": 163840,
    "rope_scaling": _YARN | {"factor": 40, "mscale": 1, "mscale_all_dim": 1, "original_max_position_embeddings": 4096},
}
_V4_FLASH = _COMMON | {
    "architectures": ["DeepseekV4ForCausalLM"], "model_type": "deepseek_v4", "expert_dtype": "fp4",
    "quantization_config": _FP8 | {"scale_fmt": "ue8m0"}, "num_hidden_layers": 43, "num_hash_layers": 3,
    "hidden_size": 4096, "num_experts_per_tok": 6, "scoring_func": "sqrtsoftplus", "routed_scaling_factor": 1.5,
    "swiglu_limit": 10.0, "num_attention_heads": 64, "num_key_value_heads": 1, "head_dim": 512, "q_lora_rank": 1024,
    "o_lora_rank": 1024, "o_groups": 8, "index_head_dim": 128, "index_n_heads": 64, "index_topk": 512, "hc_mult": 4,
    "sliding_window": 128, "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0], "max_position_embeddings": 2**20,
    "rope_scaling": _YARN | {"factor": 16, "original_max_position_embeddings": 65536},
}
CONFIGS: dict[str, dict[str, Any]] = {
    "v3": _V3,
    "kimi-k2": _V3 | {
        "first_k_dense_replace": 1, "n_routed_experts": 384, "n_group": 1, "topk_group": 1, "vocab_size": 163840,
        "num_attention_heads": 64, "num_key_value_heads": 64, "num_nextn_predict_layers": 0,
        "max_position_embeddings": 131072,
    },
    "v4-flash": _V4_FLASH,
    "v4-flash-fp8": _V4_FLASH | {"expert_dtype": "fp8"},
    "v4-pro": _V4_FLASH | {
        "num_hidden_layers": 61, "hidden_size": 7168, "n_routed_experts": 384, "moe_intermediate_size": 3072,
        "num_attention_heads": 128, "q_lora_rank": 1536, "o_groups": 16, "index_topk": 1024,
        "compress_ratios": [128, 128, *[4, 128] * 29, 4, 0],
    },
}
# fmt: on
# By the last part of a checkpoint's path, in lower case. Any other name may be of another precision.
CHECKPOINTS = {
    **dict.fromkeys(("deepseek-v3", "deepseek-v3-0324", "deepseek-v3.1", "deepseek-r1", "deepseek-r1-0528"), "v3"),
    "deepseek-v4-flash": "v4-flash",
    "deepseek-v4-flash-fp8": "v4-flash-fp8",
    "deepseek-v4-pro": "v4-pro",
    "kimi-k2-instruct": "kimi-k2",
}
