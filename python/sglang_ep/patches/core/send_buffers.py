"""Has experts travel on one process group. Where we send any, SGLang's EPLB uses our group too, and its own is not
warmed up. Where only SGLang sends them, measures its buffers for `sglang-ep status`.

Why: NCCL keeps point-to-point buffers for each group. SGLang allocates the default group's under `--enable-eplb`, even
if its EPLB does not run, and we send on the expert-parallel group, whose buffers our dispatcher uses too.

Drop when: SGLang's EPLB sends on the expert-parallel group.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from sglang.srt.runtime_context import get_parallel, get_server_args

from sglang_ep.config import EpConfig
from sglang_ep.distributed.transport import memory_taken_by
from sglang_ep.patches import hooks
from sglang_ep.runtime import EpRuntime

# What SGLang's warm-up took, if it ran.
_sglangs_bytes: int | None = None


def apply() -> None:
    hooks.around("sglang.srt.distributed.bootstrap._prewarm_eplb_p2p", _warm_up_default_group)
    hooks.assign("sglang.srt.eplb.expert_location_updater.P2POp", _transfer)
    hooks.after("sglang.srt.managers.scheduler.Scheduler.init_model_worker", _report)


def _our_group() -> dist.ProcessGroup | None:
    """The group that our runtime warms up, if it has every rank that SGLang's EPLB may name."""
    group = get_parallel().moe_ep_group.device_group
    return group if EpConfig.of(get_server_args()).sends_experts and group.size() == dist.get_world_size() else None


def _warm_up_default_group(warm_up: Callable[[], None]) -> None:
    global _sglangs_bytes
    if _our_group() is None:
        _sglangs_bytes = memory_taken_by(warm_up, torch.device("cuda"))


def _transfer(*, group: dist.ProcessGroup | None = None, **options: Any) -> dist.P2POp:
    return dist.P2POp(group=group or _our_group(), **options)


def _report(*_: object) -> None:
    if EpRuntime.current and _sglangs_bytes is not None:
        EpRuntime.current.observer.takes("transport", _sglangs_bytes)
