"""`--ep-baseline-waterfill`, with SGLang's own kernels in Triton's interpreter."""

from types import SimpleNamespace

import pytest

from devtools.interpreter import interpreted

RANKS, ROWS, SLOTS, RANK = 4, 6, 2, 1


def shared_experts_ranks(serving, asked):
    """Route most tokens to our own rank, and return the rank that each one's shared expert gets."""
    import torch
    from sglang.srt.layers.moe.topk import StandardTopKOutput
    from sglang.srt.layers.moe.waterfill import WaterfillBalancer

    from sglang_ep.patches.core.waterfill import SharedColumns
    from sglang_ep.runtime import EpRuntime

    config, controller = SimpleNamespace(ep_baseline_waterfill=asked), SimpleNamespace(serving=serving)
    EpRuntime.current = SimpleNamespace(config=config, controller=controller)
    layer = SimpleNamespace(num_local_experts=ROWS + 1, num_fused_shared_experts=1, moe_ep_rank=RANK)
    layer.uses_expert_location = False
    columns = SharedColumns(layer, WaterfillBalancer(RANKS * (ROWS - SLOTS), RANKS, RANK, 0, 0.4))
    rows = torch.randint(ROWS, 2 * ROWS, (256, 3), dtype=torch.int32, generator=torch.Generator().manual_seed(0))
    rows[:, 0] = torch.arange(256) % (RANKS * ROWS)
    routes = columns.expand_topk(StandardTopKOutput(torch.ones(rows.shape), rows, None), len(rows))
    assert torch.equal(routes.topk_ids[:, :3], rows + rows // ROWS)
    assert (routes.topk_ids[:, 3] % (ROWS + 1) == ROWS).all()
    assert torch.allclose(routes.topk_weights, torch.tensor([1, 1, 1, 0.4]))
    return set((routes.topk_ids[:, 3] // (ROWS + 1)).tolist())


@pytest.mark.each_release
def test_only_a_baseline_that_asks_for_it_sends_the_shared_expert_to_the_idler_ranks():
    cases = ("baseline", True), ("baseline", False), ("off", True)
    assert interpreted(lambda: [shared_experts_ranks(*case) for case in cases]) == [{0, 2, 3}, {RANK}, {RANK}]
