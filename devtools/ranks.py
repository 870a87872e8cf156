"""Run a function on several gloo ranks over loopback, without a server."""

import multiprocessing
import os
import traceback
from collections.abc import Callable
from datetime import timedelta
from multiprocessing.connection import Connection, wait
from tempfile import TemporaryDirectory
from typing import Any

import cloudpickle
import torch.distributed as dist

from sglang_ep.kernels.cpu.threads import use_threads
from sglang_ep.portable.cores import calm_gloo_threads

# Ranks fork from a process that has torch and Numba imported but no threads yet: quick, and safe under OpenMP.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "numba.cpython.builtins", "numba.np.arraymath", "numba.np.linalg"])


def run_ranks(ranks: int, function: Callable[..., Any], *args: Any) -> list[Any]:
    """Each rank's result of function(*args), with the default process group set up. A rank's failure is raised."""
    with TemporaryDirectory() as folder:
        work = cloudpickle.dumps((function, args))
        pipes = [_CONTEXT.Pipe(duplex=False) for _ in range(ranks)]
        processes = [
            _CONTEXT.Process(target=_main, args=(rank, ranks, f"file://{folder}/store", work, writer))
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


def _main(rank: int, ranks: int, store: str, work: bytes, writer: Connection) -> None:
    try:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        use_threads(1)
        dist.init_process_group("gloo", store, timedelta(minutes=5), ranks, rank)
        calm_gloo_threads()
        function, args = cloudpickle.loads(work)
        result = function(*args)
        dist.barrier()
        writer.send_bytes(cloudpickle.dumps((None, result)))
    except BaseException:
        writer.send_bytes(cloudpickle.dumps((traceback.format_exc(), None)))
