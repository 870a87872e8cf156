"""Gives each rank an equal share of the host's cores, and keeps gloo's threads from stalling it.

Why: SGLang wants a NUMA node for each rank, and binds threads with a kernel that only its own CPU build has.

Drop when: SGLang lets a platform bind its own threads.
"""

import logging
import os
from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_device

from sglang_ep.cpu.cores import calm_gloo_threads, parse_cores, pin, take_share
from sglang_ep.cpu.memory import ranks_on_host
from sglang_ep.patches import hooks

logger = logging.getLogger(__name__)

_BOOTSTRAP = "sglang.srt.distributed.bootstrap"
_BIND = "SGLANG_CPU_OMP_THREADS_BIND"


def apply() -> None:
    hooks.replace(f"{_BOOTSTRAP}._bind_threads_if_cpu", _bind)
    hooks.replace(f"{_BOOTSTRAP}._init_cpu_threads_env", lambda **_: None)
    hooks.around(f"{_BOOTSTRAP}.init_parallel_runtime", _make_groups)
    hooks.around("torch.distributed.new_subgroups", _make_groups)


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
