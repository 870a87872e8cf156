"""What each launch is put through, and what is noted of it."""

import logging
import os
from logging.handlers import BufferingHandler
from pathlib import Path

import numpy as np
import torch

from sglang_ep.config import BASELINE, OFF, ON
from sglang_ep.layers.moe.layout import expert_tensors, live_placements
from sglang_ep.runtime import EpRuntime
from support.pretend_gpu.checkpoints import VOCABULARY
from support.pretend_gpu.findings import Round, Served
from support.pretend_gpu.graphs import Graph
from support.pretend_gpu.server import Server

_MOST_ROUNDS = 20


def serve(rank, launch, checkpoint, folder, port, fault=lambda: None):
    """fault: is called once the server has started."""
    (own := Path(folder) / str(rank)).mkdir()
    os.chdir(own)
    logger, log = logging.getLogger("sglang_ep"), BufferingHandler(capacity=10_000)
    logger.setLevel(logging.INFO)
    logger.addHandler(log)
    server = Server(launch, checkpoint, rank, port)
    fault()
    rounds, left_behind = server.run(_script(server))
    model, layer = server.scheduler.tp_worker.model_runner.model, next(iter(EpRuntime.current.layers.values()))
    lines = [record.getMessage() for record in log.buffer]
    return Served(type(model).__module__, type(layer.quant_method).__name__, lines, rounds, left_behind)


def _script(server):
    layers = EpRuntime.current.layers.values()
    at_start = [{name: tensor.clone() for name, tensor in expert_tensors(layer).items()} for layer in layers]
    rounds = {"start": (yield from _round(server))}
    rounds["idle rank"] = yield from _round(server, busy=server.rank == 0)
    rounds |= yield from _until_moved(server, "rebalanced", rounds["start"].placement)

    server.ask_mode(ON if rounds["start"].mode == BASELINE else BASELINE)
    rounds |= yield from _until_moved(server, "other mode", live_placements())

    server.ask_mode(OFF)
    rounds["off"], left_behind = (yield from _round(server, new_tokens=2)), {}
    for name in at_start[0]:
        # As if the moves had left this tensor where it was.
        pairs = [(expert_tensors(layer)[name], old[name]) for layer, old in zip(layers, at_start, strict=True)]
        _swap(pairs)
        left_behind[name] = yield from _round(server, new_tokens=2)
        _swap(pairs)
    return rounds, left_behind


def _round(server, busy=True, new_tokens=5):
    """A rank's requests are the same every time. In decode there are five or three, which a graph has to pad."""
    prefills = server.args.disaggregation_mode == "prefill"
    count = busy * (12 if prefills else 5 - 2 * server.rank)
    prompts = torch.randint(VOCABULARY, (count, 8), generator=torch.Generator().manual_seed(server.rank)).tolist()
    named = {f"{server.rank}-{index}": prompt for index, prompt in enumerate(prompts)}
    steps, replays = len(server.steps), Graph.replays
    outputs = yield from server.generate(named, 1 if prefills else new_tokens)
    mode = EpRuntime.current.controller.serving
    return Round(outputs, server.steps[steps:], Graph.replays - replays, live_placements(), mode)


def _until_moved(server, name, before):
    """Serve until the controller has moved experts and has none on their way, and then for a last round."""
    rounds = {}
    for number in range(_MOST_ROUNDS):
        moved = not np.array_equal(live_placements(), before) and EpRuntime.current.controller.eplb.settled
        if not server.on_any_rank(not moved):
            return rounds | {name: (yield from _round(server))}
        rounds[f"{number} before {name}"] = yield from _round(server)
    raise AssertionError(f"No expert has moved in {_MOST_ROUNDS} rounds before {name!r}")


def _swap(pairs):
    for first, second in pairs:
        held = first.clone()
        first.copy_(second)
        second.copy_(held)
