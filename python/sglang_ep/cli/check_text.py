"""`check`'s result in words."""

from sglang_ep.cli import simulate_text
from sglang_ep.cli.terminal import Lines, Result


def describe(result: Result) -> Lines:
    host = f"SGLang {result['sglang']} on {result['gpu']}"
    if not result["accepted"]:
        yield f"Refused, by {host}: {result['refusal']}"
        yield from simulate_text.some_notes(result["notes"], result["all"])
        return
    if why := result["cannot_start_as_given"]:
        yield f"As given, it cannot start: {why}."
        yield f"Accepted as edited, by {host}."
    else:
        yield f"Accepted{', as given and as edited' * result['edited']}, by {host}."
    yield _memory(result["memory"], result["memory_as_given"])
    if forecast := result["forecast"]:
        yield from _forecast(forecast, result["all"])
    yield "Defaults that change:" + " none." * (not result["changed_defaults"])
    for change in result["changed_defaults"]:
        yield f"  {change['flag']}: {change['from']} -> {change['to']}. {change['why']}"
    yield "Paths of SGLang's that are turned off:" + " none." * (not result["turned_off"])
    yield from (f"  {path}" for path in result["turned_off"])
    yield from simulate_text.some_notes(result["notes"], result["all"])
    yield ""
    yield "Run this:" if result["edited"] else "There is nothing to change:"
    yield from result["command"].expandtabs().split("\n")


def _memory(edited: Result, given: Result) -> str:
    taken = (
        f"An estimated {edited['memory_gb']['weights']:.1f} GB of weights and {edited['extra_gb_per_rank']:.1f} for "
        f"balancing leave {edited['kv_tokens_per_rank']:,} tokens of KV cache in a rank's {edited['allowed_gb']:.1f} GB"
    )
    taken += "." if edited == given else f"; as given, {given['kv_tokens_per_rank']:,}."
    if edited["fits"]:
        return f"It fits. {taken}"
    return f"It does not fit. {taken} Raise --mem-fraction-static, or use more GPUs or fewer replicas."


def _forecast(forecast: Result, everything: bool) -> Lines:
    for layout in forecast["layouts"]:
        yield ""
        yield from simulate_text.verdict(layout, forecast)
        best, present = layout["advice"]["setting"], layout["advice"]["present"]
        if best and best != present and layout["advice"]["present_is_as_good"]:
            yield f"The launch as given ({simulate_text.in_full(present)}) is within 1% of that, in time and in memory."
        elif best and best != present:
            gain = best["speed_up_over_eplb"] / present["speed_up_over_eplb"]
            yield f"Over the launch as given ({simulate_text.in_full(present)}), that is {gain:.2f}x in MoE time."
        yield simulate_text.settings_table(layout, forecast["batch_overlap"], everything)
    yield f"< as given. {simulate_text.LEGEND}"
    if len(forecast["layouts"]) > 1:
        yield "The load may be of either phase. The edit is for prefill."
    yield ""
