"""The memory that a way of balancing takes on each rank, and the KV cache that it leaves."""

from sglang_ep.balancing.eplb.migration import staging_rows
from sglang_ep.config import MOONEP, EpConfig
from sglang_ep.simulator.hardware import LEAST_KV_TOKENS, Hardware
from sglang_ep.simulator.settings import Result, Setting


def memory_of(
    setting: Setting, hardware: Hardware, ranks: int, shape: tuple[int, int], exact: bool, least_tokens: int = 0
) -> Result:
    """shape: the MoE layers and their experts. least_tokens: of cache, if the usual least would be too few."""
    (layers, experts), size = shape, hardware.expert_mb / 1e3
    placed = (experts + setting.redundant) // ranks
    # SGLang's EPLB takes a layer's worth while it rebalances, and sends over NCCL as we do.
    staged = {"eplb": placed, "incremental": staging_rows(placed, EpConfig.eplb_max_moves_per_step)}
    sends_slots = setting.dispatch == MOONEP and setting.slots and not (exact or setting.shared)
    parts = {
        "replicas": setting.redundant / ranks * layers * size,
        "slots": setting.slots * (2 if setting.shared else layers) * size,
        "staging": staged.get(setting.placement, 0) * size,
        "transport": bool(setting.placement in staged or sends_slots) * hardware.transport_gb,
    }
    tokens = hardware.kv_tokens(ranks, extra := sum(parts.values()))
    return {
        "extra_gb_per_rank": extra,
        "memory_gb": parts | {"weights": hardware.weights_gb(ranks) if hardware.known else None},
        "kv_tokens_per_rank": tokens,
        "fits": None if tokens is None else tokens >= max(LEAST_KV_TOKENS, least_tokens),
    }
