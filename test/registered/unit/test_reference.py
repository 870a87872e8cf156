"""What the soak, the demo and the tests accept as a near-tie."""

import pytest

from devtools.reference import NEAR_TIE, Reference, TopK
from support.checkpoints import deepseek_v4_config, random_prompts, write_checkpoint
from support.oracle import Oracle

WITHIN = 0.1


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(deepseek_v4_config(), tmp_path_factory.mktemp("v4"))


@pytest.fixture(scope="module")
def reference(checkpoint):
    return Reference(checkpoint)


def decided_by_a_tie(reference):
    """A prompt, a token that is its likeliest only if the tie goes the other way, and the tie."""
    for prompt in random_prompts([2] * 50):
        with TopK(WITHIN) as watched:
            reference.logits(prompt, 1)
        for tie in sorted(watched.ties):
            with TopK(flipped=tie):
                token = int(reference.logits(prompt, 1).argmax())
            if reference.shortfalls(prompt, [token]) > NEAR_TIE:
                return prompt, token, tie
    raise AssertionError("No tie changes a token")


def test_a_token_is_excused_only_by_a_tie_that_is_close_and_that_decides_it(reference):
    prompt, token, tie = decided_by_a_tie(reference)
    assert reference.deciding_tie(prompt, [token], WITHIN) == tie
    assert reference.deciding_tie(prompt, [token], tie.margin * 0.99) is None
    assert reference.deciding_tie(prompt, [int(reference.logits(prompt, 1).argmin())], WITHIN) is None


def test_the_oracle_excuses_a_reply_only_if_a_close_tie_gives_its_log_probability(checkpoint, reference, monkeypatch):
    prompt, token, tie = decided_by_a_tie(reference)
    with TopK(flipped=tie):
        exact = float(reference.logits(prompt, 1).log_softmax(dim=-1)[0, token])
    oracle = Oracle(checkpoint)

    def check(logprob):
        reply = {"output_ids": [token], "meta_info": {"output_token_logprobs": [[logprob]]}}
        return oracle.check_replies([prompt], [reply], 1)

    with pytest.raises(AssertionError, match="off by"):
        check(exact)
    monkeypatch.setattr("support.oracle.INNER_TIE", WITHIN)
    assert check(exact)
    for wrong in (exact + 2 * NEAR_TIE, float("nan")):
        with pytest.raises(AssertionError, match="off by"):
            check(wrong)
