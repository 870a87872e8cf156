"""Serve made-up batches through the real controller, and compare each block's results with its reference.

The audit checks every step here, and every expert that the controller moves or copies, in all layers.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn
from unittest.mock import patch

import numpy as np
import torch
from sglang.srt.environ import envs
from sglang.srt.layers.moe import get_deepep_mode, get_moe_a2a_backend, get_moe_runner_backend
from sglang.srt.layers.moe.utils import is_tbo_enabled
from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule, get_server_args

from sglang_ep.balancing.holdings import LogicalIds
from sglang_ep.config import BASELINE, LaunchError
from sglang_ep.layers.moe.cpu_method import runs_on_cpu
from sglang_ep.layers.moe.dispatcher import StandardInputDispatcher
from sglang_ep.layers.moe.layout import expert_tensors
from sglang_ep.runtime.startup_reference import (
    Block,
    FirstSlots,
    MadeUpBatch,
    Reference,
    from_all_ranks,
    in_micro_batches,
    reference_of,
)

logger = logging.getLogger(__name__)

if TYPE_CHECKING:
    from sglang_ep.runtime.ep_runtime import EpRuntime


# A rank's batches are drawn from so many tokens, so that a large batch needs no more reference than a small one.
_DISTINCT_TOKENS = 32
_USUAL_TOKENS, _PADDING, _MOST_IN_DECODE, _MOST_IN_PREFILL = 45, 3, 128, 4096
_CPU_MULTIPLICATIONS, _LEAST_LARGE = 2**32, 530
# Of a result's norm, by the bytes of its values. Quantised activations round by the batch that they are in.
_ROUNDING, _QUANTISED_ROUNDING = {4: 0.001, 2: 0.02}, 0.15
# Of the tokens. Near ties in a router leave out far fewer.
_LEAST_COMPARED = 0.25


class _Routes(NamedTuple):
    """What the audit was given for a batch, [tokens, top_k] on the host."""

    experts: torch.Tensor
    rows: torch.Tensor


class _Expected(NamedTuple):
    reference: Reference
    routes: _Routes


class StartupCheck:
    """Every rank runs one before its first step, and all stop alike. It changes no placement and no count."""

    def __init__(self, runtime: "EpRuntime", model: torch.nn.Module, vocabulary: int) -> None:
        assert runtime.audit
        self._runtime, self._rank, self._audit, self._vocabulary = runtime, runtime.rank, runtime.audit, vocabulary
        parents = {child: module for module in model.modules() for child in module.children()}
        every = [Block(layer, parents) for _, layer in sorted(runtime.layers.items())]
        if not all(block.can_run for block in every):
            logger.warning("The start-up check cannot call this model's MoE blocks, so it checks only the weights")
            every = []
        # The last of each kind, since a layer's index that is lost or stale is often right for the first.
        self._blocks = {block.layer.layer_id: block for block in {block.kind: block for block in every}.values()}
        role = get_server_args().disaggregation_mode
        self._phases = [True, False] if role == "null" else [role == "prefill"]
        # With no all-to-all, every rank has the same tokens.
        self._random = np.random.default_rng(0 if runtime.same_tokens else get_parallel().tp_rank)
        self._distinct = min(_DISTINCT_TOKENS, *map(_most_tokens, self._phases))
        self._inputs = {index: self._draw_tokens(block) for index, block in self._blocks.items()}
        self._expected: dict[tuple[int, bool], _Expected] = {}
        self._routes: list[_Routes] = []
        self._when, self._served, self._compared = "as loaded", 0, 0

    @torch.no_grad()
    def run(self) -> int:
        """Return the tokens whose results this rank has compared."""
        audit = self._audit
        audit.weights_loaded()
        self._require(audit.wait_for_fault())
        with self._rank.before_serving(), patch.object(audit, "every_step", True), self._keeping_routes():
            self._take_references()
            self._compare_in_each_state()
        self._when = "as loaded"
        self._require(self._too_few_compared())
        return self._compared

    def _compare_in_each_state(self) -> None:
        controller, placements = self._rank.controller, self._rank.holdings.placements.copy()
        for prefill in self._phases:
            self._step(self._batch(prefill, 1))
            self._step(self._batch(prefill, self._largest(prefill), _PADDING), sorted(self._blocks)[-1:])
        self._usual_steps("as loaded", idle=True)
        if is_tbo_enabled():
            with ExitStack() as halves:
                # SGLang's own dispatcher allows only certain orders of the two halves' calls.
                for layer in (block.layer for block in self._blocks.values()):
                    if isinstance(layer.dispatcher, StandardInputDispatcher):
                        halves.enter_context(patch.object(layer, "forward", partial(in_micro_batches, layer)))
                self._usual_steps("under two-batch overlap")
        for shift in (1, 2) if controller.slots else ():
            self._fill_slots(shift)
            self._usual_steps("with experts in the prefetch slots")
        if controller.eplb:
            self._move(self._moved(placements))
            self._usual_steps("after a rebalance")
        controller.requests.ask_mode(BASELINE)
        self._usual_steps("as the baseline")
        if controller.eplb:
            self._move(placements)
            self._usual_steps("after a rebalance was undone", idle=True)

    def _take_references(self) -> None:
        runtime, rank = self._runtime, self._rank
        with patch.object(runtime, "balancer", runtime.balancer and FirstSlots(rank.holdings, rank.deployment.shared)):
            for index, prefill in ((index, prefill) for index in self._blocks for prefill in self._phases):
                # Only a GPU has another dispatcher and other kernels for decode.
                if runs_on_cpu(self._blocks[index].layer) and (other := self._expected.get((index, not prefill))):
                    self._expected[index, prefill] = other
                    continue
                batch, tokens = (
                    MadeUpBatch(prefill, [self._distinct] * get_parallel().tp_size),
                    np.arange(self._distinct),
                )
                with self._naming_errors(index):
                    reference = reference_of(self._blocks[index].layer, partial(self._run_block, index, tokens, batch))
                self._expected[index, prefill] = _Expected(reference, self._routes[0])
                if not all(from_all_ranks(bool(reference.whole.isfinite().all()))):
                    self._require(self._not_finite(index))
                    self._fail(f"in layer {index}, a result is a NaN or an infinity, though no expert's weight is")

    def _usual_steps(self, when: str, idle: bool = False) -> None:
        """Serve each phase once, with padding. idle: the first DP replica has no tokens, if a server's may not."""
        self._when, parallel = when, get_parallel()
        for prefill in self._phases:
            batch = self._batch(prefill, min(_USUAL_TOKENS, _most_tokens(prefill)), _PADDING)
            if idle and not self._runtime.same_tokens and parallel.attn_dp_size > 1:
                batch.sizes[: parallel.attn_tp_size] = [0] * parallel.attn_tp_size
            self._step(batch)

    def _largest(self, prefill: bool) -> int:
        """A CPU takes seconds over a real model's largest batch, so there the work is limited too."""
        most = _most_tokens(prefill)
        for layer in (block.layer for block in self._blocks.values() if runs_on_cpu(block.layer)):
            a_token = 3 * layer.top_k * layer.w2_weight[0].numel()
            most = min(most, max(_CPU_MULTIPLICATIONS // a_token, _LEAST_LARGE))
        return most

    def _batch(self, prefill: bool, tokens: int, padding: int = 0) -> MadeUpBatch:
        return MadeUpBatch(prefill, [tokens] * get_parallel().tp_size, padding if tokens > padding else 0)

    def _step(self, batch: MadeUpBatch, layers: list[int] | None = None) -> None:
        """Run a step in which only these layers have tokens, or all that are compared."""
        runtime, faults = self._runtime, []
        runtime.before_step(batch.live, batch.prefill)
        for index in sorted(runtime.layers):
            if index in (self._blocks if layers is None else layers):
                tokens = self._random.integers(self._distinct, size=batch.size)
                with self._naming_errors(index):
                    results = self._run_block(index, tokens, batch)
                faults.append(self._difference(index, tokens[: batch.live], batch, results))
            else:
                # Shared slots are filled layer by layer.
                self._rank.before_dispatch(index)
                self._rank.after_dispatch(index)
        runtime.after_step()
        # The audit's comes first, since it names the cause.
        self._require(self._audit.wait_for_fault(), next(filter(None, faults), None))

    def _steps_while(self, busy: Callable[[], bool]) -> None:
        while busy():
            self._step(self._batch(self._phases[0], 0), [])

    def _fill_slots(self, shift: int) -> None:
        """Have the compared layers' slots take experts from the rank before, and others for each shift."""
        rank, slots = self._rank, self._rank.controller.slots
        assert slots
        rows, wanted = rank.rows, rank.holdings.prefetched.copy()
        for index in self._blocks:
            by_node = rank.holdings.placements[index].reshape(-1, rank.deployment.node_size, rows.placed)
            neighbours = np.roll(by_node, (1, shift), axis=(1, 2)).reshape(rows.ranks, -1)
            wanted[index] = neighbours[:, np.arange(rows.prefetch) % rows.placed]
        self._when = "while the prefetch slots were filled"
        slots.fill_with(LogicalIds(wanted))
        self._steps_while(lambda: slots.has_copies)

    def _moved(self, placements: np.ndarray) -> np.ndarray:
        """Send every expert of the compared layers to another rank and row, and one from each rank in the others."""
        rows, moved = self._rank.rows, placements.copy()
        for index in self._runtime.layers:
            slots = np.arange(rows.ranks) * rows.placed + index % rows.placed
            moved[index, slots] = np.roll(placements[index, slots], 1)
            if index in self._blocks:
                moved[index] = np.roll(placements[index], rows.placed + 1)
        return moved

    def _move(self, placements: np.ndarray) -> None:
        eplb, self._when = self._rank.controller.eplb, "during a rebalance"
        assert eplb
        eplb.restore(placements)
        self._steps_while(lambda: eplb.migrator.moving)

    def _draw_tokens(self, block: Block) -> tuple[torch.Tensor, torch.Tensor]:
        layer, device = block.layer, self._rank.experts.device
        hidden = self._random.standard_normal((self._distinct, layer.hidden_size_unpadded), np.float32)
        token_ids = self._random.integers(self._vocabulary, size=self._distinct)
        return torch.from_numpy(hidden).to(device, layer.params_dtype), torch.from_numpy(token_ids).to(device)

    def _run_block(self, index: int, tokens: np.ndarray, batch: MadeUpBatch) -> torch.Tensor:
        self._routes.clear()
        hidden, token_ids = self._inputs[index]
        chosen = torch.from_numpy(tokens).to(hidden.device)
        return self._blocks[index](hidden[chosen], token_ids[chosen], batch)

    def _difference(self, index: int, tokens: np.ndarray, batch: MadeUpBatch, results: torch.Tensor) -> str | None:
        """Describe the token that is furthest from its reference, if that is more than rounding."""
        if not len(tokens):
            return None
        (whole, routed), expected = self._expected[index, batch.prefill]
        layer, (experts, rows) = self._blocks[index].layer, (each[: len(tokens)] for each in self._routes[0])
        # A router's kernel depends on the batch's size, and may break a near tie the other way.
        alike = (experts.sort().values == expected.experts[tokens].sort().values).all(dim=1)
        self._served, self._compared = self._served + len(tokens), self._compared + int(alike.sum())
        largest = max(expert_tensors(layer).values(), key=lambda tensor: tensor.nbytes)
        quantised = largest.element_size() == 1 or not largest.is_floating_point()
        norms = whole[tokens].norm(dim=1)
        allowed = _ROUNDING[layer.params_dtype.itemsize] * norms
        allowed += quantised * _QUANTISED_ROUNDING * routed[tokens].norm(dim=1)
        errors = (results - whole[tokens]).norm(dim=1).nan_to_num(torch.inf)
        if not (wrong := alike & (errors > allowed)).any():
            return None
        token = int(errors.where(wrong, 0).argmax())
        width = self._rank.rows.width + self._rank.deployment.shared
        routes = [
            f"expert {expert} in row {row % width} of rank {row // width}"
            for expert, row in zip(experts[token].tolist(), rows[token].tolist(), strict=False)
        ]
        return (
            f"in layer {index}, {int(wrong.sum())} of rank {get_parallel().tp_rank}'s {batch.live} tokens in a "
            f"{'prefill' if batch.prefill else 'decode'} batch differ from a plain computation. "
            f"Token {token} is off by {errors[token] / norms[token]:.0%}, and was routed to {', '.join(routes)}"
        )

    def _too_few_compared(self) -> str | None:
        if self._compared >= _LEAST_COMPARED * self._served or _routes_are_made_up():
            return None
        differing = f"{self._served - self._compared} of {self._served} tokens"
        return f"the routers chose other experts for {differing} than for the same tokens in another batch"

    def _not_finite(self, index: int) -> str | None:
        """A NaN spoils every token that passes its row, even with no weight, so the results cannot say where it is."""
        experts = self._rank.holdings.resident(index)[own := get_parallel().moe_ep_rank]
        for name, tensor in expert_tensors(self._blocks[index].layer).items():
            for row, expert in enumerate(experts if tensor.is_floating_point() else ()):
                if not tensor[row].float().isfinite().all():
                    where = f"in layer {index}, expert {expert} in row {row} of rank {own}"
                    return f"{where} has a NaN or an infinity in {name}"
        return None

    @contextmanager
    def _keeping_routes(self) -> Iterator[None]:
        check_routes = self._audit.check_routes

        def keep(layer: int, ids: torch.Tensor, rows: torch.Tensor, *args: Any, **options: Any) -> None:
            self._routes.append(_Routes(ids.to("cpu", copy=True), rows.to("cpu", copy=True)))
            check_routes(layer, ids, rows, *args, **options)

        with patch.object(self._audit, "check_routes", keep):
            yield

    @contextmanager
    def _naming_errors(self, index: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(self._audit.wait_for_fault() or f"layer {index} failed ({type(error).__name__}: {error})")

    def _require(self, *faults: str | None) -> None:
        """Stop every rank if any has a fault. faults: one of each kind, the one that says most first."""
        for of_a_kind in zip(*from_all_ranks(faults), strict=True):
            for fault in filter(None, of_a_kind):
                self._fail(fault)

    def _fail(self, fault: str) -> NoReturn:
        methods = ", ".join(sorted({type(layer.quant_method).__name__ for layer in self._runtime.layers.values()}))
        raise LaunchError(
            f"sglang-ep's start-up check failed {self._when}, with the all-to-all backend "
            f"{get_moe_a2a_backend().value}, the runner {get_moe_runner_backend().value} and {methods}: "
            f"{fault}. To serve without this check and the audit, give --ep-skip-startup-check"
        )


def _routes_are_made_up() -> bool:
    """Say whether one of SGLang's options for benchmarks routes a token by chance, or by its place in the batch."""
    simulated = envs.SGLANG_SIMULATE_UNIFORM_EXPERTS.get() or envs.SGLANG_SIMULATE_ROUND_ROBIN_EXPERTS.get()
    return bool(simulated or get_exec().moe.ep_dispatch_algorithm == "fake")


def _most_tokens(prefill: bool) -> int:
    """Return the most tokens that a rank's block is given here, which is no more than a server's buffers take."""
    most = _MOST_IN_PREFILL if prefill else _MOST_IN_DECODE
    # In decode too, since the buffer of --enable-return-routed-experts may take no more than a chunk.
    if (chunk := get_schedule().chunked_prefill_size or 0) > 0:
        most = min(most, max(chunk // get_parallel().attn_tp_size, 1))
    backend = get_moe_a2a_backend()
    if backend.is_deepep() and get_deepep_mode().resolve(prefill).is_low_latency():
        most = min(most, envs.SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK.get())
    if backend.is_megamoe():
        most = min(most, envs.SGLANG_OPT_DEEPGEMM_MEGA_MOE_NUM_MAX_TOKENS_PER_RANK.get() // get_parallel().attn_tp_size)
    return most
