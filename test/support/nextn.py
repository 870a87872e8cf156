"""A small V3 whose NextN layer is built to be accepted, and transformers' account of how often it should be."""

import copy

import torch
from torch.nn.functional import rms_norm

from support import formats
from support.checkpoints import RELEASED_V3_KEYS, deepseek_v3_config, random_model
from support.oracle import Oracle

LAYERS = 3
_DRAFT = f"model.layers.{LAYERS}"
_FAINT = 0.05


def write_nextn_checkpoint(folder, seed=0, dense=0):
    """The first MoE layer does most of the target's work, and the draft is a copy that sees mostly the embedding.

    dense: the layers before it. SGLang's file overlaps two batches only after a dense layer.
    """
    model = random_model(
        deepseek_v3_config(**RELEASED_V3_KEYS, num_hidden_layers=LAYERS, first_k_dense_replace=dense), seed
    )
    model.requires_grad_(False)
    embedding = model.model.embed_tokens.weight
    width = embedding.shape[1]
    embedding.copy_(rms_norm(embedding, [width]))
    for name, weight in model.model.layers.named_parameters():
        if not name.startswith(f"{dense}.") and ("o_proj" in name or "down_proj" in name):
            weight *= _FAINT
    model.save_pretrained(folder / "target")

    tensors, config = formats.read(folder / "target")
    first = {name: tensor for name, tensor in tensors.items() if name.startswith(f"model.layers.{dense}.")}
    tensors |= {name.replace(f"model.layers.{dense}", _DRAFT): tensor.clone() for name, tensor in first.items()}
    own = {
        "enorm": torch.ones(width),
        "hnorm": torch.ones(width),
        "eh_proj": torch.cat([torch.eye(width), _FAINT * torch.randn(width, width) / width**0.5], dim=1),
        "shared_head.norm": tensors["model.norm.weight"].clone(),
    }
    tensors |= {f"{_DRAFT}.{name}.weight": tensor for name, tensor in own.items()}
    (folder / "nextn").mkdir()
    return formats.write(folder / "nextn", tensors, config | {"num_nextn_predict_layers": 1})


class DraftOracle(Oracle):
    def __init__(self, checkpoint):
        super().__init__(checkpoint.with_name("target"))
        self._join = formats.read(checkpoint)[0][f"{_DRAFT}.eh_proj.weight"]
        self._draft = copy.deepcopy(self.model.model)
        self._draft.layers = self._draft.layers[self.model.config.first_k_dense_replace :][:1]

    def chains(self, prompt, output, steps):
        """For each pass of the target after prefill: the tokens before it, and the draft's guesses that it checks."""
        tokens, known = prompt + output, len(prompt) + 1
        target_states = self.model.model(torch.tensor([tokens])).last_hidden_state[0]
        while known < len(tokens):
            guesses = self._guess(tokens[1:known], target_states[: known - 1], steps)
            yield tokens[:known], guesses
            right = [guess == token for guess, token in zip(guesses, tokens[known:], strict=False)]
            known += [*right, False].index(False) + 1

    def _guess(self, tokens, states, steps):
        for _ in range(steps):
            parts = (self._draft.embed_tokens(torch.tensor(tokens)), states)
            joined = torch.cat([rms_norm(part, part.shape[1:], eps=1e-6) for part in parts], dim=1) @ self._join.T
            state = self._draft(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0, -1:]
            tokens, states = [*tokens, int(self.model.lm_head(state).argmax())], torch.cat([states, state])
        return tokens[-steps:]
