"""Which flags to change in a launch, and what else then differs."""

from collections.abc import Iterator

from sglang_ep.balancing.windows import DECODE, PREFILL
from sglang_ep.check.command import Command
from sglang_ep.check.resolved import Resolved
from sglang_ep.config import BALANCED, CHOICES, MOONEP, OPTIONS, flag
from sglang_ep.simulator.compare import usual_redundant
from sglang_ep.simulator.crossings import DYNAMIC
from sglang_ep.simulator.settings import LP, METHODS, Flags, Result, Setting, flags_of

# With no load to go by, a rank gets a replica if it has too few experts to even out, and keeps this much of its cache.
_FEW_EXPERTS, _LEAST_CACHE_LEFT = 16, 0.85
_REPLICAS, _BACKEND, _DISPATCH = "--ep-num-redundant-experts", "--moe-a2a-backend", "--ep-dispatch-algorithm"
_METHOD = "--load-balance-method"


def usual_settings(given: Resolved, command: Command, keeps_replicas: bool) -> Iterator[Result]:
    """List what to run where there is no load to go by, as rows of `simulate`'s. Each is for if the last is refused."""
    present, model, priced = given.setting, given.whole.model, given.deployment.crossings_count
    if given.plan.moonep or (given.plan.incremental and (given.plan.balanced or not command.has(_DISPATCH))):
        return
    fills = given.phase != DECODE and given.setup.offers_waterfill(plain=False)
    usual = Setting("balanced", present.redundant, waterfill=present.waterfill or fills)
    wide = model.experts <= _FEW_EXPERTS * given.ranks
    if wide and not (present.redundant or keeps_replicas or usual.waterfill or priced):
        more = usual._replace(redundant=usual_redundant(model.experts, given.ranks, given.ranks))
        before, after = (given.memory(each) for each in (usual, more))
        if after["fits"] and after["kv_tokens_per_rank"] >= _LEAST_CACHE_LEFT * before["kv_tokens_per_rank"]:
            usual = more
    settings = [usual, usual._replace(waterfill=False)]
    if present.redundant:
        settings.append(present._replace(chosen_dispatch=BALANCED))
    yield from (setting.as_row(priced) for setting in dict.fromkeys(settings))


def edit_for(row: Result, given: Resolved, command: Command) -> Flags:
    """Return the changes that make a launch run a row's setting."""
    changes, args = flags_of(row, given.setup.exact), given.args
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


# What differs between a launch of plain SGLang's and the edited one, beyond the flags that were edited.


_NORMAL_MODE = "Low-latency mode needs DeepEP and a runner that has its layout."
_FUSED = "Waterfill computes the shared expert as one more routed one."
_WHY = {
    "moe_runner_backend": "SGLang's own choice cannot compute these experts rightly under DeepEP on this GPU.",
    "deepep_mode": _NORMAL_MODE,
    "deepep_dispatcher_output_dtype": "That runner takes its tokens in BF16.",
    "enforce_shared_experts_fusion": _FUSED,
    "disable_shared_experts_fusion": _FUSED,
    "expert_distribution_recorder_mode": "A rebalance is planned from the counts of routes.",
    "expert_distribution_recorder_buffer_size": "So many steps are kept for `sglang-ep record`.",
    "expert_balancedness_report_mode": "--enable-expert-distribution-metrics asks for it.",
    "load_balance_method": "It sends a request to the rank where it costs least, and cuts prefill batches by time.",
    "mem_fraction_static": "SGLang derives it from the other flags.",
}
# The edit itself shows these, and `lost_paths` the graphs.
_SHOWN_ELSEWHERE = {"ep_num_redundant_experts", "enable_eplb", "eplb_algorithm", "ep_dispatch_algorithm"}
_SHOWN_ELSEWHERE |= {"enable_waterfill", "moe_a2a_backend", "cuda_graph_config"}


def changed_defaults(plain: Resolved, edited: Resolved) -> list[Result]:
    before, after = plain.reply["arguments"], edited.reply["arguments"]
    unused = ("_", *["speculative"] * (not edited.args.speculative_algorithm))
    return [
        {
            "flag": flag(name),
            "from": before[name],
            "to": value,
            "why": _WHY.get(name, "SGLang derives it from the edit."),
        }
        for name, value in after.items()
        if value != before.get(name, value) and name not in _SHOWN_ELSEWHERE and not name.startswith(unused)
    ]


def lost_paths(plain: Resolved, edited: Resolved) -> Iterator[str]:
    """Name each faster path of SGLang's that the edited launch does not take. The times are estimates."""
    before, after = plain.args, edited.args
    # SGLang maps ids for its own EPLB and replicas too, and then has given these up already.
    maps_ids = after.ep_dispatch_algorithm is not None and before.ep_dispatch_algorithm is None
    if maps_ids and after.moe_runner_backend == "flashinfer_trtllm":
        yield "flashinfer_trtllm's fused routing and deferred finalise, an estimated 5 to 12 µs a layer."
    if edited.plan.experts and after.moe_a2a_backend == "megamoe":
        yield "The fused gate's writing of ids straight into MegaMoE's buffer, an estimated 5 to 10 µs a layer."
    for phase, graphs in after.cuda_graph_config.items():
        had = isinstance(graphs, dict) and before.cuda_graph_config[phase].get("backend") != "disabled"
        if had and graphs.get("backend") == "disabled" and edited.phase in (None, phase):
            yield f"CUDA graphs in {phase}."
    if edited.plan.torch_dispatcher:
        yield "DeepEP: tokens travel over NCCL."
    elif after.moe_a2a_backend == "deepep" and before.deepep_mode != "normal" == after.deepep_mode:
        yield f"DeepEP's low-latency mode. {_NORMAL_MODE}"
    if edited.setup.exact:
        yield "The host's running ahead of the GPU: --moonep-plan exact waits for each layer's counts."
    if after.enable_waterfill and not before.enable_waterfill:
        yield "The shared expert's running beside dispatch. The forecast counts its time as not hidden."
    if before.ep_dispatch_algorithm == LP != after.ep_dispatch_algorithm:
        yield "LPLB, whose work the balancer does with no sum over the ranks."


def not_in_baseline(given: Resolved, edited: Resolved) -> Iterator[str]:
    """Name what the given launch does, and a trial's baseline under the edited launch does not."""
    if given.plan.experts or not edited.plan.experts:
        return
    before, after = given.args, edited.args
    if (had := before.ep_num_redundant_experts) != (has := after.ep_num_redundant_experts):
        yield f"Yours has {had} replicas, and the baseline has the edit's {has}."
    if before.enable_waterfill and not edited.reply["ep_baseline_waterfill"]:
        yield "Yours runs SGLang's Waterfill, and the baseline does not."
    elif before.enable_waterfill and edited.phase != PREFILL:
        yield "Within CUDA graphs, the baseline does not run SGLang's Waterfill."
    if before.ep_dispatch_algorithm == LP:
        yield "Yours runs LPLB. The baseline has SGLang's dynamic dispatch in its place."
    if edited.plan.incremental and before.enable_eplb:
        yield "SGLang's EPLB stops serving for each rebalance, and the baseline does not. `trial` estimates that time."
    elif edited.plan.incremental:
        yield "Yours never rebalances, and the baseline does, as SGLang's EPLB would."
