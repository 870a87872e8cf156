"""Has the recorder take its counts from the balancer's kernel. With no balancer, has it count each route once, at the
router under `--deepep-mode auto`. Keeps a draft model's passes and routes out of it.

Why: its own counting is eight more kernels a layer, and raises in `auto` mode. With no all-to-all, every rank routes
every token, padding too, and the recorder sums over ranks. Each of a draft's passes would take a step of EPLB's
window, and V4's draft gives routes with no layer index, which raises.

Drop when: SGLang counts each route once in the kernel that maps it, in every mode, and ignores the draft's runner.
"""

from collections.abc import Callable

import torch
from sglang.srt.eplb import expert_distribution
from sglang.srt.eplb.expert_location import ExpertLocationMetadata
from sglang.srt.runtime_context import get_exec, get_server_args

from sglang_ep import compat
from sglang_ep.config import EpConfig
from sglang_ep.patches import hooks
from sglang_ep.patches.batches import router_tokens
from sglang_ep.runtime import EpRuntime

_RECORDER = "sglang.srt.eplb.expert_distribution"


class BalancerCounts(expert_distribution._SinglePassGatherer):
    def reset(self) -> None:
        """The runtime clears the counts before each step."""

    def collect(self) -> dict[str, torch.Tensor]:
        counts = EpRuntime.current.rank.step_counts() if EpRuntime.current else None
        assert counts
        return {"global_physical_count": counts.routed}


def apply() -> None:
    hooks.around(f"{_RECORDER}._SinglePassGatherer.init_new", _gatherer)
    for name in ("_SelectExpertsSinglePassGatherer", "_DetailSinglePassGatherer"):
        hooks.around(f"{_RECORDER}.{name}.on_select_experts", _record_own_routes)
    hooks.after(f"{_RECORDER}.should_record_forward_pass", lambda wanted, _: wanted and not compat.running_draft())
    hooks.around(f"{_RECORDER}._ExpertDistributionRecorderReal._on_hook", _unless_draft)
    # A kernel that is given this counts every token, which with no all-to-all are not all the rank's own.
    hooks.around(f"{_RECORDER}._ExpertDistributionRecorderReal.get_current_pass_count_buffer", _if_all_tokens_count)


def _if_all_tokens_count(buffer: Callable[..., object], *args: object) -> object:
    return None if EpRuntime.current and EpRuntime.current.same_tokens else buffer(*args)


def _unless_draft(record: Callable[..., None], *args: object, **kwargs: object) -> None:
    if not compat.running_draft():
        record(*args, **kwargs)


def _gatherer(sglangs: Callable[..., object], metadata: ExpertLocationMetadata, rank: int) -> object:
    moe = get_exec().moe
    if moe.expert_distribution_recorder_mode in ("stat", "per_pass"):
        if EpConfig.of(get_server_args()).plan.balanced:
            return BalancerCounts(metadata, rank)
        if moe.moe_a2a_backend == "deepep" and moe.deepep_mode == "auto":
            return expert_distribution._SelectExpertsSinglePassGatherer(metadata, rank)
    return sglangs(metadata, rank)


def _record_own_routes(record: Callable[..., None], gatherer: object, layer_idx: int, topk_ids: torch.Tensor) -> None:
    if layer_idx is None:
        raise RuntimeError("Expert routes came with no layer index. Run each layer inside `with_current_layer`.")
    if runtime := EpRuntime.current:
        if runtime.balancer:
            topk_ids = runtime.balancer.as_routed(layer_idx, topk_ids)
        _, first, counted = router_tokens(runtime, len(topk_ids))
        if counted is not None:
            # A mask and not a slice, since a graph is replayed for any number of real tokens.
            own = torch.arange(len(topk_ids) - first, device=topk_ids.device) < counted
            topk_ids = torch.where(own[:, None], topk_ids[first:], -1)
    record(gatherer, layer_idx=layer_idx, topk_ids=topk_ids)
