"""Our model files. They are device-neutral: no collective, no hardware branch."""

DEEPSEEK_V4 = "DeepseekV4ForCausalLM"

# Architecture, as a checkpoint's config names it, and the module whose class of that name serves it.
MODEL_FILES = {
    "DeepseekV2ForCausalLM": "sglang_ep.models.deepseek_v2",
    "DeepseekV3ForCausalLM": "sglang_ep.models.deepseek_v2",
    "DeepseekV3ForCausalLMNextN": "sglang_ep.models.deepseek_nextn",
    DEEPSEEK_V4: "sglang_ep.models.deepseek_v4",
    "GraniteMoeForCausalLM": "sglang_ep.models.granitemoe",
}
