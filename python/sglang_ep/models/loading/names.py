"""From a checkpoint's names to the model's own."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sglang_ep.models.loading.stored import CheckpointError, StoredTensor

# A fused layer, and the layers beside it that a checkpoint has instead, in the order of its rows.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
    "q_a_kv_proj": ("q_a_proj", "kv_proj"),
    "kv_gate_proj": ("kv_proj", "gate_proj"),
}

# The last part of a name, and the role that the tensor has in a weight that may be quantised.
ROLES = {
    "weight": "weight",
    "weight_scale_inv": "scale",
    "weight_scale": "scale",
    "scale": "scale",
    "input_scale": "input_scale",
    "qweight": "qweight",
    "qzeros": "qzeros",
    "scales": "scales",
}

# All of a layer's experts in one tensor, [experts, rows, columns], and the projections in each one's rows.
_STACKED = {".experts.gate_up_proj": ("gate_proj", "up_proj"), ".experts.down_proj": ("down_proj",)}

Pairs = Sequence[tuple[str, str]]


@dataclass(frozen=True)
class Naming:
    """Pairs of (their text, our text), replaced in turn. A name is matched with ^ before it and $ after it.

    released: the publisher's spelling. It is also run backwards, to name a missing tensor.
    others: further spellings, replaced after those. skipped: text in the names of tensors that are not wanted.
    """

    released: Pairs = ()
    others: Pairs = ()
    skipped: Sequence[str] = ()

    def ours(self, name: str) -> str | None:
        marked = _replace(f"^{name}$", (*self.released, *self.others))
        return None if any(text in marked for text in self.skipped) else marked[1:-1]

    def as_released(self, name: str) -> str:
        return _replace(f"^{name}$", [(ours, theirs) for theirs, ours in reversed(self.released)])[1:-1]


def _replace(name: str, pairs: Pairs) -> str:
    for old, new in pairs:
        name = name.replace(old, new)
    return name


def unstack(name: str, tensor: StoredTensor, experts: int) -> Iterator[tuple[str, StoredTensor]]:
    """Each expert's projections, if the tensor is a stack of them. Otherwise the tensor itself."""
    projections = next((parts for ending, parts in _STACKED.items() if name.endswith(ending)), None)
    if projections is None:
        yield name, tensor
        return
    if len(tensor.shape) != 3 or tensor.shape[0] != experts or tensor.shape[1] % len(projections):
        raise CheckpointError(f"{tensor} has shape {list(tensor.shape)}, which is no stack of {experts} experts")
    layer, shape = name.rpartition(".")[0], (tensor.shape[1] // len(projections), tensor.shape[2])
    for index in range(experts * len(projections)):
        expert, part = divmod(index, len(projections))
        yield f"{layer}.{expert}.{projections[part]}.weight", tensor.run(index * math.prod(shape), shape)


# How each family's checkpoints spell the names of our models' weights.


GRANITE = Naming(
    released=(
        (".block_sparse_moe.", ".mlp."),
        (".router.layer.", ".gate."),
        (".input_linear.weight$", ".experts.gate_up_proj$"),
        (".output_linear.weight$", ".experts.down_proj$"),
    ),
    others=((".router.", ".gate."),),
)

DEEPSEEK_V2 = Naming(skipped=(".rotary_emb.inv_freq$",))

DEEPSEEK_V4 = Naming(
    released=(
        ("^embed.", "^model.embed_tokens."),
        ("^head.", "^lm_head."),
        ("^norm.", "^model.norm."),
        ("^hc_head_", "^model.hc_head."),
        ("^layers.", "^model.layers."),
        (".attn.", ".self_attn."),
        (".attn_norm.", ".input_layernorm."),
        (".hc_attn_", ".attn_hc."),
        (".wq_a.", ".q_a_proj."),
        (".q_norm.", ".q_a_norm."),
        (".wq_b.", ".q_b_proj."),
        (".wkv.", ".kv_proj."),
        (".wo_a.", ".o_a_proj."),
        (".wo_b.", ".o_b_proj."),
        (".attn_sink$", ".sinks$"),
        (".ffn.", ".mlp."),
        (".ffn_norm.", ".post_attention_layernorm."),
        (".hc_ffn_", ".ffn_hc."),
        (".gate.bias$", ".gate.e_score_correction_bias$"),
        (".w1.", ".gate_proj."),
        (".w3.", ".up_proj."),
        (".w2.", ".down_proj."),
        (".compressor.wgate.", ".compressor.gate_proj."),
        (".compressor.norm.", ".compressor.kv_norm."),
        (".ape$", ".position_bias$"),
    ),
    # transformers' names in memory, and those of `save_pretrained`, which turns most of them back.
    others=(
        (".hc_head.hc_", ".hc_head."),
        (".self_attn.norm.", ".self_attn.kv_norm."),
        (".compressor.indexer.scorer.", ".indexer."),
        (".compressor.indexer.q_b_proj.", ".indexer.q_b_proj."),
        (".compressor.indexer.", ".indexer.compressor."),
    ),
    # The multi-token prediction module.
    skipped=("^mtp.", "^model.mtp."),
)
