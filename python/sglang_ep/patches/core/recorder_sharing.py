"""Under EPLB, keeps what the recorder's HTTP endpoints record apart from what EPLB counts. Adds the folder that dumps
go to, to each scheduler's state in `/server_info`.

Why: the endpoints and EPLB share one ring, so a start or a dump discards what the next rebalance would have seen, and
a stop leaves it blind. No reply says where a dump went.

Drop when: SGLang keeps EPLB's counts apart, and a dump's reply names its file.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_exec, get_server_args

from sglang_ep.config import EpConfig
from sglang_ep.patches import hooks
from sglang_ep.patches.recorders import AlwaysCountingRecorder, SharedRecorder


def apply() -> None:
    hooks.around("sglang.srt.eplb.expert_distribution.ExpertDistributionRecorder.init_new", _recorder)
    hooks.after(
        "sglang.srt.managers.scheduler_components.internal_state.SchedulerInternalStateController.get_internal_state",
        _add_folder,
    )


def _recorder(build_other: Callable[..., Any], metadata: Any, rank: int) -> Any:
    moe = get_exec().moe
    has_ring = moe.expert_distribution_recorder_mode in ("stat", "stat_approx")
    if EpConfig.of(get_server_args()).plan.incremental:
        return AlwaysCountingRecorder(metadata, rank)
    if moe.enable_eplb and has_ring:
        return SharedRecorder(metadata, rank)
    return build_other(metadata, rank)


def _add_folder(reply: Any, *_: Any) -> None:
    folder = Path(envs.SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR.get()).absolute()
    reply.internal_state["expert_distribution_recorder_dir"] = str(folder)
