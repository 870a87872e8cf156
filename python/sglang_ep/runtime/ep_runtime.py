"""`EpRuntime`: the one owner of a rank's balancing state. It is the same on a GPU and on the CPU."""

import functools
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
from sglang.srt.layers.moe.utils import is_moe_input_scattered_across_dp_ranks
from sglang.srt.runtime_context import get_exec, get_parallel, get_server_args

from sglang_ep.config import ON, SHADOW, EpConfig, LaunchError
from sglang_ep.eplb.decode_tables import DecodeTables
from sglang_ep.eplb.maps import logical_counts
from sglang_ep.eplb.meter import BalanceMeter
from sglang_ep.eplb.mode import ModeSwitch
from sglang_ep.eplb.rebalancer import Rebalancer
from sglang_ep.eplb.shadow import Shadow
from sglang_ep.eplb.steps import DECODE, PREFILL
from sglang_ep.kernels.balance import Tokens
from sglang_ep.kernels.cpu.warm_up import one_compiler_at_a_time
from sglang_ep.layers.moe.balancer import Balancer, StepCounts
from sglang_ep.layers.moe.expert_tensors import expert_tensors, possible_expert_tensors
from sglang_ep.layers.moe.holdings import SlotUse
from sglang_ep.layers.moe.layout import live_placements, placed_layers, placed_rows
from sglang_ep.layers.moe.moonep.base import MoonEP, PrefetchTotals
from sglang_ep.layers.moe.moonep.copies import SlotCopier
from sglang_ep.layers.moe.moonep.exact import ExactSlots
from sglang_ep.models import MODEL_FILES
from sglang_ep.runtime.parts import Builder, describe_deployment, log_once, make_observer
from sglang_ep.runtime.probe import Probe, served_phases
from sglang_ep.runtime.startup_check import SKIP_HINT, LayerCheck

_LISTED = "routed_experts_weights_of_layer"


class EpRuntime:
    """Every rank builds one after the weights load and before the KV cache is sized, and calls it round every step.

    Each part but the observer and the switch is None if the launch does not use it.
    """

    current: "EpRuntime | None" = None

    def __init__(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        parallel, self.config = get_parallel(), EpConfig.of(get_server_args())
        self._metadata, plan = get_global_expert_location_metadata(), self.config.plan
        self._device = self._metadata.physical_to_logical_map.device
        self._model, self.rows, self.observer = model, placed_rows(self._metadata), make_observer(self.config)
        self.deployment = describe_deployment(self.config, self.rows, self._device)
        # SGLang otherwise hands a control request to all ranks between the same two steps.
        apart = parallel.enable_dp_attention_local_control_broadcast
        self.switch = ModeSwitch(self.config.ep_mode, parallel.tp_group.cpu_group if apart else None)
        self._builder: Builder | None = None
        self._shadow: Shadow | None = None
        self._copier: SlotCopier | None = None
        self.balancer: Balancer | None = None
        self.tables: DecodeTables | None = None
        self.moonep: MoonEP | None = None
        self.meter: BalanceMeter | None = None
        self.rebalancer: Rebalancer | None = None
        self._counts: StepCounts | None = None
        self._tensors: dict[int, list[torch.Tensor]] = {}
        self._prefetch_reported, self._prefill = PrefetchTotals(), False
        # With no all-to-all every rank routes every token. Each then counts only its own, which are this many.
        self.same_tokens = parallel.tp_size > 1 and not is_moe_input_scattered_across_dp_ranks()
        self._own_tokens = torch.zeros((), dtype=torch.int32, device=self._device) if self.same_tokens else None
        # Some model files do not list their experts' weights for SGLang's own EPLB.
        unlisted = get_exec().moe.enable_eplb and not hasattr(model, _LISTED)
        self.layers = placed_layers(model, self.rows) if plan.balanced or plan.incremental or unlisted else {}
        if unlisted:
            # SGLang reads only the keys: the `runtime` patch gives it the tensors of the moment.
            vars(model)[_LISTED] = dict.fromkeys(self.layers)
        if self.layers:
            row = sum(tensor[0].nbytes for layer in self.layers for tensor in self.tensors_of(layer))
            self.observer.takes("replicas", row * get_exec().moe.ep_num_redundant_experts // self.rows.ranks)
        if self.config.measures:
            self._build(model_config)
        self._enter_mode()

    @property
    def runs_our_file(self) -> bool:
        return type(self._model).__module__ in MODEL_FILES.values()

    def _build(self, model_config: ModelConfig) -> None:
        plan = self.config.plan
        self._builder = builder = Builder(
            self.deployment, model_config, self.rows, self.layers, self.tensors_of, self.observer, self._device
        )
        self.meter = builder.meter
        if plan.balanced:
            self.balancer = builder.balancer(self.same_tokens)
            self.tables = None if self.deployment.plans_decode else builder.tables(self.balancer)
        if self.balancer and plan.moonep:
            self._copier = builder.copier(self.balancer)
            slots_changed = self.tables.experts_moved if self.tables else lambda: None
            self.moonep = builder.moonep(self.balancer, self._copier, slots_changed)
        if plan.incremental:
            self.rebalancer = builder.rebalancer(self.placed_tensors)
        with one_compiler_at_a_time():
            builder.compile(self.balancer, self.tokens(None, 1, None))

    def _enter_mode(self) -> None:
        mode = self.switch.mode
        if self._shadow:
            self._shadow.stop()
        if not self._builder:
            self.observer.mode_changed(mode)
            return
        # So that no window, and no figure, has steps of two modes.
        self._builder.meter.end_window()
        self._builder.rank_sum.afterwards(functools.partial(self.observer.mode_changed, mode))
        self._builder.meter.paused = mode != ON
        if self.rebalancer:
            self.rebalancer.paused = mode != ON
        if self.balancer:
            self.balancer.pause(mode != ON)
        self._shadow = self._builder.shadow(self.balancer) if mode == SHADOW else None

    def splits(self, prefill: bool) -> bool:
        """Whether a router's batch, which is a prefill or not, takes the local split."""
        if self.balancer and self.balancer.slot_use is SlotUse.SPLIT and self.moonep and self.moonep.prefill is False:
            # Nothing fills the shared slots in this step, whatever its batch has become.
            return False
        return prefill and not self.config.plans_batches

    def before_step(self, own_tokens: int, prefill: bool) -> None:
        """own_tokens: the real tokens of this rank's DP replica. prefill: whether any rank has any."""
        self._counts, self._prefill = None, prefill
        if self.switch.before_step():
            log_once("sglang-ep's mode is %s from step %d", self.switch.mode, self.switch.since)
            self._enter_mode()
        if self._own_tokens is not None:
            self._own_tokens.fill_(own_tokens if get_parallel().attn_tp_rank == 0 else 0)
        if not self.balancer:
            return
        self.balancer.clear_counts()
        live = self._metadata.physical_to_logical_map_cpu.numpy()
        if len(moved := np.flatnonzero((live != self.balancer.placements).any(axis=1))):
            self.balancer.place(moved, live[moved].astype(np.int64))
            if self.tables:
                self.tables.experts_moved()
        for part in (self.moonep, self.tables):
            if part:
                part.before_step(prefill)

    def tokens(self, live: torch.Tensor | None, total: int, by_replica: Sequence[int] | None) -> Tokens:
        """For a router's batch of `total` tokens. by_replica: each DP replica's part of them, None if all are equal."""
        if self._own_tokens is None:
            return Tokens(live)
        parallel = get_parallel()
        replica = parallel.attn_dp_rank
        first = sum(by_replica[:replica]) if by_replica else total * replica // parallel.attn_dp_size
        return Tokens(live, first, self._own_tokens)

    def step_counts(self) -> StepCounts | None:
        """Of the step that has just run: the balancer's, or else what the recorder has given to `recorded`."""
        if self._counts is None and self.balancer:
            self._counts = self.balancer.step_counts()
        return self._counts

    def recorded(self, by_slot: torch.Tensor) -> None:
        """by_slot: [layers, slots] where SGLang's own dispatch has sent this step's routes."""
        by_slot, metadata = by_slot.to(self._device, torch.int32), self._metadata
        by_expert = logical_counts(by_slot, metadata.physical_to_logical_map, metadata.num_logical_experts)
        self._counts = StepCounts(by_expert, by_slot, by_slot)

    def after_step(self) -> None:
        if self.meter and (counts := self.step_counts()):
            phase, alone = PREFILL if self._prefill else DECODE, self.deployment.plans_decode
            self.meter.add(counts, phase, alone=alone)
            if self._shadow:
                self._shadow.add(counts.by_expert, phase, alone=alone)
        if self.observer.file:
            self.observer.file.check_deadline()
        if self.moonep:
            self.moonep.after_step()
            self._report(self.moonep)
        if self.rebalancer and self._counts:
            self.rebalancer.after_step()

    def weights_changed(self) -> None:
        """An update may replace any tensor, and leaves every copy of an expert out of date."""
        self._tensors = {}
        for part in (self.moonep, self.rebalancer):
            if part:
                part.weights_changed()

    def tensors_of(self, layer: int) -> list[torch.Tensor]:
        """A layer's per-expert tensors, each [rows, ...]."""
        if layer not in self._tensors:
            self._tensors[layer] = list(expert_tensors(self.layers[layer]).values())
        return self._tensors[layer]

    def placed_tensors(self) -> dict[int, list[torch.Tensor]]:
        return {layer: [tensor[: self.rows.placed] for tensor in self.tensors_of(layer)] for layer in self.layers}

    @torch.no_grad()
    def check(self) -> None:
        """The start-up check, on the first layer of each kind. Every rank calls this, before the first step."""
        if self.config.ep_skip_startup_check or not (self.balancer or self.rebalancer) or self.rows.ranks == 1:
            return
        if get_server_args().load_format == "dummy":
            log_once("The start-up check is skipped, since with dummy weights an expert's replicas differ")
            return
        started, kinds = time.perf_counter(), dict[object, int]()
        for index, layer in sorted(self.layers.items()):
            shapes = [(name, tensor.dtype, tensor.shape) for name, tensor in expert_tensors(layer).items()]
            kinds.setdefault((type(layer.quant_method), *shapes), index)
        for index in kinds.values():
            for prefill in served_phases():
                self._check_layer(index, prefill)
        log_once("The start-up check passed in %.1f s", time.perf_counter() - started)

    def _check_layer(self, index: int, prefill: bool) -> None:
        layer, parallel = self.layers[index], get_parallel()
        block = next(module for module in self._model.modules() if layer in module.children())
        probe = Probe(block, layer, self.rows, self._device, prefill)
        check = LayerCheck(
            layer=index,
            backend=probe.backend,
            rows=self.rows,
            placement=live_placements()[index],
            compute=probe,
            tensors=self.tensors_of(index),
            candidates=functools.partial(possible_expert_tensors, layer),
            group=parallel.tp_group.cpu_group,
            rank=parallel.moe_ep_rank,
        )
        try:
            check.run(self._copier, self.rebalancer.staging if self.rebalancer else None)
        except LaunchError:
            raise
        except Exception as error:
            raise LaunchError(
                f"sglang-ep's start-up check could not run layer {index}, with {probe.backend} "
                f"({type(error).__name__}: {error}). {SKIP_HINT}"
            ) from error

    def _report(self, moonep: MoonEP) -> None:
        now, before = replace(moonep.totals), self._prefetch_reported
        if now != before:
            self.observer.prefetched(now.copies - before.copies, now.slot_hits - before.slot_hits)
        self._prefetch_reported = now
        if isinstance(moonep, ExactSlots) and moonep.seconds:
            self.observer.planned("step", moonep.seconds)
            moonep.seconds = 0.0
