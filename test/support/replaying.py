"""A small V4 whose layers all route by hash, so that a token's id settles its routes; and a rank that is slow."""

import time

import numpy as np
import torch

from support.checkpoints import deepseek_v4_config, random_model


def write_replaying_model(routes, folder, hidden=512, width=384):
    """routes: [tokens, layers, top_k]. At the default sizes, most of the model's work is its experts'."""
    tokens, layers, top_k = routes.shape
    sizes = {"vocab_size": tokens, "hidden_size": hidden, "moe_intermediate_size": width, "hc_mult": 2}
    routers = {"n_routed_experts": int(routes.max()) + 1, "num_experts_per_tok": top_k, "num_hash_layers": layers}
    model = random_model(deepseek_v4_config(num_hidden_layers=layers, compress_ratios=[0] * layers, **sizes, **routers))
    tables = [tensor for name, tensor in model.state_dict().items() if name.endswith("tid2eid")]
    for table, own in zip(tables, routes.swapaxes(0, 1), strict=True):
        table.copy_(torch.from_numpy(own))
    model.to(torch.bfloat16).save_pretrained(folder)
    return folder


def skewed_routes(tokens=512, layers=4, experts=16, top_k=3):
    """Returns [tokens, layers, top_k]. The hot experts are the first, and so start on the first rank."""
    scores = np.random.default_rng(0).gumbel(size=(tokens, layers, experts)) - 0.9 * np.log(np.arange(experts) + 1)
    return np.argsort(-scores)[..., :top_k]


def prompts_of(lengths, seed, tokens=512):
    rng = np.random.default_rng(seed)
    return [rng.integers(2, tokens, length).tolist() for length in lengths]


def slow_down(rank, factor):
    """Prepare a forked server so that one rank's experts take this many times as long."""
    from sglang_ep.layers.moe.cpu_method import CpuExpertMethod

    apply = CpuExpertMethod.apply

    def slowly(method, layer, dispatch_output):
        started = time.perf_counter()
        result = apply(method, layer, dispatch_output)
        until = started + (time.perf_counter() - started) * (factor if layer.moe_ep_rank == rank else 0)
        while time.perf_counter() < until:
            time.sleep(0)
        return result

    CpuExpertMethod.apply = slowly
