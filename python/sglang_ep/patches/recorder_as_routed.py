"""Makes the recorder count at the router under `moonep` and `balanced`, and under `--deepep-mode auto`.

Why: in low-latency mode it counts what DeepEP delivered, which is after our table; and it raises in `auto` mode.

Drop when: SGLang counts at the router in every mode.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.eplb import expert_distribution
from sglang.srt.runtime_context import get_exec, get_server_args

from sglang_ep.patches import hooks
from sglang_ep.settings import plans_dispatch


def apply() -> None:
    hooks.around("sglang.srt.eplb.expert_distribution._SinglePassGatherer.init_new", _gatherer)


def _gatherer(sglangs: Callable[..., Any], metadata: Any, rank: int) -> Any:
    moe = get_exec().moe
    ours = moe.moe_a2a_backend == "deepep" and (moe.deepep_mode == "auto" or plans_dispatch(get_server_args()))
    if ours and moe.expert_distribution_recorder_mode in ("stat", "per_pass"):
        return expert_distribution._SelectExpertsSinglePassGatherer(metadata, rank)
    return sglangs(metadata, rank)
