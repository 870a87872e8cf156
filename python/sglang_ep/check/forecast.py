"""Simulate a load on the deployment that a launch describes."""

from collections.abc import Callable
from dataclasses import replace

from sglang_ep.balancing.windows import DECODE, PREFILL
from sglang_ep.check.resolved import Resolved
from sglang_ep.config import MOE_SHARE
from sglang_ep.simulator.compare import compare
from sglang_ep.simulator.errors import InputError
from sglang_ep.simulator.inputs import Load
from sglang_ep.simulator.settings import Result
from sglang_ep.simulator.sweep import Limits
from sglang_ep.simulator.traffic import TOKENS_A_RANK, Traffic


def forecast(
    given: Resolved, load: Load, other: Load | None, keeps_replicas: bool, advance: Callable[[float], None]
) -> Result:
    """Return `simulate`'s result. Its first layout decides the edit: prefill's, if the load may be of either phase."""
    args = given.args
    if args.pp_size > 1 or given.ranks == 1:
        raise InputError("--load needs a launch that can rebalance: experts on two ranks or more, and no --pp-size")
    given.whole.require_fit(load)
    return compare(
        load,
        Traffic(load, other, None, None, _tokens_a_rank(given)),
        replace(given.hardware, recorded=load.trace.costs),
        advance,
        ranks=[given.ranks],
        ranks_per_node=given.ranks // given.nodes,
        phase=given.phase,
        moe_share=MOE_SHARE,
        batch_overlap=bool(args.enable_two_batch_overlap),
        limits=Limits(redundant=given.setting.redundant if keeps_replicas else None),
        server=given.server,
        rebalance_interval=args.eplb_rebalance_num_iterations,
        moonep_plan="exact" if given.exact else "ahead",
        crossing_cost=given.reply["ep_crossing_cost"],
    )


def _tokens_a_rank(given: Resolved) -> dict[str, int]:
    """Size the steps that are drawn from totals. A prefill fills its chunk, but a decode seldom reaches its limit."""
    args = given.args
    chunk = args.chunked_prefill_size if (args.chunked_prefill_size or 0) > 0 else args.max_prefill_tokens
    batch = (args.max_running_requests or 0) * (args.speculative_num_draft_tokens or 1) // given.ranks
    return {
        PREFILL: max(chunk * args.attn_dp_size // given.ranks, 1),
        DECODE: min(batch or TOKENS_A_RANK[DECODE], TOKENS_A_RANK[DECODE]),
    }
