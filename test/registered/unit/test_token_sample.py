"""The balancer's sample of tokens, and the files and commands that use one."""

import stat
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import DeepseekV3Config

from sglang_ep.balancing.balancer import without_order
from sglang_ep.formats.load import read_trace
from sglang_ep.formats.writing import write_load
from sglang_ep.kernels.balance import Tokens
from support.command import refusal, result_of
from support.kernel_cases import Case, build
from support.topics import load_of, topic_tokens

INPUTS = Path(__file__).parents[2] / "inputs"
TOKENS = topic_tokens(2000, layers=2)


def sample_of(steps, size, restart_at=None):
    """Feed two layers the same numbered tokens. Returns the numbers that each has kept, row by row."""
    balancer = build(Case(0, 2, 256, 32, 0))[0]
    for step in range(steps):
        if step in (0, restart_at):
            balancer.sampling.restart()
        balancer.before_step(size, 1 / 32)
        numbers = torch.arange(step * size, (step + 1) * size, dtype=torch.int32)
        for layer in (0, 1):
            balancer.rewrite(layer, torch.stack((numbers // 256, numbers % 256), dim=1), Tokens(), prefill=True)
    return [layer[layer[:, 0] >= 0] @ [256, 1] for layer in balancer.sample.numpy().astype(int)]


@pytest.mark.parametrize(("steps", "size"), [(1, 20000), (50, 400), (2000, 10)])
def test_the_sample_is_spread_over_the_interval_and_links_no_layers(steps, size):
    first, second = sample_of(steps, size)
    assert len(set(first)) == len(first) > 128
    assert np.bincount(first // 5000, minlength=4).min() > 0.1 * len(first)
    assert len(set(first) & set(second)) < 0.1 * len(first)


@pytest.mark.parametrize(("steps", "size", "replaced"), [(1, 512, 1), (1, 400, 400 / 512), (2, 400, 1 - 56 / 512)])
def test_after_a_restart_the_next_tokens_replace_the_sample(steps, size, replaced):
    """Each row is written once in a period, which is the tokens since the restart, rounded up to a power of two.

    So 400 tokens miss 112 rows in 512, and the next 400, in a period of 1,024, write half of those.
    """
    kept = sample_of(40 + steps, size, restart_at=40)[0]
    assert (kept >= 40 * size).mean() == pytest.approx(replaced, abs=0.01)


def test_ten_steps_after_a_restart_few_older_tokens_are_left():
    assert (sample_of(50, 400, restart_at=40)[0] >= 16000).mean() > 0.95


def test_a_sample_that_leaves_the_server_is_the_same_in_any_order():
    rng, tokens = np.random.default_rng(0), TOKENS.swapaxes(0, 1)
    mixed = np.stack([rng.permuted(rng.permutation(layer), axis=1) for layer in tokens])
    assert np.array_equal(without_order(mixed), without_order(tokens))
    assert np.array_equal(load_of(without_order(mixed).swapaxes(0, 1)), load_of(TOKENS))


@pytest.mark.parametrize("suffix", [".pt", ".json", ".npz"])
def test_a_file_keeps_its_sample_and_is_its_owners_alone(suffix, tmp_path):
    path, counts = tmp_path / f"load{suffix}", np.stack([load_of(TOKENS)] * 3)
    path.touch(0o644)
    write_load(path, counts, TOKENS.astype(np.int16))
    trace = read_trace(path)
    assert np.array_equal(trace.counts, counts)
    assert np.array_equal(trace.sample, TOKENS)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@pytest.mark.parametrize("sample", [TOKENS[:, 0], TOKENS[:, :1], TOKENS + 1, TOKENS - 2, TOKENS[:0]])
def test_a_sample_that_does_not_fit_its_counts_is_refused(sample, tmp_path):
    np.savez(path := tmp_path / "load.npz", logical_count=load_of(TOKENS), token_sample=sample)
    assert "token_sample" in refusal("plan", path, "--ranks", 4)


def test_plan_uses_a_sample_or_any_tokens_and_with_counts_alone_says_that_it_guesses(tmp_path):
    # As many as a server samples. With far fewer, a plan groups less, for fear that the load will drift.
    tokens = topic_tokens(8192, layers=2)
    files = {
        "sample": {"logical_count": load_of(tokens), "token_sample": tokens},
        "tokens": {"topk_ids": tokens},
        "counts": {"logical_count": load_of(tokens)},
    }
    for name, arrays in files.items():
        np.savez(path := tmp_path / f"{name}.npz", **arrays)
        result, guessed = result_of("plan", path, "--ranks", 4), name == "counts"
        assert result["crossings_guessed"] == any("a guess" in note for note in result["notes"]) == guessed
        assert (result["crossings_after"] < 0.7 * result["crossings_before"]) != guessed


def test_with_counts_alone_plan_keeps_to_the_models_groups(tmp_path):
    np.save(path := tmp_path / "load.npy", np.random.default_rng(0).lognormal(8, 0.3, (1, 256)).round())
    DeepseekV3Config(num_hidden_layers=1, first_k_dense_replace=0).to_json_file(tmp_path / "config.json")
    options = "plan", path, "--ranks", 32, "--nodes", 4, "--model", tmp_path / "config.json"
    planned, blind = result_of(*options), result_of(*options, "--crossing-cost", 0)
    assert any("4 of 8 groups" in note for note in planned["notes"])
    assert planned["crossings_after"] < 2.45 < 2.6 < blind["crossings_after"]


def test_decodes_table_is_no_slower_than_dynamic_where_the_links_decide():
    (layout,) = result_of("simulate", INPUTS / "hot_decode.csv", "--ranks", 32, "--phase", "decode")["layouts"]
    times = {row["method"]: row["estimated_ms_per_step"] for row in layout["sweep"] if row["redundant"] == 32}
    # The two draw their turns by chance, and not alike.
    assert times["balanced"] < 1.002 * times["incremental"]
    fastest = min(row["estimated_ms_per_step"] for row in layout["sweep"])
    assert layout["advice"]["setting"]["estimated_ms_per_step"] < 1.002 * fastest
