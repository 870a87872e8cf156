"""SGLang's own MoE block, as its V4 file builds it, on gloo ranks: with our CPU layer, or with our GPU layer."""

import json
from types import SimpleNamespace

import numpy as np
import torch
from torch.nn.functional import softplus

from devtools.runtime import model_config, on_ranks
from support.checkpoints import RELEASED_V3_KEYS, VOCABULARY, deepseek_v3_config
from support.fake_gemms import dequantise, swiglu

EXPERTS, TOP_K, SCALE, LIMIT = 8, 2, 2.5, 10.0
# DeepEP and DeepGEMM take no smaller sizes.
HIDDEN, WIDTH = (2048, 512) if torch.cuda.device_count() else (128, 128)
HASHED, SCORED = 0, 1
# Expert 0 is twice on the first rank, and experts 1 to 3 are on both.
PLACEMENT = [0, 1, 2, 3, 0, 4, 5, 6, 7, 1, 2, 3]


def on_two_ranks(folder, flags, function, *args):
    """The launch's model gives only the placement's shape."""
    shape = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "n_routed_experts": EXPERTS}
    deepseek_v3_config(**RELEASED_V3_KEYS, **shape, dtype="bfloat16", num_experts_per_tok=TOP_K).save_pretrained(folder)
    (placed := folder / "placement.json").write_text(json.dumps({"physical_to_logical_map": [PLACEMENT] * 4}))
    common = ("--tp", "2", "--ep-num-redundant-experts", "4", "--init-expert-location", str(placed))
    return on_ranks(folder, (*common, *flags), _with_placement, function, args, ranks=2)


def _with_placement(function, args):
    from sglang.srt.environ import envs
    from sglang.srt.eplb import expert_location
    from sglang.srt.runtime_context import get_parallel

    envs.SGLANG_OPT_USE_FUSED_HASH_TOPK.set(False)
    metadata = expert_location.compute_initial_expert_location_metadata(model_config(), get_parallel().moe_ep_rank)
    expert_location.set_global_expert_location_metadata(metadata)
    with torch.no_grad():
        return function(*args)


def stored_matrix(form, rows, columns):
    """(values, scales). Scales differ by a factor of up to four, from expert to expert and block to block."""
    if form == "fp8":
        values = torch.randn(rows, columns).to(torch.float8_e4m3fn)
        return values, 4 ** (torch.rand(rows // 128, columns // 128) - 0.5) * columns**-0.5
    if form == "fp4":
        values = torch.randint(-128, 128, (rows, columns // 2), dtype=torch.int8)
        return values, 2.0 ** torch.randint(-6, -3, (rows, columns // 32))
    return (torch.randn(rows, columns) * columns**-0.5).bfloat16(), None


class Block:
    """form: of the routed experts, and of the shared one if that is fused with them."""

    def __init__(self, layer, form="bf16", fused=False, limit=LIMIT, dtype=torch.bfloat16, device="cpu"):
        from sglang.srt.layers.quantization.fp8 import Fp8Config
        from sglang.srt.model_loader.utils import set_default_torch_dtype
        from sglang.srt.models.deepseek_v2 import DeepseekV2MoE

        self.layer, self.form, self.fused, self.limit, self.dtype = layer, form, fused, limit, dtype
        config = SimpleNamespace(
            **{"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "vocab_size": VOCABULARY, "hidden_act": "silu"},
            **{"n_routed_experts": EXPERTS, "n_shared_experts": 1, "num_experts_per_tok": TOP_K},
            **{"n_group": 1, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sqrtsoftplus"},
            **{"norm_topk_prob": True, "routed_scaling_factor": SCALE, "swiglu_limit": limit, "num_hash_layers": 1},
        )
        quantisation = None
        if form != "bf16":
            shared = [f"mlp.shared_experts.{name}_proj" for name in ("gate_up", "gate", "up", "down")]
            quantisation = Fp8Config(True, "dynamic", shared, [128, 128], is_fp4_experts=form == "fp4")
        with set_default_torch_dtype(dtype), torch.device(device):
            self.module = DeepseekV2MoE(config, layer, quantisation, "mlp", is_deepseek_v4=True)
        self.experts, self.device = self.module.experts, device
        self.load(seed=0)

    def load(self, seed):
        """Through SGLang's loader and post-processing, over parameters that start as NaN where they can."""
        torch.manual_seed(seed)
        module, experts = self.module, self.experts
        self.router, self.bias = (torch.randn(EXPERTS, HIDDEN) * HIDDEN**-0.5).bfloat16(), torch.zeros(EXPERTS)
        # Most routes go to experts 4 and 0, which only the first rank has.
        self.bias[[0, 4]] = torch.tensor([0.5, 2.0])
        self.hashed = (torch.rand(VOCABULARY, EXPERTS) + self.bias).topk(TOP_K).indices
        module.gate.weight.copy_(self.router)
        if self.layer == HASHED:
            module.topk.tid2eid.copy_(self.hashed)
        else:
            module.gate.e_score_correction_bias.copy_(self.bias)

        shapes = {"w1": (WIDTH, HIDDEN), "w3": (WIDTH, HIDDEN), "w2": (HIDDEN, WIDTH)}
        forms = [self.form] * EXPERTS + [self.form if self.fused else "bf16"]
        stored = [{name: stored_matrix(form, *shapes[name]) for name in shapes} for form in forms]
        self.matrices = [[dequantise(*pair) for pair in expert.values()] for expert in stored]
        experts.w13_weight.view(torch.uint8).fill_(255)
        for expert, matrices in enumerate(stored[: EXPERTS + self.fused]):
            for shard, pair in matrices.items():
                for suffix, tensor in zip(("weight", "weight_scale_inv"), pair, strict=True):
                    if tensor is not None:
                        name = f"{'w2' if shard == 'w2' else 'w13'}_{suffix}"
                        experts.weight_loader(getattr(experts, name), tensor, name, shard, expert)
        if not self.fused:
            gate, up, down = self.matrices[-1]
            module.shared_experts.gate_up_proj.weight.copy_(torch.cat((gate, up)))
            module.shared_experts.down_proj.weight.copy_(down)
        experts.quant_method.process_weights_after_loading(experts)
        experts.weights_changed()

    def step(self, seed, tokens, prefill=True):
        """Returns the worst token's error, relative to its dense result."""
        from sglang.srt.layers.dp_attention import set_is_extend_in_batch

        set_is_extend_in_batch(prefill)
        torch.manual_seed(seed * 2 + self.experts.moe_ep_rank)
        hidden, ids = (3 * torch.randn(tokens, HIDDEN)).to(self.dtype), torch.randint(VOCABULARY, (tokens,))
        # In float32 for both, since logits in BF16 often tie.
        logits = hidden.float() @ self.router.float().T
        router = self.module.gate.register_forward_hook(lambda *_: logits.to(self.device, copy=True))
        actual = self.module(hidden.to(self.device, copy=True), input_ids_global=ids.to(self.device)).cpu()
        router.remove()
        assert (actual.shape, actual.dtype) == (hidden.shape, hidden.dtype)
        if not tokens:
            return 0.0
        expected = self._dense(hidden.float(), ids, logits)
        return ((actual - expected).norm(dim=1) / expected.norm(dim=1)).max().item()

    def _dense(self, hidden, ids, logits):
        scores = softplus(logits).sqrt()
        chosen = self.hashed[ids] if self.layer == HASHED else (scores + self.bias).topk(TOP_K).indices
        mix = torch.zeros_like(scores).scatter_(1, chosen, scores.gather(1, chosen))
        mix = torch.cat((SCALE * mix / mix.sum(dim=1, keepdim=True), torch.ones(len(mix), 1)), 1)
        outputs = [swiglu(hidden @ torch.cat((gate, up)).T, self.limit) @ down.T for gate, up, down in self.matrices]
        return torch.einsum("te,eth->th", mix, torch.stack(outputs))

    def attach_table(self):
        """One that splits experts 1 to 3 over the ranks, and sends expert 0 to its second slot."""
        from sglang_ep.layers.moe.table import LayerTable
        from sglang_ep.planning.replica_table import TURNS, unplanned_table

        placement = self.experts.placement
        table = unplanned_table(placement[None])[0]
        for slot, expert in enumerate(placement):
            replicas = np.flatnonzero(placement == expert)
            table[slot, :TURNS] = np.resize(replicas if expert else replicas[-1:], TURNS)
        counts = torch.zeros(int(placement.max()) + 1, dtype=torch.int32, device=self.device)
        self.experts.table = LayerTable(torch.from_numpy(table).to(self.device), counts, self.experts.moe_ep_rank)

    def serve(self, decode, reload=True):
        """Skewed prefills, ranks with no tokens, decode steps, and new weights."""
        rank = self.experts.moe_ep_rank
        errors = [self.step(0, 150), self.step(1, 9 * rank), self.step(2, 0)]
        if decode:
            self.attach_table()
            errors += [self.step(3, 7, prefill=False), self.step(4, rank, prefill=False), self.step(5, 40)]
        if reload:
            self.load(seed=1)
            errors.append(self.step(6, 60))
        return {
            "errors": errors,
            "stats": self.experts.planner.stats,
            "looked up": int(self.experts.table.counts.sum()) if decode else None,
            "rows for EPLB": {len(tensor) for tensor in self.module.get_moe_weights()},
            "layer": type(self.experts).__name__,
        }
