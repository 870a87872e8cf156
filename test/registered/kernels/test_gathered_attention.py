import pytest
import torch

from sglang_ep.kernels import gathered_attention
from sglang_ep.kernels.gathered_attention import Keys, attend, best_entries

TOKENS, HEADS, DEPTH, ROWS = 11, 3, 8, 40


@pytest.fixture(autouse=True, params=[1, 500, 2**22], ids=["a token a tile", "a few", "one tile"])
def _tiles(request, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(gathered_attention, "_TILE_ELEMENTS", request.param)


@pytest.mark.parametrize("entries", [0, 6])
def test_attend_equals_a_softmax_over_each_tokens_own_keys_and_the_sink(entries):
    query, sinks = torch.randn(TOKENS, HEADS, DEPTH), torch.randn(HEADS)
    key_sets = [
        Keys(torch.randn(ROWS, DEPTH), torch.randint(ROWS, (TOKENS, width)), torch.randint(least, 9, (TOKENS,)))
        for width, least in ((5, 1), (entries, 0))
    ]
    for token, actual in enumerate(attend(query, key_sets, sinks, 0.3)):
        keys = torch.cat([cache[rows[token, : seen[token]]] for cache, rows, seen in key_sets])
        weights = (0.3 * query[token] @ keys.T).exp()
        torch.testing.assert_close(actual, weights @ keys / (weights.sum(dim=1) + sinks.exp())[:, None])


def test_best_entries_are_the_highest_scores_among_those_seen():
    query, head_weights, cache = torch.rand(TOKENS, HEADS, DEPTH), torch.randn(TOKENS, HEADS), torch.rand(ROWS, DEPTH)
    rows, request_of = torch.randperm(ROWS).view(4, -1), torch.tensor([0] * 6 + [1, 2] + [3] * 3)
    seen = torch.tensor([0, 1, 3, 4, 5, 10, 9, 2, 7, 8, 9])
    for token, actual in enumerate(best_entries(query, head_weights, cache, rows, request_of, seen, 4)):
        visible = rows[request_of[token], : seen[token]]
        scores = head_weights[token] @ (query[token] @ cache[visible].T).relu()
        expected = visible[scores.argsort(descending=True)[:4]]
        assert actual[: len(expected)].tolist() == expected.tolist()
