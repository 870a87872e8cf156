import numpy as np
import pytest
import torch

from sglang_ep.kernels.cpu.attention import decode_attention, extend_attention, plan_buckets

HEADS, DIM, SCALE, CONTEXT = 4, 24, 0.3, 320

layouts = pytest.mark.parametrize("kv_heads", [4, 2, "latent"])
dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])


def caches(kv_heads, dtype, requests):
    """A table of scattered cache rows, keys, values and the values' width."""
    torch.manual_seed(0)
    table = torch.randperm(requests * CONTEXT, dtype=torch.int32).view(requests, CONTEXT)
    if kv_heads == "latent":
        keys = torch.randn(table.numel(), 1, DIM).to(dtype)
        return table, keys, keys, 16
    return table, *torch.randn(2, table.numel(), kv_heads, DIM).to(dtype), DIM


def attend(query, keys, values, rows, width):
    """One token's heads over the given cache rows."""
    key, value = (cache[rows].double().repeat_interleave(HEADS // cache.shape[1], 1) for cache in (keys, values))
    weights = (torch.einsum("hd,lhd->hl", query.double(), key) * SCALE).softmax(-1)
    return torch.einsum("hl,lhd->hd", weights, value[..., :width]).float()


@layouts
@dtypes
def test_decode_equals_one_request_at_a_time(kv_heads, dtype):
    lengths = [1, 300, 17, 2]
    table, keys, values, width = caches(kv_heads, dtype, len(lengths))
    query = torch.randn(len(lengths), HEADS, DIM)
    rows = [table[request, :length] for request, length in enumerate(lengths)]
    actual = decode_attention(query, keys, values, torch.cat(rows).numpy(), np.cumsum(lengths), SCALE, width)
    expected = torch.stack([attend(q, keys, values, seen, width) for q, seen in zip(query, rows, strict=True)])
    torch.testing.assert_close(actual, expected)


@layouts
@dtypes
def test_extend_equals_one_token_at_a_time(kv_heads, dtype):
    prefixes, extends = [0, 0, 0, 40, 33, 299, 0, 0], [1, 9, 14, 20, 17, 1, 70, 0]
    table, keys, values, width = caches(kv_heads, dtype, len(prefixes))
    requests = torch.randperm(len(prefixes))
    query = torch.randn(sum(extends), HEADS, DIM)
    buckets = plan_buckets(table, requests, prefixes, extends)
    assert sorted(len(bucket.queries) for bucket in buckets) == [1, 1, 1, 2, 2]
    seen = [
        table[request, : prefix + token + 1]
        for request, prefix, extend in zip(requests, prefixes, extends, strict=True)
        for token in range(extend)
    ]
    expected = torch.stack([attend(q, keys, values, rows, width) for q, rows in zip(query, seen, strict=True)])
    torch.testing.assert_close(extend_attention(query, keys, values, buckets, SCALE, width), expected)
