"""When a rank is lost, has the others say which, and every node end at once with a failing status.

Why: gloo's error names only a port. The first node then sleeps for up to 65 s, for CUDA core dumps, and a later one
exits with status 0.

Drop when: SGLang names the rank, and skips the dumps on a host with no GPU.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_parallel

from sglang_ep.cpu.processes import naming_lost_ranks
from sglang_ep.patches import hooks


def apply() -> None:
    hooks.around("sglang.srt.managers.scheduler.Scheduler.run_event_loop", _serve)
    hooks.after("sglang.srt.entrypoints.engine.Engine._launch_scheduler_processes", _fail_with_the_ranks)
    envs.SGLANG_CUDA_COREDUMP_BEFORE_CRASH.default = envs.SGLANG_PYSPY_DUMP_BEFORE_CRASH.default = False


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
