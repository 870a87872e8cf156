"""What the soak and the demo accept as a near-tie."""

import pytest

from devtools.reference import NEAR_TIE, Reference, TopK
from support.checkpoints import deepseek_v4_config, random_prompts, write_checkpoint

WITHIN = 0.1


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Reference(write_checkpoint(deepseek_v4_config(), tmp_path_factory.mktemp("v4")))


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
