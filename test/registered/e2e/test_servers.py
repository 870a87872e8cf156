"""Small DeepSeek models against transformers. Each server of the table is started once, for all checks that apply."""

import io
import itertools
import json
import re
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import requests
import torch

from devtools.server import ADMIN_KEY, serve
from sglang_ep.config import LOAD_ROUTE
from sglang_ep.formats.load import read_trace
from support import faults, formats, journal
from support.checkpoints import random_prompts
from support.command import result_of, run
from support.nextn import DraftOracle
from support.oracle import Oracle, generate, metrics, rebalances, recorded_steps, reset_and_reload, serve_through_slots
from support.server_table import SETUPS

pytestmark = pytest.mark.slow

PROMPT_LENGTHS = [1, 7, 33, 127, 301, 643]
DRAFTED_TOKENS = 24


def on(applies):
    """Run the test on each server whose setup it applies to. conftest.py keeps a server's tests together."""
    marks = {name: [pytest.mark.each_release] * setup.each_release for name, setup in SETUPS.items() if applies(setup)}
    assert marks
    return pytest.mark.parametrize(
        "table_row", [pytest.param(name, marks=marks[name]) for name in marks], scope="module"
    )


@pytest.fixture(scope="module")
def setup(table_row):
    return SETUPS[table_row]


@pytest.fixture(scope="module")
def checkpoint(setup, tmp_path_factory):
    in_shards = {} if setup.form else {"max_shard_size": "400KB"}
    return setup.write(tmp_path_factory.mktemp("model"), **in_shards)


@pytest.fixture(scope="module")
def oracle(setup, checkpoint):
    return (DraftOracle if setup.guesses else Oracle)(checkpoint.reference)


@pytest.fixture(scope="module")
def update(setup, tmp_path_factory):
    """Another checkpoint, and its oracle. Our loader has to replace the bfloat16 tensors to hold its float32."""
    other = setup.write(
        tmp_path_factory.mktemp("update"), seed=1, dtype=torch.bfloat16 if setup.stock else torch.float32
    )
    return other.served, (DraftOracle if setup.guesses else Oracle)(other.reference)


@pytest.fixture(scope="module")
def server(setup, checkpoint):
    options = {"forked": True, "prepare": setup.prepare} if setup.forked else {}
    with serve(checkpoint.served, setup.flags, env={"SGLANG_LOG_EXPERT_LOCATION_METADATA": "1"}, **options) as running:
        yield running


def few_words(seed):
    """A model that is random chooses the same experts together only for the same word."""
    return [[2 + token % 6 for token in prompt] for prompt in random_prompts([250, 240, 90], seed=seed)]


def steps_in_halves(server):
    return set(re.findall(r"A (\w+) step runs in halves", server.log))


def pages(server):
    """The mappings of shared pages in all its processes, by their use."""
    paths = [part.path for process in server.processes() for part in process.memory_maps(grouped=False)]
    return {use: sum(f"sglang-ep-{use}" in path for path in paths) for use in ("slots", "experts")}


def load(server, folder):
    assert server.post("/update_weights_from_disk", model_path=str(folder))["success"]


@on(lambda setup: setup.by_time)
def test_the_crossings_are_cut(server, oracle):
    for seed in range(30):
        oracle.check(server, few_words(seed), 3)
        if "crossings are an estimated" in server.log:
            break
    else:
        pytest.fail("No rebalance was planned by time")
    oracle.check(server, [*few_words(30), *random_prompts([1, 7, 301])], 16)
    exported, status = metrics(server), result_of("status", server.url)
    crossings = status["crossings"]["prefill"]
    assert all(0 < own <= status["options"]["ep_size"] - 1 for own in crossings.values())
    # A crossing costs a route here, and is paid where that takes more off the busiest rank.
    routes = oracle.model.config.num_experts_per_tok + oracle.model.config.n_shared_experts
    times = {stage: routes / status["balancedness"]["prefill"][stage] + own for stage, own in crossings.items()}
    assert times["computed"] < times["baseline"]
    assert exported["crossings_per_token:prefill:computed"] == pytest.approx(crossings["computed"])
    assert (status["options"]["enable_waterfill"], status["options"]["ep_crossing_cost"]) == (True, 1)
    assert "Times that a token is sent on" in run("status", server.url).out


@on(lambda setup: not setup.guesses and not setup.by_time)
def test_greedy_tokens_equal_transformers_across_rebalances(server, setup, oracle):
    before = rebalances(server)
    oracle.check(server, random_prompts(PROMPT_LENGTHS), 20)
    assert (rebalances(server) > before) == setup.has("--enable-eplb")
    if setup.sglangs_eplb:
        assert rebalances(server) - before >= 4 * 2
        moved = {int(layer) for layer in re.findall(r"layer=(\d+): changed=", server.log)}
        assert moved >= set(oracle.routes([2]))


@on(lambda setup: setup.guesses)
def test_greedy_tokens_and_acceptance_equal_transformers_across_rebalances(server, setup, oracle):
    for prompts in (random_prompts([1, 7, 150]), random_prompts([33], seed=1), random_prompts([40, 41], seed=2)):
        replies = oracle.check(server, prompts, DRAFTED_TOKENS)
        passes = [reply["meta_info"]["spec_verify_ct"] for reply in replies]
        outputs = [reply["output_ids"] for reply in replies]
        assert passes == [len(list(oracle.chains(*own, setup.guesses))) for own in zip(prompts, outputs, strict=True)]
        assert sum(passes) < len(prompts) * DRAFTED_TOKENS / 1.5
    assert rebalances(server) >= 2


@on(lambda setup: setup.two_batches)
def test_steps_run_in_halves(server, setup, oracle):
    oracle.check(server, random_prompts([30, 31, 9, 10, 50, 3], seed=5), DRAFTED_TOKENS)
    assert steps_in_halves(server) >= {"EXTEND", "TARGET_VERIFY" if setup.guesses else "DECODE"}


@on(lambda setup: setup.has("moonep"))
def test_routes_go_through_the_prefetch_slots(server, setup, oracle):
    assert re.search(r"MiB on each rank.*(KV Cache is allocated|Memory pool end).*check passed", server.log, re.S)
    for seed in range(3):
        oracle.check(server, random_prompts([150, 90], seed=seed), 1)
    serve_through_slots(server, oracle)
    totals, mapped, shared = server.moonep_totals(), pages(server), setup.has("shared")
    assert totals["copies"] > 0
    assert (totals["slot_hits"] > 0) != shared
    assert (mapped["slots"] > 0, mapped["experts"] > 0) == (shared, shared or setup.has("exact"))
    if setup.sglangs_eplb:
        assert server.state()["decode_table"]["plans"] > 0


@on(lambda setup: not setup.by_time)
def test_a_prefix_hit(server, oracle):
    prefix, *tails = random_prompts([259, 3, 6, 130], seed=1)
    # Requests go to the replicas in turn, so the third finds its prefix.
    replies = [oracle.check(server, [prefix + tail], 4)[0] for tail in tails]
    assert replies[-1]["meta_info"]["cached_tokens"] >= 256


@on(lambda setup: not setup.pipeline)
def test_a_retracted_request(server, oracle):
    (prompt,) = random_prompts([317], seed=4)
    reply = faults.retracted(server, prompt)
    assert reply["meta_info"]["num_retractions"] == 1
    faults.check_so_far(oracle, prompt, reply)


@on(lambda setup: setup.returns_routes)
def test_the_routes_that_are_returned_are_transformers(server, oracle):
    oracle.check_routes(server, random_prompts([5, 130], seed=6), 12)


@on(lambda setup: not setup.pipeline and not setup.guesses)
def test_the_recorder_has_each_layers_routes_in_prefill_and_in_decode(server, oracle):
    for prompt in random_prompts([1, 37], seed=2):
        steps, tokens = recorded_steps(server, prompt, 2)
        prefill = oracle.counts(prompt)
        # The recorder's steps are a ring, and a recording starts anywhere in it.
        assert sorted(steps.tolist()) == sorted(
            [prefill.tolist(), (oracle.counts(prompt + tokens[:1]) - prefill).tolist()]
        )


@on(lambda setup: setup.guesses)
def test_only_the_targets_passes_are_counted(server, setup, oracle):
    """The target computes every guess that it checks, so those are its load. The draft's own routes are not."""
    (prompt,) = random_prompts([21], seed=3)
    server.post("/flush_cache?timeout=30")
    server.post("/start_expert_distribution_record")
    (reply,) = generate(server, [prompt], setup.guesses + 3)
    server.post("/dump_expert_distribution_record")
    chains = oracle.chains(prompt, reply["output_ids"], setup.guesses)
    checked = [oracle.counts(known + guesses) - oracle.counts(known[:-1]) for known, guesses in chains]
    expected = torch.stack([oracle.counts(prompt), *checked])
    recorded = torch.load(max(server.folder.glob("*.pt")), weights_only=True)["logical_count"]
    assert len(expected) < len(recorded)
    expected = torch.cat([expected, torch.zeros_like(recorded[len(expected) :])])
    assert any(torch.equal(recorded, expected.roll(start, dims=0)) for start in range(len(recorded)))


@on(lambda setup: setup.guesses)
def test_sampled_tokens_come_from_the_targets_top_k_beside_a_greedy_request(server, oracle):
    prompts = random_prompts([20, 21, 22], seed=4)
    lengths = {"max_new_tokens": DRAFTED_TOKENS, "ignore_eos": True}
    sampling = [lengths | {"temperature": 0}, *[lengths | {"temperature": 5, "top_k": 3, "top_p": 0.99}] * 2]
    replies = server.post("/generate", input_ids=prompts, sampling_params=sampling, return_logprob=True)
    oracle.check_replies(prompts[:1], replies[:1], DRAFTED_TOKENS)
    places = set()
    for prompt, reply in zip(prompts[1:], replies[1:], strict=True):
        tokens = reply["output_ids"]
        logits = oracle.model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=DRAFTED_TOKENS).logits[0]
        places |= set((logits > logits[range(DRAFTED_TOKENS), tokens][:, None] + 1e-3).sum(dim=1).tolist())
    assert places == {0, 1, 2}


@on(lambda setup: setup.keeps_moving)
def test_counts_and_metrics_stay_right_while_experts_move(server, setup, oracle):
    for seed in range(10, 14):
        oracle.check(server, random_prompts([200], seed=seed), 1)
    (prompt,) = random_prompts([45], seed=1)
    server.post("/flush_cache?timeout=30")
    server.post("/start_expert_distribution_record")
    before = metrics(server)["moves_total"]
    (reply,) = oracle.check(server, [prompt], 60)
    server.post("/dump_expert_distribution_record")
    recorded = torch.load(max(server.folder.glob("*.pt")), weights_only=True)["logical_count"].sum(dim=0)
    assert torch.equal(recorded, oracle.counts(prompt + reply["output_ids"][:-1]))

    exported, info, static, moonep = (
        metrics(server),
        server.get("/server_info"),
        setup.has("static"),
        setup.has("moonep"),
    )
    logged = [int(moves) for moves in re.findall(r"EPLB rebalance end: .* (\d+) moves", server.log)]
    assert len(logged) == exported["rebalances_total"] >= 2
    assert exported["moves_total"] >= sum(logged) > 0
    assert exported["moves_total"] > before
    assert exported["planner_seconds_sum:placement"] > 0
    assert [0.25 < value <= 1 for name, value in exported.items() if "balancedness" in name] == [True] * 2 * 3
    gains = {
        phase: exported[f"phase_balancedness:{phase}:computed"] - exported[f"phase_balancedness:{phase}:routed"]
        for phase in ("prefill", "decode")
    }
    assert gains == {"prefill": 0, "decode": 0} if static else gains["prefill"] > 0
    assert (exported["prefetch_copies_total"] > 0) == (exported["prefetch_slot_hits_total"] > 0) == moonep
    assert (exported["planner_seconds_sum:slots"] > 0) == moonep
    state = info["internal_states"][0]
    assert ("decode_table" in state) == (exported["planner_seconds_sum:table"] > 0) == (not static)
    assert state["balance"]["decode"]["steps"] >= 28
    if not static:
        assert state["decode_table"]["steps"] >= 59
        assert state["decode_table"]["plans"] >= 3
    if not static and not moonep:
        assert info["ep_dispatch_algorithm"] == "balanced"
    assert not info["disable_overlap_schedule"]
    assert "[Expert Balancedness]" in server.log
    assert re.search(r"MiB reserved on each rank.*(KV Cache is allocated|Memory pool end)", server.log, re.S)


@on(lambda setup: setup.keeps_moving and setup.has("deepep"))
def test_stopping_the_recorder_does_not_blind_the_rebalancer(server, oracle):
    server.post("/stop_expert_distribution_record")
    server.post("/dump_expert_distribution_record")
    before = metrics(server)
    for seed in itertools.count(20):
        oracle.check(server, random_prompts([50, 51], seed=seed), 20)
        if (after := metrics(server))["rebalances_total"] >= before["rebalances_total"] + 2:
            break
        assert seed < 23
    assert after["skipped_rebalances_total:no_load"] == 0
    server.post("/dump_expert_distribution_record")
    assert not torch.load(max(server.folder.glob("*.pt")), weights_only=True)["logical_count"].any()


def greedy_after(model, embeddings, new_tokens):
    """transformers' tokens, and their log-probabilities."""
    tokens, logprobs = [], []
    for _ in range(new_tokens):
        given = torch.cat([embeddings, model.get_input_embeddings()(torch.tensor(tokens, dtype=torch.long))])
        best = model(inputs_embeds=given[None]).logits[0, -1].log_softmax(dim=0).max(dim=0)
        tokens, logprobs = [*tokens, int(best.indices)], [*logprobs, float(best.values)]
    return tokens, logprobs


@on(lambda setup: setup.by_time)
def test_embeddings_are_answered_as_transformers_does_unless_a_layer_routes_by_token(server, setup, oracle):
    random = torch.Generator().manual_seed(0)
    width, scale = oracle.model.config.hidden_size, oracle.model.get_input_embeddings().weight.std()
    prompts = [torch.randn(length, width, generator=random) * scale for length in (9, 40, 1)]

    def ask(rows, **options):
        sampling = {"temperature": 0, "max_new_tokens": 4, "ignore_eos": True}
        return server.post("/generate", input_embeds=rows, sampling_params=sampling, return_logprob=True, **options)

    if setup.family == "v4":
        for request in (lambda: ask(prompts[0].tolist()), lambda: oracle.check_override(server)):
            with pytest.raises(RuntimeError, match=r"400 .*hash layers route by token id"):
                request()
        return
    for bad in ([[0.5] * (width - 1)], [[0.5] * width, [0.5]], [[1e300] * width]):
        with pytest.raises(RuntimeError, match=f"400 .*must be {width} finite numbers"):
            ask(bad)
    with pytest.raises(RuntimeError, match=r"400 .*session"):
        ask(prompts[0].tolist(), session_params={"id": "any"})
    # The schedulers then find embeddings and tokens waiting, and prefill them in one batch.
    with ThreadPoolExecutor() as pool, faults.schedulers_stopped(server, seconds=1):
        of_tokens = pool.submit(oracle.check, server, random_prompts([12, 30, 5], seed=7), 4)
        of_embeddings = pool.submit(ask, [prompt.tolist() for prompt in prompts])
    of_tokens.result()
    for prompt, reply in zip([*prompts, prompts[0]], [*of_embeddings.result(), ask(prompts[0].tolist())], strict=True):
        tokens, logprobs = greedy_after(oracle.model, prompt, 4)
        assert reply["output_ids"] == tokens
        assert [each[0] for each in reply["meta_info"]["output_token_logprobs"]] == pytest.approx(logprobs, abs=1e-4)
    oracle.check_override(server)


@on(lambda setup: setup.pipeline and setup.family == "v3")
def test_an_embedding_takes_a_tokens_place_in_a_pipeline(server, oracle):
    oracle.check_override(server)


@on(lambda setup: setup.guesses)
def test_embeddings_are_refused_with_a_draft(server, oracle):
    with pytest.raises(RuntimeError, match=r"400 .*draft model needs the prompt's tokens"):
        oracle.check_override(server)


@on(lambda setup: not setup.pipeline)
def test_an_update_lands_by_the_live_placement(server, setup, checkpoint, update):
    (folder, oracle), moonep = update, setup.has("moonep")
    mapped = moonep and pages(server)
    try:
        (load if setup.guesses else reset_and_reload)(server, folder)
        if moonep:
            serve_through_slots(server, oracle)
            assert pages(server) == mapped, "the update has left pages behind, or new tensors unshared"
        oracle.check(server, random_prompts([60, 9], seed=3), 8)
    finally:
        load(server, checkpoint.served)


@on(lambda setup: not setup.pipeline and not setup.guesses and not setup.form)
def test_a_bad_update_is_refused_and_changes_nothing(server, setup, oracle, tmp_path):
    tensors, config = formats.read(setup.write(tmp_path / "whole", seed=2).served)
    name = "model.norm.weight" if setup.stock else max(name for name in tensors if ".experts.9." in name)
    bad = formats.write(tmp_path / "misshapen", tensors | {name: tensors[name][1:]}, config)
    ours = re.escape(json.dumps(f"{name} in {bad}/model.safetensors")[1:-1])
    messages = {bad: "Roll(ing|ed) back" if setup.stock else ours}
    if setup.stock:
        for fault in ("truncated", "a shard missing"):
            bad = setup.write(tmp_path / fault, seed=2, max_shard_size="400KB").served
            shard = max(bad.glob("*.safetensors"))
            shard.write_bytes(shard.read_bytes()[:-100]) if fault == "truncated" else shard.unlink()
            messages[bad] = re.escape(shard.name)
    for bad, message in messages.items():
        with pytest.raises(RuntimeError, match=f"400 .*{message}"):
            load(server, bad)
        server.post("/flush_cache?timeout=30")
        oracle.check(server, random_prompts([20, 9], seed=4), 4)


@on(lambda setup: setup.keeps_moving)
def test_an_update_in_the_middle_of_a_migration_lands_whole(server, checkpoint, oracle, update):
    # Each update comes a few steps after the last, and so they fall on every stage of a rebalance.
    for seed, (folder, its_oracle) in enumerate([update, (checkpoint.served, oracle)] * 4):
        load(server, folder)
        its_oracle.check(server, random_prompts([40], seed=seed), 4)


@on(lambda setup: setup.keeps_journal)
def test_a_replay_of_the_servers_counts_decides_the_same_at_every_step(server):
    def agreement(decisions):
        for ranks, ours in zip(steps, decisions, strict=True):
            yield all(all(map(np.array_equal, rank["decided"], ours)) for rank in ranks)

    steps = journal.read_journals(server)
    held, turns = (np.array(states) for states in zip(*(ranks[0]["decided"] for ranks in steps), strict=True))
    placed = 20 // held.shape[2]
    changes = [np.diff(states, axis=0).any() for states in (held[..., :placed], held[..., placed:], turns)]
    assert changes == [True, held.shape[3] > placed, True]
    assert list(agreement(journal.replayed(steps))) == [True] * len(steps)
    assert not all(agreement(journal.replayed(steps, delay=1))), "a replay that lags by a step would pass too"


@on(lambda setup: setup.by_time)
def test_record_saves_real_tokens_in_no_order_and_only_for_the_admin(server, oracle):
    # In a mode that is off, no rebalance restarts the sample.
    result_of("mode", server.url, "off", "--admin-api-key", ADMIN_KEY)
    server.post("/start_expert_distribution_record")
    generate(server, few_words(40), 2)
    reply = requests.post(server.url + LOAD_ROUTE, headers=server.headers(LOAD_ROUTE), timeout=60)
    for layer in np.load(io.BytesIO(reply.content))["token_sample"].swapaxes(0, 1)[1:]:
        tokens = layer[layer[:, 0] >= 0]
        assert len(tokens) > 500
        assert (np.diff(tokens, axis=1) > 0).all(), "a token has an expert twice, or in the router's order"
        assert tokens.shape[1] == oracle.model.config.num_experts_per_tok
        assert np.array_equal(np.lexsort(tokens.T), np.arange(len(tokens)))
    assert requests.post(server.url + LOAD_ROUTE, timeout=60).status_code in (401, 403)
    assert "sample" not in str(server.state().keys())
    assert ADMIN_KEY not in requests.get(f"{server.url}/server_info", timeout=60).text + server.log


@on(lambda setup: setup is SETUPS["SGLang's v2, tp"])
def test_a_recorded_file_has_the_sample_and_is_its_owners_alone(server, tmp_path):
    with ThreadPoolExecutor() as pool:
        output = tmp_path / "load.npz"
        recording = pool.submit(
            result_of, "record", server.url, "--seconds", 1, "-o", output, "--admin-api-key", ADMIN_KEY
        )
        while not recording.done():
            generate(server, few_words(50), 1)
    assert "sample of" in " ".join(recording.result()["notes"])
    assert (stat.S_IMODE(output.stat().st_mode), read_trace(output).sample.shape[1:]) == (0o600, (4, 3))
    assert not result_of("plan", output, "--ranks", 2)["crossings_guessed"]
