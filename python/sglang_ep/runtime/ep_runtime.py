"""`EpRuntime`: joins a rank's balancing to SGLang's model and its step. It is the same on a GPU and on the CPU."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.layers.moe.utils import is_moe_input_scattered_across_dp_ranks
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.model_executor.forward_context import get_forward_context, has_forward_context
from sglang.srt.runtime_context import get_exec, get_parallel, get_server_args

from sglang_ep.balancing.audit import AuditError
from sglang_ep.balancing.balancer import StepCounts
from sglang_ep.balancing.controller import Controller
from sglang_ep.balancing.observer import Observer
from sglang_ep.balancing.warm_up import warm_up_for
from sglang_ep.balancing.windows import DECODE, PREFILL
from sglang_ep.config import EpConfig
from sglang_ep.kernels.balance import Tokens
from sglang_ep.kernels.cpu.warm_up import one_compiler_at_a_time
from sglang_ep.layers.moe.layout import expert_tensors, live_placements, placed_layers, placed_rows
from sglang_ep.models import MODEL_FILES
from sglang_ep.planning.loads import arrivals
from sglang_ep.runtime.build import build_rank, log_once
from sglang_ep.runtime.sglang_eplb import SglangsPlanner, logical_counts
from sglang_ep.runtime.startup_check import StartupCheck

_LISTED = "routed_experts_weights_of_layer"


class EpRuntime:
    """Gives the patches a rank's balancing, and the model's layers and tensors.

    Every rank builds one after the weights load and before the KV cache is sized, and calls it round every step.

    layers: the MoE layers whose experts we may move or copy, by index. balancer: None under SGLang's own dispatch.
    """

    current: "EpRuntime | None" = None

    def __init__(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        self.config, self._metadata = EpConfig.of(get_server_args()), get_global_expert_location_metadata()
        self._model, self._device = model, self._metadata.physical_to_logical_map.device
        self._vocabulary = model_config.vocab_size
        self.rows, plan = placed_rows(self._metadata), self.config.plan
        self._tensors: dict[int, list[torch.Tensor]] = {}
        # With no all-to-all every rank routes every token. Each then counts only its own, which are this many.
        self.same_tokens = get_parallel().tp_size > 1 and not is_moe_input_scattered_across_dp_ranks()
        self._own_tokens = torch.zeros((), dtype=torch.int32, device=self._device) if self.same_tokens else None
        # Some model files do not list their experts' weights for SGLang's own EPLB.
        unlisted = get_exec().moe.enable_eplb and not hasattr(model, _LISTED)
        self.layers = placed_layers(model, self.rows) if plan.experts or unlisted else {}
        if unlisted:
            # SGLang reads only the keys: the `runtime` patch gives it the tensors of the moment.
            vars(model)[_LISTED] = dict.fromkeys(self.layers)
        baseline = SglangsPlanner(self.config, model_config) if plan.incremental else None
        self.baseline_algorithm = baseline and baseline.algorithm.name
        self.rank = build_rank(model, model_config, self.layers, self.tensors_of, self.same_tokens, baseline)
        self.balancer, self.audit = self.rank.balancer, self.rank.audit
        with one_compiler_at_a_time():
            self._compile()

    @property
    def controller(self) -> Controller:
        return self.rank.controller

    @property
    def observer(self) -> Observer:
        return self.rank.observer

    @property
    def runs_our_file(self) -> bool:
        return type(self._model).__module__ in MODEL_FILES.values()

    @property
    def why_no_trial(self) -> str | None:
        if not self.config.times_steps:
            return "its launch has nothing of ours to switch on"
        if get_parallel().pp_size > 1:
            return "a pipeline's stages do not share their steps (--pp-size)"
        return None if self.rank.times else "only NVIDIA GPUs and the CPU platform are timed"

    def before_step(self, own_tokens: int, prefill: bool, by_replica: Sequence[int] | None = None) -> None:
        """Begin a step.

        own_tokens: the real tokens of this rank's DP replica. prefill: whether any rank has any.
        by_replica: each DP replica's tokens, if they are known.
        """
        controller, parallel = self.controller, get_parallel()
        mode, trial = controller.mode, controller.trial
        routed = own_tokens if self.same_tokens else -(-own_tokens // parallel.attn_tp_size)
        share = routed / max(sum(by_replica), 1) if by_replica and len(by_replica) > 1 else 0
        self.rank.before_step(PREFILL if prefill else DECODE, routed, share)
        if bool(controller.trial) != bool(trial):
            log_once("sglang-ep's trial has %s at step %d", "ended" if trial else "begun", controller.steps - 1)
        if trial and not controller.trial:
            # After the sums under way, which may hold its last pair of blocks.
            self.rank.collectives.afterwards(self.observer.times.log_trial)
        if controller.mode != mode:
            log_once("sglang-ep's mode is %s from step %d", controller.mode, controller.since)
        if self._own_tokens is not None:
            self._own_tokens.fill_(0 if parallel.attn_tp_rank else own_tokens)

    def tokens(self, total: int, live: torch.Tensor | None = None) -> Tokens:
        """Say which of a router's `total` tokens count. live: those that are not padding, or None for all."""
        if self._own_tokens is None:
            return Tokens(live)
        batch, parallel = current_batch(), get_parallel()
        # With none given, the DP replicas have equal parts.
        by_replica, replica = batch and batch.global_num_tokens_cpu, parallel.attn_dp_rank
        first = sum(by_replica[:replica]) if by_replica else total * replica // parallel.attn_dp_size
        return Tokens(live, first, self._own_tokens)

    def recorded(self, by_slot: torch.Tensor) -> None:
        """Take the step's counts from SGLang's recorder. by_slot: [layers, slots] where the routes went."""
        # A copy, since SGLang's own rebalance zeroes that buffer before the step has ended.
        by_slot, metadata = by_slot.to(self._device, torch.int32, copy=True), self._metadata
        by_expert = logical_counts(by_slot, metadata.physical_to_logical_map, metadata.num_logical_experts)
        self.rank.recorded(StepCounts(by_expert, by_slot, by_slot))

    def after_step(self) -> None:
        self.rank.after_step()
        if self.observer.file:
            self.observer.file.check_deadline()

    @contextmanager
    def sglang_moves_experts(self) -> Iterator[None]:
        """Let SGLang's own EPLB carry out a placement, as it does before a step has ended, and take that up."""
        # The step's counts are by row, so they are read before the rows hold other experts.
        self.rank.step_counts()
        old = live_placements()
        with self.rank.writing_homes():
            yield
        new = live_placements()
        self.observer.moved(int(arrivals(old, new, self.rows.ranks).sum()), new)
        # With no balancer we only measure, and no route goes by the holdings.
        if self.balancer:
            self.controller.follow(new)

    def stop_on_mismatch(self) -> None:
        """Raise if the audit has found one. SGLang then ends every process of the server."""
        if self.audit and (fault := self.audit.fault()):
            raise AuditError(f"sglang-ep's audit stops the server, since its answers would be wrong: {fault}")

    def weights_changed(self) -> None:
        """Get ready for an update, which may replace any tensor."""
        self._tensors = {}
        self.rank.weights_changed()

    def weights_reset(self) -> None:
        """Take note that the tensors have been overwritten with no meaning, until an update restores them."""
        if self.audit:
            self.audit.weights_changed()

    def layer_reloaded(self, layer: int) -> None:
        """Put a layer's new tensors in pages at once: that frees the old ones, and a graph may be captured next."""
        if self.rank.peers:
            self.rank.peers.paged.adopt(layer, list(expert_tensors(self.layers[layer]).values()))

    def tensors_of(self, layer: int) -> list[torch.Tensor]:
        """List a layer's per-expert tensors, each [rows, ...]."""
        if layer not in self._tensors:
            self._tensors[layer] = list(expert_tensors(self.layers[layer]).values())
        return self._tensors[layer]

    def placed_tensors(self) -> dict[int, list[torch.Tensor]]:
        return {layer: [tensor[: self.rows.placed] for tensor in self.tensors_of(layer)] for layer in self.layers}

    def check(self) -> None:
        """Run the start-up check. Every rank calls this, before the first step."""
        if self.audit:
            started = time.perf_counter()
            tokens = StartupCheck(self, self._model, self._vocabulary).run()
            log_once("The start-up check passed in %.1f s, on %d tokens", time.perf_counter() - started, tokens)

    def _compile(self) -> None:
        """Compile all that a step or a planner would otherwise wait for. This has no collective."""
        for top_k in {layer.top_k - layer.num_fused_shared_experts for layer in self.layers.values()}:
            if self.balancer:
                self.balancer.warm_up(top_k, self.tokens(1))
        if self.config.measures:
            warm_up_for(self.rank.deployment, self.rank.holdings)


def current_batch() -> ForwardBatch | None:
    """Return the running `ForwardBatch`, or the micro-batch under two-batch overlap.

    SGLang's forward context does not expose it, so it is taken from a bound method.
    """
    method = get_forward_context().moe_num_token_non_padded if has_forward_context() else None
    return getattr(method, "__self__", None)


def has_prefill(batch: ForwardBatch) -> bool:
    """Say whether any rank prefills in this batch's step. All ranks give the same answer."""
    return bool(batch.is_extend_in_batch or batch.forward_mode.is_extend_without_speculative())
