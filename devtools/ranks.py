"""Run a function on several gloo ranks over loopback, without a server."""

import os
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from tempfile import TemporaryDirectory
from typing import Any, Literal

import cloudpickle
import torch
import torch.distributed as dist

from devtools.forks import CONTEXT
from sglang_ep.cpu.cores import calm_gloo_threads
from sglang_ep.kernels.cpu.threads import use_threads


def run_ranks(
    ranks: int, function: Callable[..., Any], *args: Any, group: bool = True, gpus: bool = False
) -> list[Any]:
    """Each rank's result of function(*args). A rank's failure is raised.

    group: set up the default process group. Without it, the function is given its rank before the arguments.
    gpus: give each rank its own, and have the group carry their tensors over NCCL.
    """
    with TemporaryDirectory() as folder:
        work = cloudpickle.dumps((function, args))
        pipes = [CONTEXT.Pipe(duplex=False) for _ in range(ranks)]
        processes = [
            CONTEXT.Process(target=_main, args=(rank, ranks, group and f"file://{folder}/store", gpus, work, writer))
            for rank, (_, writer) in enumerate(pipes)
        ]
        for process, (_, writer) in zip(processes, pipes, strict=True):
            process.start()
            writer.close()
        try:
            results, pending = {}, {reader: rank for rank, (reader, _) in enumerate(pipes)}
            while pending:
                for reader in wait(pending):
                    rank = pending.pop(reader)
                    failure, results[rank] = cloudpickle.loads(reader.recv_bytes())
                    if failure:
                        raise RuntimeError(f"Rank {rank} failed:\n{failure}")
            for process in processes:
                process.join(timeout=30)
            return [results[rank] for rank in range(ranks)]
        finally:
            for process in processes:
                process.kill()
                process.join()


def _main(rank: int, ranks: int, store: str | Literal[False], gpus: bool, work: bytes, writer: Connection) -> None:
    try:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        use_threads(1)
        if gpus:
            torch.cuda.set_device(rank)
        if store:
            backend = "cpu:gloo,cuda:nccl" if gpus else "gloo"
            with calm_gloo_threads():
                dist.init_process_group(backend, store, timedelta(minutes=5), ranks, rank)
        function, args = cloudpickle.loads(work)
        result = function(*args) if store else function(rank, *args)
        dist.barrier()
        writer.send_bytes(cloudpickle.dumps((None, result)))
    except BaseException:
        writer.send_bytes(cloudpickle.dumps((traceback.format_exc(), None)))
