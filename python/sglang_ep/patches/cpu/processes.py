"""How the server's processes start, share the host, and end.

Has `sglang.launch_server` and `sglang serve` fork the ranks, the DP controller and the detokenizer.

Why: SGLang spawns them, as CUDA requires, and each then repeats the launcher's imports. That is most of start-up.

Drop when: SGLang asks the platform how to start its processes.

Gives each rank an equal share of the host's cores, and keeps gloo's threads from stalling it.

Why: SGLang wants a NUMA node for each rank, and binds threads with a kernel that only its own CPU build has.

Drop when: SGLang lets a platform bind its own threads.

Lets a server's later nodes start on the same host as its first.

Why: under DP attention every node insists that the ports at `--dist-init-addr` are free, though only the first listens
on them.

Drop when: SGLang checks them only on the first node.

Gives a tokenizer worker two minutes to answer uvicorn, unless `SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT` is set.

Why: a worker answers only once it has imported SGLang, which on a few busy cores takes more than the 10 s that it has.
uvicorn then kills it and starts another, for ever.

Drop when: SGLang's workers answer before their imports.

When a rank is lost, has the others say which, and every node end at once with a failing status.

Why: gloo's error names only a port. The first node then sleeps for up to 65 s, for CUDA core dumps, and a later one
exits with status 0.

Drop when: SGLang names the rank, and skips the dumps on a host with no GPU.
"""

import logging
import multiprocessing
import os
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_device, get_parallel
from sglang.srt.utils.network import wait_port_available

from sglang_ep.cpu.cores import calm_gloo_threads, parse_cores, pin, take_share
from sglang_ep.cpu.memory import ranks_on_host
from sglang_ep.cpu.processes import ForkedIfSafe, is_launcher, naming_lost_ranks
from sglang_ep.patches import hooks

logger = logging.getLogger(__name__)

_BOOTSTRAP = "sglang.srt.distributed.bootstrap"
_BIND = "SGLANG_CPU_OMP_THREADS_BIND"


def apply() -> None:
    if is_launcher():
        forking = SimpleNamespace(**vars(multiprocessing) | {"Process": ForkedIfSafe})
        hooks.assign("sglang.srt.entrypoints.engine.mp", forking)

    hooks.replace(f"{_BOOTSTRAP}._bind_threads_if_cpu", _bind)
    hooks.replace(f"{_BOOTSTRAP}._init_cpu_threads_env", lambda **_: None)
    hooks.around(f"{_BOOTSTRAP}.init_parallel_runtime", _make_groups)
    hooks.around("torch.distributed.new_subgroups", _make_groups)

    hooks.assign("sglang.srt.server_args.wait_port_available", _wait_on_first_node)

    hooks.assign("sglang.srt.environ.envs.SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT.default", 120)

    hooks.around("sglang.srt.managers.scheduler.Scheduler.run_event_loop", _serve)
    hooks.after("sglang.srt.entrypoints.engine.Engine._launch_scheduler_processes", _fail_with_the_ranks)
    envs.SGLANG_CUDA_COREDUMP_BEFORE_CRASH.default = envs.SGLANG_PYSPY_DUMP_BEFORE_CRASH.default = False


def _make_groups(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with calm_gloo_threads():
        return original(*args, **kwargs)


def _bind(**_: Any) -> None:
    device, ranks = get_device(), ranks_on_host()
    rank = (device.gpu_id - device.base_gpu_id) // device.gpu_id_step % ranks
    chosen = os.environ.get(_BIND, "all")
    if chosen == "all":
        cores = take_share(rank, ranks)
    else:
        lists = chosen.split("|")
        if len(lists) < ranks:
            raise ValueError(f"{_BIND} has {len(lists)} lists of cores, but this host runs {ranks} ranks")
        cores = parse_cores(lists[rank])
        pin(cores, threads=len(cores))
    logger.info("CPU platform: this rank runs on cores %s", cores)


def _wait_on_first_node(*args: Any, **kwargs: Any) -> bool:
    return bool(get_parallel().node_rank > 0 or wait_port_available(*args, **kwargs))


def _serve(run: Callable[[Any], None], scheduler: Any) -> None:
    with naming_lost_ranks(get_parallel().node_rank):
        run(scheduler)


def _fail_with_the_ranks(launched: tuple[Any, Any], *_: Any, **__: Any) -> None:
    result, processes = launched
    block = result.block_until_scheduler_exits

    def block_or_fail() -> None:
        block()
        if any(process.exitcode for process in processes):
            raise SystemExit(f"Node {get_parallel().node_rank} stops, since one of the server's ranks was lost")

    result.block_until_scheduler_exits = block_or_fail
