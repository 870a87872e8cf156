"""The kernels that sort tokens by expert for a runner, and gather its results, in torch."""

import torch

from support.installed import stands_in

_KERNELS = "sglang/kernels/ops/moe/ep_moe_kernels.py"


@stands_in(_KERNELS, "fused_moe_dispatch_index")
def _count(topk_ids, num_local_experts):
    return topk_ids[topk_ids >= 0].bincount(minlength=num_local_experts).int(), torch.empty(0)


@stands_in(_KERNELS, "ep_scatter")
def _scatter(
    recv_x,
    recv_x_scale,
    recv_topk,
    num_recv_tokens_per_expert,
    output_tensor,
    output_tensor_scale,
    m_indices,
    output_index,
):
    start = 0
    for row, size in enumerate(num_recv_tokens_per_expert.tolist()):
        tokens, columns = (recv_topk == row).nonzero(as_tuple=True)
        end = start + len(tokens)
        m_indices[start : start + size], output_tensor[start:end] = row, recv_x[tokens]
        output_index[tokens, columns] = torch.arange(start, end, dtype=output_index.dtype)
        if recv_x_scale is not None:
            output_tensor_scale[start:end] = recv_x_scale[tokens]
        start += size


@stands_in(_KERNELS, "ep_gather")
def _gather(input_tensor, recv_topk_ids, recv_topk_weight, input_index, output_tensor):
    here = recv_topk_ids >= 0
    results = torch.zeros(*here.shape, input_tensor.shape[1], dtype=torch.float32)
    results[here] = input_tensor[input_index.view(here.shape)[here]] * recv_topk_weight[here, None]
    output_tensor.copy_(results.sum(dim=1))


@stands_in(_KERNELS, "post_reorder_deepgemm")
def _reorder(down_output, output, src2dst, topk_ids, topk_weights, routed_scaling_factor):
    _gather(down_output, topk_ids, topk_weights * routed_scaling_factor, src2dst, output)


@stands_in("sglang/srt/layers/moe/moe_runner/triton_utils/moe_align_block_size.py", "moe_align_block_size")
def align(topk_ids, block_size, num_experts, ignore_invalid_expert):
    """Returns the routes in blocks of one row each, padded with their count; each block's row; the length in use."""
    ids = topk_ids.flatten()
    assert ((ids >= -1) & (ids < num_experts)).all()
    blocks = len(ids) // block_size + num_experts + 1
    routes, rows, used = ids.new_full((blocks * block_size,), len(ids)), ids.new_full((blocks,), -1), 0
    for row in ids[ids >= (0 if ignore_invalid_expert else -1)].unique().tolist():
        (own,) = (ids == row).nonzero(as_tuple=True)
        routes[used * block_size :][: len(own)], rows[used:] = own, row
        used += -(-len(own) // block_size)
    return routes.int(), rows.int(), torch.tensor([used * block_size], dtype=torch.int32)


def routes_by_row(routes, rows, length, count):
    """Read what `align` gives. count: the batch's routes. Yields each row but -1, with its routes."""
    rows = rows.repeat_interleave(len(routes) // len(rows))[: length[0]]
    routes = routes[: length[0]].long()
    for row in rows[rows >= 0].unique().tolist():
        yield row, routes[(rows == row) & (routes < count)]


def install():
    from sglang.kernels.ops.moe import ep_moe_kernels as kernels
    from sglang.srt.layers.moe import fused_moe_triton

    fused_moe_triton.moe_align_block_size = align
    kernels.fused_moe_dispatch_index, kernels.ep_scatter = _count, _scatter
    kernels.ep_gather, kernels.post_reorder_deepgemm = _gather, _reorder
