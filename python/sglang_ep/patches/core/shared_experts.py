"""Lets SGLang's DeepSeek file fuse several shared experts, as V2 has, each in a row of its own.

Why: a checkpoint stores them as one wide MLP, and that file sizes its layer and loads its weights for exactly one.

Drop when: SGLang's file fuses any number.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE

from sglang_ep.patches import hooks

Weights = Iterable[tuple[str, torch.Tensor]]
_SHARED = re.compile(r"(.*\.mlp)\.shared_experts\.(gate|up|down)_proj\.weight")
# SGLang's id for each projection, its parameter, and the dimension along which the experts follow one another.
_PROJECTIONS = {"gate": ("w1", "w13_weight", 0), "up": ("w3", "w13_weight", 0), "down": ("w2", "w2_weight", 1)}


def apply() -> None:
    loader = "sglang.srt.models.deepseek_common.deepseek_weight_loader.DeepseekV2WeightLoaderMixin"
    hooks.around(f"{loader}.do_load_weights", _load)


def _load(load: Callable[..., None], model: Any, weights: Weights, *args: object, **options: object) -> None:
    if (fused := model.num_fused_shared_experts) < 2:
        load(model, weights, *args, **options)
        return
    model.num_fused_shared_experts = 0
    try:
        load(model, _without_shared(model, weights, fused), *args, **options)
    finally:
        model.num_fused_shared_experts = fused


def _without_shared(model: Any, weights: Weights, fused: int) -> Iterator[tuple[str, torch.Tensor]]:
    """Load the shared experts' weights, and pass the others on."""
    layers = {name: module for name, module in model.named_modules() if isinstance(module, FusedMoE)}
    for name, tensor in weights:
        found = _SHARED.fullmatch(name)
        if not found or not (layer := layers.get(f"{found[1]}.experts")):
            yield name, tensor
            continue
        shard, own, dimension = _PROJECTIONS[found[2]]
        parameter = getattr(layer, own)
        for index, part in enumerate(tensor.chunk(fused, dimension)):
            parameter.weight_loader(
                parameter, part, f"{found[1]}.experts.{own}", shard, model.config.n_routed_experts + index
            )
