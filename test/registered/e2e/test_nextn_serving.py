"""V3 with its NextN draft in a server: the same tokens, accepted as often as transformers' own draft would be."""

import re

import pytest
import torch

from devtools.server import DP_ATTENTION, serve
from support.checkpoints import random_prompts
from support.nextn import DraftOracle, write_nextn_checkpoint
from support.oracle import COPY_EAGERLY, REBALANCE_OFTEN, SMALL_MODEL, generate, rebalances
from support.overlap import log_overlapped_steps

pytestmark = pytest.mark.slow

INCREMENTAL = ("--eplb-algorithm", "incremental", "--eplb-move-cost", "0", "--eplb-max-moves-per-step", "2")
BALANCED = ("--moe-a2a-backend", "deepep", "--ep-dispatch-algorithm", "balanced", *INCREMENTAL)
OVERLAPPED = "SGLang's file, two-batch overlap"
# The guesses a step, and the flags. Chains of three tokens over two attention ranks need padding.
SETUPS = {
    "moonep, incremental": (3, (*DP_ATTENTION, *COPY_EAGERLY, *INCREMENTAL)),
    "no all-to-all, SGLang's EPLB": (2, ("--tp", "2", "--ep-size", "2")),
    "balanced, padded": (2, ("--tp", "2", *BALANCED)),
    OVERLAPPED: (2, (*DP_ATTENTION, *BALANCED, "--ep-model-files", "sglang", "--enable-two-batch-overlap")),
}
NEW_TOKENS = 24


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_nextn_checkpoint(tmp_path_factory.mktemp("model"), dense=1)


@pytest.fixture(scope="module")
def oracle(checkpoint):
    # It makes hundreds of tiny passes, which threads only slow.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield DraftOracle(checkpoint)
    torch.set_num_threads(threads)


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.each_release] * (name == OVERLAPPED)) for name in SETUPS],
)
def setup(request):
    return request.param


@pytest.fixture(scope="module")
def steps(setup):
    return SETUPS[setup][0]


@pytest.fixture(scope="module")
def server(setup, steps, checkpoint):
    nextn = ("--speculative-algorithm", "NEXTN", "--speculative-num-steps", str(steps), "--chunked-prefill-size", "128")
    flags = (*SETUPS[setup][1], *nextn, *REBALANCE_OFTEN, *SMALL_MODEL)
    with serve(checkpoint, flags, forked=True, prepare=log_overlapped_steps) as running:
        yield running


def test_greedy_output_and_acceptance_survive_rebalances(server, oracle, steps):
    for prompts in (random_prompts([1, 7, 150]), random_prompts([33], seed=1), random_prompts([40, 41], seed=2)):
        replies = oracle.check(server, prompts, NEW_TOKENS)
        passes = [reply["meta_info"]["spec_verify_ct"] for reply in replies]
        expected = [oracle.chains(p, reply["output_ids"], steps) for p, reply in zip(prompts, replies, strict=True)]
        assert passes == [len(list(chains)) for chains in expected]
        assert sum(passes) < len(prompts) * NEW_TOKENS / 1.5
    assert rebalances(server) >= 2


@pytest.mark.each_release
@pytest.mark.parametrize("setup", [OVERLAPPED], indirect=True)
def test_guesses_are_checked_in_halves(server, oracle):
    oracle.check(server, random_prompts([30, 31, 9, 10, 50, 3], seed=5), NEW_TOKENS)
    assert set(re.findall(r"A (\w+) step runs in halves", server.log)) >= {"EXTEND", "TARGET_VERIFY"}


@pytest.mark.each_release
@pytest.mark.parametrize("setup", [OVERLAPPED], indirect=True)
def test_embeddings_are_refused(server, oracle):
    with pytest.raises(RuntimeError, match=r"400 .*draft model needs the prompt's tokens"):
        oracle.check_override(server)


def test_only_the_targets_passes_are_counted(server, oracle, steps):
    """The target computes every guess that it checks, so those are its load. The draft's own routes are not."""
    (prompt,) = random_prompts([21], seed=3)
    server.post("/flush_cache?timeout=30")
    server.post("/start_expert_distribution_record")
    (reply,) = generate(server, [prompt], steps + 3)
    server.post("/dump_expert_distribution_record")
    chains = oracle.chains(prompt, reply["output_ids"], steps)
    checked = [oracle.counts(known + guesses) - oracle.counts(known[:-1]) for known, guesses in chains]
    expected = torch.stack([oracle.counts(prompt), *checked])
    recorded = torch.load(max(server.folder.glob("*.pt")), weights_only=True)["logical_count"]
    # The recorder's steps are a ring, and a recording starts anywhere in it.
    assert len(expected) < len(recorded)
    expected = torch.cat([expected, torch.zeros_like(recorded[len(expected) :])])
    assert any(torch.equal(recorded, expected.roll(start, dims=0)) for start in range(len(recorded)))


def test_sampled_tokens_come_from_the_targets_top_k_beside_a_greedy_request(server, oracle):
    prompts = random_prompts([20, 21, 22], seed=4)
    lengths = {"max_new_tokens": NEW_TOKENS, "ignore_eos": True}
    sampling = [lengths | {"temperature": 0}, *[lengths | {"temperature": 5, "top_k": 3, "top_p": 0.99}] * 2]
    replies = server.post("/generate", input_ids=prompts, sampling_params=sampling, return_logprob=True)
    oracle.check_replies(prompts[:1], replies[:1], NEW_TOKENS)
    places = set()
    for prompt, reply in zip(prompts[1:], replies[1:], strict=True):
        tokens = reply["output_ids"]
        logits = oracle.model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=NEW_TOKENS).logits[0]
        places |= set((logits > logits[range(NEW_TOKENS), tokens][:, None] + 1e-3).sum(dim=1).tolist())
    assert places == {0, 1, 2}
