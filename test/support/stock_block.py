"""SGLang's own DeepSeek MoE block on two ranks, behind our balancer, beside its dense reference."""

import contextlib
import functools
import json
import time
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from sglang.srt.batch_overlap.operations import _StateDict
from sglang.srt.configs.shared_experts import SharedExpertsConfig
from sglang.srt.environ import envs
from sglang.srt.eplb import expert_location
from sglang.srt.layers.dp_attention import get_dp_global_num_tokens, set_is_extend_in_batch
from sglang.srt.layers.moe import get_moe_a2a_backend
from sglang.srt.layers.moe.utils import is_tbo_enabled
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.model_runner_components import moe_ep_setup
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.runtime_context import get_exec, get_model, get_parallel

from devtools.runtime import model_config, on_ranks
from sglang_ep.balancing.eplb.migration import MoveOrder
from sglang_ep.balancing.sender import WeightSender
from sglang_ep.distributed.transport import Transport
from sglang_ep.kernels.balance import BY_RANK
from sglang_ep.layers.moe.layout import expert_tensors, live_placements
from sglang_ep.runtime import EpRuntime
from sglang_ep.runtime.sglang_eplb import switch_layer
from support.checkpoints import RELEASED_V3_KEYS, VOCABULARY, deepseek_v3_config
from support.dense_moe import EXPERTS, HIDDEN, SCALE, TOP_K, WIDTH, DenseMoE, random_tokens
from support.draft import building_a_draft

BALANCED = ("--moe-a2a-backend", "deepep", "--ep-dispatch-algorithm", "balanced")
HASHED, SCORED = 0, 1
# The hot experts, 0 and 4, are on one rank, and experts 1 to 3 are on both. Reversed, every row has another expert.
PLACEMENT = [0, 1, 2, 3, 0, 4, 5, 6, 7, 1, 2, 3]
_LAYERS = 4
_HALF_STEPS = "gate select_experts dispatch_a shared_experts dispatch_b experts combine_a combine_b output"


def on_two_ranks(folder, flags, function, *args):
    """The launch's model gives only the placement's shape."""
    shape = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "n_routed_experts": EXPERTS}
    deepseek_v3_config(**RELEASED_V3_KEYS, **shape, dtype="bfloat16", num_experts_per_tok=TOP_K).save_pretrained(folder)
    (placed := folder / "placement.json").write_text(json.dumps({"physical_to_logical_map": [PLACEMENT] * _LAYERS}))
    common = ("--tp", "2", "--ep-num-redundant-experts", "4", "--init-expert-location", str(placed))
    common += ("--enable-eplb", "--eplb-algorithm", "incremental")
    return on_ranks(folder, (*common, *flags), _with_placement, function, args, ranks=2)


def _with_placement(function, args):
    envs.SGLANG_OPT_USE_FUSED_HASH_TOPK.set(False)
    metadata = expert_location.compute_initial_expert_location_metadata(model_config(), get_parallel().moe_ep_rank)
    expert_location.set_global_expert_location_metadata(metadata)
    with torch.no_grad():
        return function(*args)


def _switch(layer, placement):
    metadata = expert_location.get_global_expert_location_metadata()
    switch_layer(metadata, layer, placement, rank=get_parallel().moe_ep_rank, nodes=1)


class Batch:
    """What the routers and our patches read of a `ForwardBatch`."""

    global_num_tokens_cpu = moe_dp_real_rows = None

    def __init__(self, prefill, input_ids, live):
        self.is_extend_in_batch, self.forward_mode = prefill, ForwardMode.EXTEND if prefill else ForwardMode.DECODE
        self.input_ids, self._live = input_ids, torch.tensor(live, dtype=torch.int32, device=input_ids.device)

    def moe_num_token_non_padded(self):
        return self._live

    def context(self):
        return forward_context(ForwardContext(None), forward_batch=self)


@dataclass(frozen=True)
class Model:
    """form: of the routed experts, and of the shared one if that is fused with them."""

    form: str = "bf16"
    kind: str = "deepseek_v4"
    layer: int = SCORED
    fused: bool = False
    dtype: torch.dtype = torch.bfloat16

    @property
    def config(self):
        v3 = self.kind == "deepseek_v3"
        return SimpleNamespace(
            **{"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "vocab_size": VOCABULARY, "hidden_act": "silu"},
            **{"n_routed_experts": EXPERTS, "n_shared_experts": 1, "num_experts_per_tok": TOP_K, "n_group": 1},
            **{"topk_group": 1, "topk_method": "noaux_tc", "norm_topk_prob": True, "routed_scaling_factor": SCALE},
            **{"scoring_func": "sigmoid" if v3 else "sqrtsoftplus", "swiglu_limit": None if v3 else 5.0},
            **{"model_type": self.kind, "num_hash_layers": 0 if v3 else 1},
        )

    @property
    def quantisation(self):
        from sglang.srt.layers.quantization.fp8 import Fp8Config
        from sglang.srt.layers.quantization.modelopt_quant import ModelOptFp4Config

        shared = [f"mlp.shared_experts.{name}_proj" for name in ("gate_up", "gate", "up", "down")]
        if self.form == "nvfp4":
            return ModelOptFp4Config(True, None, 16, shared, {})
        fp4 = self.form == "fp4"
        return None if self.form == "bf16" else Fp8Config(True, "dynamic", shared, [128, 128], is_fp4_experts=fp4)

    def scope(self):
        fills = self.fused and get_exec().moe.enable_waterfill
        layout = SharedExpertsConfig(num_fused_shared_experts=int(self.fused), use_waterfill=fills)
        return get_model().override(shared_experts=layout)


class Block:
    """Build and run it inside `model.scope()`. A target starts a runtime of its own, which a later draft shares."""

    def __init__(self, model, device="cpu", draft=False, alt_stream=None):
        from sglang.srt.models.deepseek_v2 import DeepseekV2MoE

        self.model, self.device, self.rank = model, device, get_parallel().moe_ep_rank
        if not draft:
            _switch(model.layer, np.array(PLACEMENT))
        options = {"is_nextn": draft, "is_deepseek_v4": model.kind != "deepseek_v3", "alt_stream": alt_stream}
        with (
            set_default_torch_dtype(model.dtype),
            torch.device(device),
            building_a_draft() if draft else contextlib.nullcontext(),
        ):
            self.module = DeepseekV2MoE(model.config, model.layer, model.quantisation, "mlp", **options)
        self.experts = self.module.experts
        moe_ep_setup.prepare_moe_topk(model=self.module, model_config=model_config())
        # In float32, since logits in BF16 often tie.
        self.module.gate.forward = lambda hidden, *_, **__: hidden.float() @ self.module.gate.weight.float().T
        self.load(seed=0)
        if not draft:
            EpRuntime.current = EpRuntime(self.module, model_config())
        self.runtime = EpRuntime.current

    def load(self, seed):
        """Through SGLang's loaders and post-processing, over parameters that start as NaN where they can."""
        model, module, experts = self.model, self.module, self.experts
        shared_form = model.form if model.fused else "bf16"
        self.dense = dense = _dense(seed, model.form, shared_form, model.config.scoring_func, model.config.swiglu_limit)
        module.gate.weight.copy_(dense.router)
        if module.is_hash:
            module.topk.tid2eid.copy_(dense.hashed)
        else:
            module.gate.e_score_correction_bias.copy_(dense.bias)
        experts.w13_weight.view(torch.uint8).fill_(255)
        for expert, shards in enumerate(dense.stored[: EXPERTS + model.fused]):
            for shard, tensors in shards.items():
                for suffix, tensor in tensors.items():
                    name = f"{'w2' if shard == 'w2' else 'w13'}_{suffix}"
                    experts.weight_loader(getattr(experts, name), tensor, name, shard, expert)
        if shared := module.shared_experts:
            gate, up, down = (tensors["weight"] for tensors in dense.stored[-1].values())
            shared.gate_up_proj.weight_loader(shared.gate_up_proj.weight, torch.cat((gate, up)))
            shared.down_proj.weight_loader(shared.down_proj.weight, down)
        experts.quant_method.process_weights_after_loading(experts)

    def move(self, leave_out=None):
        """Reverse the placement, a few moves at a time. leave_out: the name of a tensor that stays behind."""
        layer, rank = self.model.layer, self.runtime.rank
        old, tensors = live_placements()[layer], expert_tensors(self.experts)
        taken = [tensor for name, tensor in tensors.items() if name != leave_out]
        mover = WeightSender(Transport(get_parallel().moe_ep_group.device_group), lambda _: taken, 0, rank.rows.placed)
        mover.reserve([layer])
        migration = MoveOrder(old[None], old[None, ::-1], 2, 2, budget=3)
        while not migration.done:
            mover.stage(migration.advance()[0])
        with self.runtime.sglang_moves_experts():
            mover.commit(0)
            _switch(layer, old[::-1].copy())
        if leave_out:
            # Its caller is to see the wrong result.
            self.runtime.weights_reset()

    def step(self, seed, tokens, prefill=True, padding=0):
        """tokens: each rank's. With no all-to-all, both have the first rank's."""
        source = 0 if get_moe_a2a_backend().is_none() else self.rank
        live = tokens[source]
        torch.manual_seed(2 * seed + source)
        hidden, ids = random_tokens(live + padding), torch.randint(VOCABULARY, (live + padding,))
        expected, chosen = self.dense(hidden[:live], ids[:live] if self.module.is_hash else None)

        set_is_extend_in_batch(prefill)
        self.runtime.before_step(live, prefill)
        run = self._run_in_halves if is_tbo_enabled() else self._run
        actual = run(hidden.to(self.device, self.model.dtype, copy=True), ids.to(self.device), live, prefill).cpu()
        assert (actual.shape, actual.dtype) == (hidden.shape, self.model.dtype)

        errors = (actual[:live] - expected).norm(dim=1) / expected.norm(dim=1)
        # With no all-to-all, the routes are counted once between the ranks.
        wanted = chosen.flatten().bincount(minlength=EXPERTS) * (source == self.rank)
        by_expert, routed, computed = (
            _over_ranks(counts[self.model.layer]) for counts in self.runtime.rank.step_counts()[:3]
        )
        shared = _over_ranks(self.runtime.rank.step_counts().traffic[self.model.layer, BY_RANK:])
        self.runtime.after_step()
        self.runtime.stop_on_mismatch()
        return {
            "shared": shared.tolist(),
            "error": errors.nan_to_num(torch.inf).max().item() if live else 0.0,
            "chosen": _over_ranks(wanted).tolist(),
            "counted": by_expert.tolist(),
            "routed peak": int(routed.view(2, -1).sum(dim=1).max()),
            "computed peak": int(computed.view(2, -1).sum(dim=1).max()),
        }

    def serve(self, reload):
        """Each step's findings, by name."""
        self.runtime.balancer.clear_counts()
        before = live_placements(), self.runtime.balancer.held.copy(), get_dp_global_num_tokens()
        self.runtime.check()
        np.testing.assert_equal((live_placements(), self.runtime.balancer.held, get_dp_global_num_tokens()), before)
        assert not self.runtime.balancer.step_counts().computed.any()
        steps = {"first": self.step(0, (120, 110))}
        self._wait_for_slots()
        steps |= {
            "skewed": self.step(0, (120, 110)),
            "padded": self.step(1, (11, 20), padding=5),
            "decode": self.step(4, (7, 8), prefill=False, padding=2),
            "decode, one rank idle": self.step(5, (1, 0), prefill=False),
        }
        if not get_moe_a2a_backend().is_none():
            steps |= {"one rank idle": self.step(2, (0, 9)), "both idle": self.step(3, (0, 0))}
        self.move()
        steps |= {"moved": self.step(6, (110, 120)), "moved, decode": self.step(7, (30, 30), prefill=False)}
        if reload:
            self.runtime.weights_changed()
            self.load(seed=1)
            steps["reloaded"] = self.step(8, (100, 100))
        self.runtime.rank.collectives.afterwards(int).result()
        observer, in_one_kernel = self.runtime.observer, get_moe_a2a_backend().is_megamoe()
        found = {"prefetched": observer.slots.prefetched_routes, "time": observer.times.parts}
        return found | {"steps": steps, "in one kernel": in_one_kernel}

    def _wait_for_slots(self):
        """Takes empty steps until those that are planned ahead have been filled."""
        runtime = self.runtime
        for _ in range(500 if runtime.controller.slots else 0):
            if (runtime.balancer.held[..., runtime.rows.placed :] >= 0).any():
                return
            runtime.before_step(0, prefill=False)
            runtime.after_step()
            time.sleep(0.01)

    def _run(self, hidden, ids, live, prefill):
        batch = Batch(prefill, ids, live)
        with batch.context():
            return self.module(hidden, batch, input_ids_global=ids)

    def _run_in_halves(self, hidden, ids, live, prefill):
        """As two-batch overlap does: both halves are in flight at once."""
        states, middle = [_StateDict(), _StateDict()], live // 2
        for index, (state, part) in enumerate(zip(states, (slice(middle), slice(middle, None)), strict=True)):
            state.hidden_states_mlp_input, state.tbo_subbatch_index = hidden[part].clone(), index
            state.forward_batch = Batch(prefill, ids[part], len(ids[:live][part]))
        for name in _HALF_STEPS.split():
            for state in states:
                with state.forward_batch.context():
                    getattr(self.module, f"op_{name}")(state)
        return torch.cat([state.hidden_states_mlp_output for state in states])


_dense = functools.cache(DenseMoE)


def _over_ranks(counts):
    total = counts.to("cpu", torch.int64, copy=True)
    dist.all_reduce(total, group=get_parallel().tp_group.cpu_group)
    return total


def check(served, tolerance, moonep):
    """served: one rank's result of `Block.serve`."""
    for name, step in served["steps"].items():
        assert step["error"] < tolerance, name
        assert step["counted"] == step["chosen"], name
    for name in {"skewed", "moved", "reloaded"} & set(served["steps"]):
        assert served["steps"][name]["computed peak"] < served["steps"][name]["routed peak"], name
    assert (served["prefetched"] > 0) == moonep
    for phase, parts in served["time"].items():
        assert parts is None if served["in one kernel"] else min(parts["compute"], parts["links"]) > 0, phase
