"""Check a running server against transformers, in float32."""

import functools

import torch
from transformers import AutoModelForCausalLM

# Only the order of rounding may differ, so a token may differ only where two are this close in log-probability.
NEAR_TIE = 1e-3

REBALANCE_OFTEN = ("--enable-eplb", "--ep-num-redundant-experts", "4", "--eplb-rebalance-num-iterations", "5")
COPY_EAGERLY = ("--moe-a2a-backend", "moonep", "--moonep-tolerance", "0", "--moonep-copy-cost", "0")
SMALL_MODEL = ("--skip-tokenizer-init", "--max-total-tokens", "4096")


def generate(server, prompts, new_tokens, **options):
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    return server.post("/generate", input_ids=prompts, sampling_params=sampling, return_logprob=True, **options)


def rebalances(server):
    """Counted on every rank."""
    return server.log.count("rebalance end")


def recorded_counts(server, prompt):
    """The recorder's [layers, experts] for one prefill, taken over its HTTP endpoints."""
    for _ in range(3):
        server.post("/flush_cache?timeout=30")
        server.post("/start_expert_distribution_record")
        before = rebalances(server)
        generate(server, [prompt], 1)
        server.post("/dump_expert_distribution_record")
        # A rebalance takes the counts with it.
        if rebalances(server) == before:
            return torch.load(max(server.folder.glob("*.pt")), weights_only=True)["logical_count"].sum(dim=0)
    raise AssertionError("A rebalance interrupted every recording")


class Oracle:
    def __init__(self, model):
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)

    def check(self, server, prompts, new_tokens, tolerance=NEAR_TIE):
        """Every token is transformers' greedy choice after the tokens before it, with its log-probability."""
        replies = generate(server, prompts, new_tokens)
        for prompt, reply in zip(prompts, replies, strict=True):
            tokens = reply["output_ids"]
            assert len(tokens) == new_tokens
            logits = self.model(torch.tensor([prompt + tokens[:-1]]), logits_to_keep=new_tokens).logits[0]
            expected = logits.log_softmax(dim=-1)
            chosen = expected[range(new_tokens), tokens]
            torch.testing.assert_close(chosen, expected.amax(dim=-1), atol=tolerance, rtol=0)
            reported = torch.tensor([entry[0] for entry in reply["meta_info"]["output_token_logprobs"]])
            torch.testing.assert_close(reported, chosen, atol=tolerance, rtol=0)
        return replies

    def counts(self, prompt):
        """[layers, experts] the routes that transformers' own routers choose."""
        counts = torch.zeros(self.model.config.num_hidden_layers, self.model.config.num_local_experts).long()

        def count(row, _, inputs):
            row += inputs[1].flatten().bincount(minlength=len(row))

        hooks = [
            module.register_forward_pre_hook(functools.partial(count, row))
            for row, layer in zip(counts, self.model.model.layers, strict=True)
            for name, module in layer.named_modules()
            if name.endswith(".experts")
        ]
        self.model(torch.tensor([prompt]))
        for hook in hooks:
            hook.remove()
        return counts
