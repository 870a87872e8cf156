"""How each family's checkpoints spell the names of our models' weights."""

from sglang_ep.models.loading.names import Naming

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
