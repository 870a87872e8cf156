"""Send routes to every expert through the server's own map, in each layer, and see that their rows hold them."""

import zlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from sglang.srt.eplb import expert_location_dispatch
from sglang.srt.layers.moe import topk
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.utils import is_moe_input_scattered_across_dp_ranks
from sglang.srt.runtime_context import get_parallel

from sglang_ep.balancing.rank import Rank
from sglang_ep.balancing.rows import LogicalIds
from sglang_ep.balancing.windows import PHASES
from sglang_ep.runtime.startup.common import fail, from_all_ranks, neighbours_experts

# So that each of an expert's replicas is likely to get one.
_ROUTES_AN_EXPERT = 16
# By layer: each route's row, and the same with the shared experts' columns if the balancer chooses their rank.
_Mapped = dict[int, tuple[torch.Tensor, torch.Tensor | None]]


def check_routes(layers: dict[int, FusedMoE], rank: Rank) -> None:
    experts, device = rank.holdings.experts, rank.experts.device
    ids = {
        index: torch.zeros((-(-experts * _ROUTES_AN_EXPERT // top_k), top_k), dtype=torch.int32, device=device)
        for index, layer in layers.items()
        if (top_k := layer.top_k - layer.num_fused_shared_experts)
    }
    ways: dict[str, Callable[[], _Mapped]] = {f"in {phase}": partial(_map, rank, ids, phase) for phase in PHASES}
    if rank.balancer and has_graphs(device):
        # As in a server, the tables and the routes change after the capture.
        ways |= {f"{where}, replayed from a CUDA graph": captured(way) for where, way in ways.items()}
    faults, choices = [], 0
    for number, state in enumerate(_states(rank, sorted(layers))):
        for own in ids.values():
            own.copy_((torch.arange(own.numel(), device=device).view(own.shape) + number) % experts)
        for where, way in ways.items():
            for index, (rows, with_shared) in way().items():
                asked, chosen = ids[index].cpu().numpy(), rows.cpu().numpy()
                choices = zlib.crc32(chosen.tobytes(), choices)
                if fault := _wrong_row(rank, index, asked, chosen) or _wrong_shared(rank, chosen, with_shared):
                    faults.append((index, f"{where}{state}, on rank {get_parallel().moe_ep_rank}, {fault}"))
    if rank.balancer:
        rank.balancer.clear_counts()

    every = from_all_ranks((faults[:1], choices))
    for index, fault in (fault for some, _ in every for fault in some):
        fail(layers[index], fault)
    if layers and not is_moe_input_scattered_across_dp_ranks() and len({each for _, each in every}) > 1:
        fail(layers[min(layers)], "every rank routes every token here, but they chose different replicas")


def has_graphs(device: torch.device) -> bool:
    return device.type == "cuda"


def captured(way: Callable[[], _Mapped]) -> Callable[[], _Mapped]:
    # A kernel cannot be compiled during a capture.
    way()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        mapped = way()

    def replay() -> _Mapped:
        graph.replay()
        return mapped

    return replay


def _map(rank: Rank, ids: dict[int, torch.Tensor], phase: str) -> _Mapped:
    """Call what a router calls."""
    mapped: _Mapped = {}
    rank.controller.phase = phase
    try:
        for index, own in ids.items():
            _, info = topk.resolve_routing_inputs(layer_id=index, is_draft=False)
            rows = expert_location_dispatch.topk_ids_logical_to_physical(own, info)
            mapped[index] = rows, rank.balancer.with_shared(index) if rank.balancer and rank.deployment.shared else None
    finally:
        rank.controller.phase = None
    return mapped


def _states(rank: Rank, layers: list[int]) -> Iterator[str]:
    """Put the tables in each state that they can serve in, and then back."""
    if not (balancer := rank.balancer) or not layers:
        yield ""
        return
    indices, was_paused = np.array(layers), balancer.paused
    placements = balancer.placements[indices]

    def hold(placed: np.ndarray, prefetched: np.ndarray, paused: bool) -> None:
        balancer.set_prefetched(indices, LogicalIds(prefetched))
        balancer.place(indices, placed)
        balancer.pause(paused)

    hold(placements, np.array(-1), paused=True)
    yield " as the baseline"
    hold(placements, np.array(-1), paused=False)
    yield ""
    wanted = np.stack([neighbours_experts(rank, layer) for layer in layers])
    hold(np.roll(placements, rank.rows.placed + 1, axis=1), wanted, paused=False)
    yield " with the experts elsewhere"
    hold(placements, np.array(-1), was_paused)


def _wrong_row(rank: Rank, layer: int, asked: np.ndarray, rows: np.ndarray) -> str:
    held = np.append(rank.holdings.held[layer].ravel(), -1)
    found = held[np.where((rows >= 0) & (rows < rank.rows.total), rows, -1)]
    if not (wrong := found != asked).any():
        return ""
    holder, row = divmod(int(rows[wrong][0]), rank.rows.width)
    there = f"expert {found[wrong][0]}" if found[wrong][0] >= 0 else "no expert"
    return f"a route to expert {asked[wrong][0]} was sent to row {row} of rank {holder}, which holds {there}"


def _wrong_shared(rank: Rank, rows: np.ndarray, with_shared: torch.Tensor | None) -> str:
    """Each rank's shared experts are numbered after its other rows."""
    if with_shared is None:
        return ""
    shared, width = rank.deployment.shared, rank.rows.width
    routed, own = np.hsplit(with_shared.cpu().numpy(), [rows.shape[1]])
    holders, places = np.divmod(own, width + shared)
    right = (places == width + np.arange(shared)).all() and (holders >= 0).all() and holders.max() < rank.rows.ranks
    if right and (routed == rows + rows // width * shared).all():
        return ""
    return "a route was sent to a wrong row when the shared expert's was added"
