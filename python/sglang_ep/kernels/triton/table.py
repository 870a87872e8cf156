"""Decode's whole balancer: one launch, with no shape that depends on the routes, so that a graph can capture it."""

import torch
import triton
import triton.language as tl

_ROUTES = 128


def look_up(slots: torch.Tensor, table: torch.Tensor, counts: torch.Tensor, salt: int) -> torch.Tensor:
    slots = slots.contiguous()
    # The width that DeepEP takes, which saves it a cast.
    out = torch.empty_like(slots, dtype=torch.int64)
    grid = (triton.cdiv(slots.numel(), _ROUTES),)
    _look_up[grid](slots, table, counts, out, slots.numel(), salt, slots.shape[1], *table.shape, _ROUTES)
    return out


@triton.jit(do_not_specialize=["routes", "salt"], do_not_specialize_on_alignment=["table", "counts"])
def _look_up(
    slots: tl.tensor,
    table: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    routes: tl.tensor,
    salt: tl.tensor,
    TOP_K: tl.constexpr,
    SLOTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROUTES: tl.constexpr,
) -> None:
    route = tl.program_id(0) * ROUTES + tl.arange(0, ROUTES)
    slot = tl.load(slots + route, route < routes, other=-1)
    live = (slot >= 0) & (slot < SLOTS)
    entries = table + slot * COLUMNS
    replica = tl.load(entries + (route // TOP_K + salt) % (COLUMNS - 1), live, other=0)
    expert = tl.load(entries + COLUMNS - 1, live, other=0)
    tl.store(out + route, tl.where(live, replica, slot), route < routes)
    tl.atomic_add(counts + expert, 1, live, sem="relaxed")
