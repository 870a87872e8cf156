"""Kill a forked server's process at an exact point, and see what its clients got until then."""

import functools
import itertools
import json
import os
import pkgutil
import re
import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import requests

from devtools.server import wait_until
from support.checkpoints import random_prompts
from support.oracle import REBALANCE_OFTEN

# Between a layer's dispatch and its combine.
DISPATCH = "sglang.srt.layers.moe.fused_moe_triton.layer.FusedMoE.run_moe_core"
# With the experts of a rebalance staged, or about to be, and the layer not yet switched.
REBALANCE = "sglang_ep.balancing.sender.WeightSender.stage"
TRANSFER = "sglang.srt.distributed.device_communicators.mooncake_transfer_engine.MooncakeTransferEngine"
TRANSFER += ".batch_transfer_sync"

# One move a step, so that most steps fall within a migration.
ALWAYS_MIGRATING = (*REBALANCE_OFTEN, "--eplb-algorithm", "incremental")
ALWAYS_MIGRATING += ("--eplb-move-cost", "0", "--eplb-max-moves-per-step", "1")

_ORDER = "fault.json"
ENDING_SECONDS = 45


def traps():
    """`prepare` for a forked server. The points do nothing until `arm` names one."""
    for point in (DISPATCH, REBALANCE, TRANSFER):
        owner, _, name = point.rpartition(".")
        holder = pkgutil.resolve_name(owner)
        setattr(holder, name, _trapped(point, getattr(holder, name)))


def arm(server, point, rank=None, calls=0):
    """The rank is killed at that point, after so many more calls. With no rank, the whole server is."""
    draft = server.folder / "draft.json"
    draft.write_text(json.dumps({"point": point, "rank": rank, "calls": calls}))
    draft.replace(server.folder / _ORDER)


def _trapped(point, function):
    calls = 0

    @functools.wraps(function)
    def trapped(*args, **kwargs):
        nonlocal calls
        import torch.distributed as dist

        order = json.loads(Path(_ORDER).read_text()) if Path(_ORDER).exists() else {"point": None}
        if order["point"] == point and order["rank"] in (None, dist.get_rank()):
            calls += 1
            if calls > order["calls"]:
                Path("victim").write_text(str(os.getpid()))
                os.kill(0 if order["rank"] is None else os.getpid(), signal.SIGKILL)
        return function(*args, **kwargs)

    return trapped


def victim(server):
    """The id of the process that reached the armed point."""
    return int((server.folder / "victim").read_text())


def stream(server, prompt, new_tokens, **options):
    """Yields the reply so far after each token. It just ends if the server does."""
    sampling = {"temperature": 0, "max_new_tokens": new_tokens, "ignore_eos": True}
    body = {"input_ids": prompt, "sampling_params": sampling, "return_logprob": True, "stream": True, **options}
    with (
        requests.post(
            f"{server.url}/generate", json=body, headers=server.headers("/generate"), stream=True, timeout=300
        ) as response,
        suppress(requests.exceptions.ChunkedEncodingError),
    ):
        response.raise_for_status()
        yield from (json.loads(line[6:]) for line in response.iter_lines(chunk_size=None) if b"{" in line)


def retracted(server, prompt):
    """The reply to a request that is retracted after its first tokens, and aborted a few tokens after it is back."""
    events = stream(server, prompt, 600, rid="retracted")
    next(itertools.islice(events, 2, None))
    server.post("/pause_generation", mode="retract")
    server.post("/continue_generation")
    back = (reply for reply in events if reply["meta_info"]["num_retractions"])
    reply = next(itertools.islice(back, 8, None))
    server.post("/abort_request", rid="retracted")
    for _ in events:
        pass
    return reply


def check_so_far(oracle, prompt, reply):
    oracle.check_replies([prompt], [reply], len(reply["output_ids"]))


def wait_until_ended(server):
    """By itself: the launcher reports a failure, and no process is left."""
    server.process.join(ENDING_SECONDS)
    assert server.process.exitcode not in (None, 0), server.log[-4000:]
    wait_until(lambda: not server.processes(), ENDING_SECONDS)


def kill_while_streaming(server, oracle, point, rank):
    """Two requests have begun when the rank is killed. Both end early, with no wrong token."""
    prompts, new_tokens = random_prompts([41, 263], seed=9), 700
    streams = [stream(server, prompt, new_tokens) for prompt in prompts]
    first = [next(events) for events in streams]
    arm(server, point, rank, calls=2)
    replies = [[reply, *events][-1] for reply, events in zip(first, streams, strict=True)]
    wait_until_ended(server)
    # Another rank says so, or the launcher, whichever is first.
    assert re.search(rf"pid[ =]{victim(server)}\) (has died|crashed)", server.log), server.log[-4000:]
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply["meta_info"]["finish_reason"] is None
        check_so_far(oracle, prompt, reply)


@contextmanager
def schedulers_stopped(server, seconds):
    """They go on so many seconds after the block. They are the processes that hold gloo's threads."""
    stopped = [process for process in server.processes() if _runs_gloo(process)]
    assert stopped
    for process in stopped:
        process.suspend()
    try:
        yield
        time.sleep(seconds)
    finally:
        for process in stopped:
            process.resume()


def _runs_gloo(process):
    return any("gloo" in name.read_text() for name in Path(f"/proc/{process.pid}/task").glob("*/comm"))


def hear_late_on_one_rank():
    """`prepare`: each of the second rank's control requests reaches it three turns of its loop late."""
    import torch.distributed as dist
    from sglang.srt.managers.scheduler_components.request_receiver import SchedulerRequestReceiver as Receiver

    pull, late = Receiver._pull_raw_reqs, [[], [], []]

    def pull_late(receiver):
        if not dist.get_rank():
            return pull(receiver)
        work, control = receiver._split_work_and_control_reqs(pull(receiver))
        late.append(control)
        return work + late.pop(0)

    Receiver._pull_raw_reqs = pull_late
