"""Check a running server against transformers, in float32."""

import base64
import functools
import itertools
import json

import requests
import torch
from transformers import AutoModelForCausalLM

from devtools.reference import INNER_TIE, NEAR_TIE, find_deciding_tie
from support.checkpoints import random_prompts

REBALANCE_OFTEN = ("--enable-eplb", "--ep-num-redundant-experts", "4", "--eplb-rebalance-num-iterations", "5")
# One move a step, so that most steps fall within a migration.
INCREMENTAL = (*REBALANCE_OFTEN, "--eplb-algorithm", "incremental", "--eplb-move-cost", "0")
INCREMENTAL += ("--eplb-max-moves-per-step", "1")
# A plan by time settles, whereas one for the counts goes on moving experts after each few steps' noise.
KEEP_MOVING = ("--ep-crossing-cost", "0")
COPY_EAGERLY = ("--moe-a2a-backend", "moonep", "--moonep-tolerance", "0", "--moonep-copy-cost", "0")
EXACT, SHARED = ("--moonep-plan", "exact"), ("--moonep-slot-memory", "shared")
SMALL_MODEL = ("--skip-tokenizer-init", "--max-total-tokens", "4096")


def generate(server, prompts, new_tokens, **options):
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    return server.post("/generate", input_ids=prompts, sampling_params=sampling, return_logprob=True, **options)


def generate_with_retraction(server, prompt, new_tokens):
    """The request is taken out of the batch after its first tokens, and has to be prefilled again."""
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, "stream": True}
    with requests.post(f"{server.url}/generate", json=body, stream=True, timeout=300) as response:
        events = (line.removeprefix(b"data: ") for line in response.iter_lines(chunk_size=None) if b"{" in line)
        next(itertools.islice(events, 2, None))
        server.post("/pause_generation", mode="retract")
        server.post("/continue_generation")
        return json.loads(list(events)[-1])


def rebalances(server):
    """Counted on every rank."""
    return server.log.count("rebalance end")


def serve_through_slots(server, oracle, router=None):
    """Prefill until routes have gone to a prefetch slot. Few words make a load that replicas alone cannot even out."""
    before = server.moonep_totals()["prefetched_routes"]
    for seed in range(100, 130):
        prompts = [[2 + seed // 6 * 5 + token % 4 for token in each] for each in random_prompts([90, 70], seed=seed)]
        oracle.check(router or server, prompts, 1)
        if server.moonep_totals()["prefetched_routes"] > before:
            return
    raise AssertionError("No route went to a prefetch slot")


def metrics(server):
    """Ours, as {"name:label:label": value}."""
    # A forked server may import this module, and must not have the library before SGLang has set it up.
    from prometheus_client.parser import text_string_to_metric_families

    families = text_string_to_metric_families(requests.get(f"{server.url}/metrics", timeout=60).text)
    samples = (sample for family in families for sample in family.samples if sample.name.startswith("sglang_ep"))
    return {
        ":".join([sample.name.removeprefix("sglang_ep_"), *sample.labels.values()]): sample.value for sample in samples
    }


def recorded_counts(server, prompt):
    """The recorder's [layers, experts] for one prefill."""
    return recorded_steps(server, prompt, 1)[0].sum(dim=0)


def recorded_steps(server, prompt, new_tokens):
    """The recorder's [steps, layers, experts] for one request, taken over its HTTP endpoints, and the new tokens."""
    server.post("/flush_cache?timeout=30")
    server.post("/start_expert_distribution_record")
    (reply,) = generate(server, [prompt], new_tokens)
    earlier = set(server.folder.glob("*.pt"))
    server.post("/dump_expert_distribution_record")
    (dump,) = set(server.folder.glob("*.pt")) - earlier
    steps = torch.load(dump, weights_only=True)["logical_count"]
    return steps[steps.flatten(1).any(dim=1)], reply["output_ids"]


class Oracle:
    def __init__(self, model):
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)

    def check(self, server, prompts, new_tokens, tolerance=NEAR_TIE):
        return self.check_replies(prompts, generate(server, prompts, new_tokens), new_tokens, tolerance)

    def check_replies(self, prompts, replies, new_tokens, tolerance=NEAR_TIE):
        """Every token is transformers' greedy choice after the tokens before it, with its log-probability.

        Rounding, which differs by host, settles a near-tie in a router or an indexer. One may go the other way, if
        transformers then gives the whole reply.
        """
        for prompt, reply in zip(prompts, replies, strict=True):
            assert len(reply["output_ids"]) == new_tokens
            errors = self._errors(prompt, reply)
            if not errors.max() <= tolerance:
                tie = find_deciding_tie(functools.partial(self._errors, prompt, reply), tolerance, INNER_TIE)
                assert tie, f"After {len(prompt)} tokens, the log-probabilities are off by {errors.tolist()}"
                print(f"After {len(prompt)} tokens, the server settled {tie} the other way")
        return replies

    def _errors(self, prompt, reply):
        """[tokens] how far each is from being the likeliest, or from its reported log-probability."""
        tokens = reply["output_ids"]
        logits = self.model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=len(tokens)).logits[0]
        expected = logits.log_softmax(dim=-1)
        chosen = expected[range(len(tokens)), tokens]
        reported = torch.tensor([entry[0] for entry in reply["meta_info"]["output_token_logprobs"]])
        assert reported.shape == chosen.shape
        return torch.maximum(expected.amax(dim=-1) - chosen, (reported - chosen).abs())

    def check_override(self, server):
        """`/v1/score`, with an embedding in place of one of the prompt's tokens."""
        tokens, labels, embed = [7, 3, 8, 9], [4, 5], self.model.get_input_embeddings()
        embeddings = embed(torch.tensor(tokens))
        embeddings[1] = embed.weight[10:14].mean(dim=0)
        given = {"embed_override_token_id": tokens[1], "query_embed_overrides": [embeddings[1].tolist()]}
        reply = server.post("/v1/score", query=tokens[:-1], items=[tokens[-1:]], label_token_ids=labels, **given)
        expected = self.model(inputs_embeds=embeddings[None]).logits[0, -1].log_softmax(dim=0)[labels]
        assert (torch.tensor(reply["scores"][0]).log() - expected).abs().max() <= NEAR_TIE

    def routes(self, prompt):
        """By MoE layer, [tokens, top_k] the experts that transformers' own routers choose."""
        found = {}
        hooks = [
            module.register_forward_pre_hook(lambda _, inputs, index=index: found.update({index: inputs[1]}))
            for index, layer in enumerate(self.model.model.layers)
            for name, module in layer.named_modules()
            if name.endswith(".experts")
        ]
        self.model(torch.tensor([prompt]))
        for hook in hooks:
            hook.remove()
        return {index: ids.reshape(len(prompt), -1) for index, ids in found.items()}

    def counts(self, prompt):
        """[layers, experts] those routes, counted."""
        experts = getattr(self.model.config, "n_routed_experts", None) or self.model.config.num_local_experts
        counts = torch.zeros(self.model.config.num_hidden_layers, experts).long()
        for index, ids in self.routes(prompt).items():
            counts[index] = ids.flatten().bincount(minlength=experts)
        return counts

    def check_routes(self, server, prompts, new_tokens):
        """For a server with --enable-return-routed-experts."""
        for prompt, reply in zip(
            prompts, generate(server, prompts, new_tokens, return_routed_experts=True), strict=True
        ):
            tokens = prompt + reply["output_ids"][:-1]
            ids = torch.frombuffer(bytearray(base64.b64decode(reply["meta_info"]["routed_experts"])), dtype=torch.int32)
            ids = ids.view(len(tokens), self.model.config.num_hidden_layers, -1)
            for index, expected in self.routes(tokens).items():
                assert ids[:, index].sort().values.tolist() == expected.sort().values.tolist(), f"layer {index}"


def reset_and_reload(server, model):
    """As a trainer proves that its update reaches every weight."""
    for action in ("snapshot", "reset_tensors"):
        assert server.post("/weights_checker", action=action)["success"]
    assert server.post("/update_weights_from_disk", model_path=str(model))["success"]
    server.post("/flush_cache?timeout=30")
