"""Simulate a load, and serve some prompts, on the deployment that a launch describes."""

from collections.abc import Callable
from dataclasses import replace

from sglang_ep.balancing.windows import DECODE, PHASES, PREFILL
from sglang_ep.check.resolved import Resolved
from sglang_ep.config import BALANCED
from sglang_ep.simulator.compare import Limits, compare
from sglang_ep.simulator.errors import InputError
from sglang_ep.simulator.inputs import TOKENS_A_RANK, Load
from sglang_ep.simulator.prompts import open_prompts
from sglang_ep.simulator.settings import Result, Setting
from sglang_ep.simulator.traffic import Traffic
from sglang_ep.simulator.whole_step import Contender, WholeStep, forecast_result


def forecast(
    given: Resolved, load: Load, other: Load | None, keeps_replicas: bool, advance: Callable[[float], None]
) -> Result:
    """Return `simulate`'s result. Its first layout decides the edit: prefill's, if the load may be of either phase."""
    args = given.args
    if args.pp_size > 1 or given.ranks == 1:
        raise InputError("--load needs a launch that can rebalance: experts on two ranks or more, and no --pp-size")
    given.whole.require_fit(load)
    tokens = {phase: max(_batch(given, phase) * args.attn_dp_size // given.ranks, 1) for phase in PHASES}
    return compare(
        load,
        Traffic(load, other, tokens_a_rank=tokens),
        replace(given.hardware, recorded=load.trace.costs),
        advance,
        ranks=[given.ranks],
        ranks_per_node=given.ranks // given.nodes,
        phase=given.phase,
        batch_overlap=bool(args.enable_two_batch_overlap),
        limits=Limits(redundant=given.setting.redundant if keeps_replicas else None),
        server=given.server,
        rebalance_interval=args.eplb_rebalance_num_iterations,
        moonep_plan="exact" if given.exact else "ahead",
        crossing_cost=given.reply["ep_crossing_cost"],
    )


def whole_step(given: Resolved, edited: Resolved, prompts: str | None, simulated: Result | None) -> Result | None:
    """Forecast the edited launch's tokens a second, in each phase that it runs. None if there are no prompts.

    prompts: the value of `--prompts`. simulated: from `forecast`. Without it, every side's experts are taken as even.
    """
    if not prompts:
        return None
    args, opened, phases = given.args, open_prompts(prompts), []
    if args.pp_size > 1:
        raise InputError("--prompts has no forecast for a launch with --pp-size")
    if args.disable_radix_cache:
        opened = opened._replace(requests=[prompt._replace(blocks=[]) for prompt in opened.requests])
    layouts = simulated["layouts"] if simulated else []
    for phase in [given.phase] if given.phase else PHASES:
        layout = next((each for each in layouts if phase in each["phase"]), None)
        launch, ours = (_side(each, layout) for each in (given, edited))
        best = (
            _side(given, layout, layout and layout["advice"]["baseline"]) if layout else launch._replace(interval=None)
        )
        # A request of a speculative decode step has several tokens, of which only some are kept.
        batch = _batch(given, phase) // ((phase == DECODE and args.speculative_num_draft_tokens) or 1)
        server = WholeStep(given.whole, phase, args.tp_size, args.nnodes, args.attn_dp_size, max(batch, 1))
        phases.append(server.compare(opened, launch, best, ours))
    return forecast_result(opened, given.whole, "your launch", bool(simulated), phases)


def _side(launch: Resolved, layout: Result | None, row: Result | None = None) -> Contender:
    """Describe a launch, with a row of the layout's in place of its own balancing of the experts if one is given."""
    args, setting = launch.args, Setting.of_row(row) if row else launch.setting
    method = BALANCED if launch.plan.requests else args.load_balance_method
    stalls = row or (args.enable_eplb and not launch.plan.incremental)
    interval = args.eplb_rebalance_num_iterations if stalls else None
    kv_tokens = min(launch.memory(setting)["kv_tokens_per_rank"], args.max_total_tokens or 2**62)
    if not layout:
        return Contender(method, setting, kv_tokens, interval=interval)
    # A setting that was not scored counts as the launch that was given.
    alike = [each for each in layout["sweep"] if _placing(Setting.of_row(each)) == _placing(setting)]
    row = max(alike, key=lambda each: Setting.of_row(each) == setting, default=layout["advice"]["present"])
    side = Contender.of(method, row, layout, bool(args.enable_two_batch_overlap), interval)
    return side._replace(setting=setting, kv_tokens=kv_tokens)


def _placing(setting: Setting) -> tuple[object, ...]:
    """Leave out Waterfill, which decode's layout lacks, and the dispatch where it has no replicas to choose among."""
    dispatch = setting.dispatch if setting.redundant or setting.slots else None
    return setting.placement, setting.redundant, setting.slots, setting.shared, setting.hierarchical, dispatch


def _batch(given: Resolved, phase: str) -> int:
    """Return a DP rank's tokens in a step. A prefill fills its chunk, but a decode seldom reaches its limit."""
    args = given.args
    if phase == PREFILL:
        return int(args.chunked_prefill_size if (args.chunked_prefill_size or 0) > 0 else args.max_prefill_tokens)
    usual = TOKENS_A_RANK[DECODE] * max(given.ranks // args.attn_dp_size, 1)
    limit = (args.max_running_requests or 0) * (args.speculative_num_draft_tokens or 1) // args.attn_dp_size
    return int(min(limit or usual, usual))
