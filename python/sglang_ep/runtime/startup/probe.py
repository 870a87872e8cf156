"""Send chosen routes through a layer's real dispatcher and runner, with no router and no batch."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
from sglang.srt.layers import dp_attention
from sglang.srt.layers.moe import get_deepep_mode, get_moe_a2a_backend, mega_moe
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import has_per_rank_fused_shared_slots, is_moe_input_scattered_across_dp_ranks
from sglang.srt.runtime_context import get_parallel, get_server_args

from sglang_ep.balancing.rows import LogicalIds, PlacedSlots, RowIds, Rows
from sglang_ep.config import EpConfig

# Few enough for any buffer that DeepEP's low-latency mode may have.
_TOKENS = 16


def served_phases() -> list[bool]:
    """Whether it is prefill, for each kind of dispatch that this server runs."""
    role = get_server_args().disaggregation_mode
    phases = [True, False] if role == "null" else [role == "prefill"]
    a2a, ours = get_moe_a2a_backend(), EpConfig.of(get_server_args()).plan.torch_dispatcher
    differ = a2a.is_flashinfer() or (a2a.is_deepep() and get_deepep_mode().is_auto() and not ours)
    return phases if differ else phases[:1]


@contextmanager
def _as_a_batch(prefill: bool) -> Iterator[None]:
    """Tell the dispatchers what a batch would. Not every batch sets these sizes, so the old ones are put back."""
    dp, parallel = dp_attention, get_parallel()
    lengths = dp.get_global_dp_buffer_len(), dp.get_local_dp_buffer_len()
    sizes, was_prefill = (*lengths, dp.is_dp_max_padding(), dp.get_dp_global_num_tokens()), dp.get_is_extend_in_batch()
    each, replicas = _TOKENS * parallel.attn_tp_size, parallel.attn_dp_size
    dp.set_dp_buffer_len(each * replicas, each, False, [each] * replicas)
    dp.set_is_extend_in_batch(prefill)
    try:
        with get_global_expert_distribution_recorder().disable_this_region():
            yield
    finally:
        dp.set_dp_buffer_len(*sizes)
        dp.set_is_extend_in_batch(was_prefill)


class Probe:
    """Runs one MoE layer on chosen routes. Every rank makes the same calls. block: the module that has the layer."""

    def __init__(
        self, block: torch.nn.Module, layer: FusedMoE, rows: Rows, device: torch.device, prefill: bool
    ) -> None:
        self._block, self._layer, self._rows, self._device, self._prefill = block, layer, rows, device, prefill

    @property
    def mode(self) -> str:
        """DeepEP's, if that is the backend."""
        return str(get_deepep_mode().resolve(self._prefill).value) if get_moe_a2a_backend().is_deepep() else ""

    def __call__(self, experts: LogicalIds, rows: RowIds) -> torch.Tensor:
        """Each expert has a fixed token, which goes to the row given. Returns the results, float32 [n, hidden]."""
        shape, generator = (self._rows.total, self._layer.hidden_size_unpadded), torch.Generator().manual_seed(0)
        tokens = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        # Every batch is full, so that no kernel is compiled for a second size.
        batches = np.resize(np.arange(len(rows)), (-(-len(rows) // _TOKENS), _TOKENS))
        with _as_a_batch(self._prefill):
            results = torch.cat([self._run(tokens[experts[batch]], RowIds(rows[batch])) for batch in batches])
        if not is_moe_input_scattered_across_dp_ranks() and not self._layer.reduce_results:
            dist.all_reduce(results, group=get_parallel().tp_group.cpu_group)
        return results[: len(rows)]

    def _run(self, tokens: torch.Tensor, rows: RowIds) -> torch.Tensor:
        layer, block = self._layer, self._block
        hidden = tokens.to(self._device, layer.params_dtype)
        ids = torch.tensor(self._ids(rows), dtype=torch.int32, device=self._device)
        weights = torch.zeros(ids.shape, dtype=torch.float32, device=self._device)
        weights[:, 0] = 1
        if not (get_moe_a2a_backend().is_megamoe() and mega_moe.is_mega_moe_experts_ready(layer)):
            return layer(hidden, StandardTopKOutput(weights, ids, None)).to("cpu", torch.float32, copy=True)
        # The shared expert too, if the block runs it there: another choice would allocate a second buffer.
        shared = [getattr(block, f"mega_shared_l{number}_weights", None) for number in (1, 2)]
        return mega_moe.run_mega_routed_experts(
            *(layer, hidden, ids, weights),
            hidden_size=layer.hidden_size,
            intermediate_size=layer.intermediate_size_per_partition,
            top_k=layer.top_k,
            num_tokens=len(hidden),
            activation_clamp=layer.moe_runner_config.swiglu_limit,
            num_shared_experts=0 if shared[0] is None else block.n_shared_experts,
            shared_l1_weights=shared[0],
            shared_l2_weights=shared[1],
        ).to("cpu", torch.float32, copy=True)

    def _ids(self, rows: RowIds) -> np.ndarray:
        """[tokens, top_k], as a router would number them. Not every runner takes -1, so the others have no weight."""
        layer, layout, shared = self._layer, self._rows, self._layer.num_fused_shared_experts
        next_slot = rows // layout.width * layout.placed + np.minimum(rows % layout.width + 1, layout.placed)
        others = (next_slot[:, None] + np.arange(layer.top_k - shared - 1)) % (layout.ranks * layout.placed)
        ids = np.hstack((rows[:, None], layout.of_slots(PlacedSlots(others))))
        first_shared = layer.num_experts - shared
        if has_per_rank_fused_shared_slots(shared):
            ids += ids // layout.width * shared
            first_shared = get_parallel().moe_ep_rank * (layout.width + shared) + layout.width
        return np.hstack((ids, np.tile(first_shared + np.arange(shared), (len(ids), 1))))
