"""Which flags to change in a launch."""

from collections.abc import Iterator

from sglang_ep.balancing.windows import DECODE
from sglang_ep.check.command import Command
from sglang_ep.check.resolved import Resolved
from sglang_ep.config import BALANCED, CHOICES, MOONEP, OPTIONS, flag
from sglang_ep.simulator.crossings import DYNAMIC
from sglang_ep.simulator.settings import LP, METHODS, Flags, Result, Setting, flags_of
from sglang_ep.simulator.sweep import usual_redundant

# With no load to go by, a rank gets a replica if it has too few experts to even out, and keeps this much of its cache.
_FEW_EXPERTS, _LEAST_CACHE_LEFT = 16, 0.85
_REPLICAS, _BACKEND, _DISPATCH = "--ep-num-redundant-experts", "--moe-a2a-backend", "--ep-dispatch-algorithm"
_METHOD = "--load-balance-method"


def usual_settings(given: Resolved, command: Command, keeps_replicas: bool) -> Iterator[Result]:
    """List what to run where there is no load to go by, as rows of `simulate`'s. Each is for if the last is refused."""
    present, model = given.setting, given.hardware.model
    if given.plan.moonep or (given.plan.incremental and (given.plan.balanced or not command.has(_DISPATCH))):
        return
    fills = given.phase != DECODE and given.server.offers_waterfill(model)
    usual = Setting("balanced", present.redundant, waterfill=present.waterfill or fills)
    wide = model.experts <= _FEW_EXPERTS * given.ranks
    if wide and not (present.redundant or keeps_replicas or usual.waterfill or given.cuts_crossings):
        more = usual._replace(redundant=usual_redundant(model.experts, given.ranks, given.ranks))
        before, after = (given.memory(each) for each in (usual, more))
        if after["fits"] and after["kv_tokens_per_rank"] >= _LEAST_CACHE_LEFT * before["kv_tokens_per_rank"]:
            usual = more
    settings = [usual, usual._replace(waterfill=False)]
    if present.redundant:
        settings.append(present._replace(chosen_dispatch=BALANCED))
    yield from (setting.as_row(given.cuts_crossings) for setting in dict.fromkeys(settings))


def edit_for(row: Result, given: Resolved, command: Command) -> Flags:
    """Return the changes that make a launch run a row's setting."""
    changes, args = flags_of(row, given.exact), given.args
    if given.plan.moonep and row["dispatch"] != MOONEP:
        changes[_BACKEND] = "deepep"
    if not row["redundant"] and not command.has(_REPLICAS):
        del changes[_REPLICAS]
    if row["plain"]:
        return changes | dict.fromkeys(map(flag, OPTIONS))
    if row["method"] == "eplb" and not args.enable_eplb:
        changes |= {"--enable-eplb": None, "--eplb-algorithm": None}
    # So that a trial compares with what the server runs today.
    if (
        METHODS[row["method"]].placement == "incremental"
        and args.eplb_algorithm in CHOICES["ep_baseline_algorithm"][1:]
    ):
        changes["--ep-baseline-algorithm"] = args.eplb_algorithm
    balances = row["dispatch"] == MOONEP or changes[_DISPATCH] == BALANCED
    if balances and command.value(_DISPATCH) in (DYNAMIC, LP):
        changes["--ep-baseline-dispatch"] = DYNAMIC
    if balances and row["waterfill"] and args.enable_waterfill and not given.plan.balanced:
        changes["--ep-baseline-waterfill"] = True
    return changes


def working_runner(given: Resolved) -> Flags:
    """Return the change that lets a launch start, if its runner cannot compute its experts and another can."""
    _, instead = given.reply["runner_fault"] or (None, None)
    return {"--moe-runner-backend": instead} if instead else {}


def balanced_requests(given: Resolved, command: Command) -> Flags:
    """Return the changes that balance the requests. A method that is named beside our other flags is kept."""
    named = None if command.value(_METHOD) == "auto" else command.value(_METHOD)
    if given.args.attn_dp_size == 1 or given.plan.requests or (named and given.is_ours):
        return {}
    return {_METHOD: BALANCED, "--ep-baseline-load-balance-method": named} if named else {_METHOD: BALANCED}


def without_us(command: Command) -> Flags:
    """Return the changes that leave the nearest launch of plain SGLang's."""
    changes: Flags = dict.fromkeys(map(flag, OPTIONS))
    if command.value(_BACKEND) == MOONEP:
        changes[_BACKEND] = "deepep"
    if (command.value("--eplb-algorithm") or "").startswith("incremental"):
        changes["--eplb-algorithm"] = None
    if command.value(_DISPATCH) == BALANCED:
        changes[_DISPATCH] = None
    if command.value(_METHOD) == BALANCED:
        changes[_METHOD] = command.value("--ep-baseline-load-balance-method")
    return changes
