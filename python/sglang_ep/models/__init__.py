"""Our model files. They are device-neutral: no collective, no hardware branch."""

# Architecture, as a checkpoint's config names it, and the module whose `EntryClass` serves it.
MODEL_FILES = {"GraniteMoeForCausalLM": "sglang_ep.models.granitemoe"}
