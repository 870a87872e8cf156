"""`check`'s result in words."""

import re
from typing import NamedTuple

from rich.console import Console, ConsoleOptions, RenderResult

from sglang_ep.cli import simulate_text
from sglang_ep.cli.terminal import Lines, Result
from sglang_ep.formats.faults import printable
from sglang_ep.simulator.settings import as_text

_SPREAD = "--ep-size or --moe-a2a-backend"


class _AsWritten(NamedTuple):
    """Text to be pasted. Rich would turn its tabs into blanks, and cut its long lines."""

    text: str

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        text = re.sub(r"[\0-\b\v\f\x0e-\x1f\x7f-\x9f]|\r(?!\n)", lambda found: printable(found[0]), self.text)
        console.file.write(text if text.endswith("\n") else text + "\n")
        return ()


def describe(result: Result) -> Lines:
    host = f"SGLang {result['sglang']} on {result['gpu']}"
    if not result["accepted"]:
        yield f"Refused, by {host}: {result['refusal']}"
        yield from simulate_text.some_notes(result["notes"], result["all"])
        return
    if result["ranks"] == 1 and result["balances_requests"]:
        yield f"Only the requests can be balanced: every rank has a part of every expert, without {_SPREAD}."
    elif result["ranks"] == 1:
        yield f"There is nothing to balance: this is plain TP, with no {_SPREAD}, so all ranks do the same work."
    if why := result["cannot_start_as_given"]:
        yield f"As given, it cannot start: {why}."
        yield f"Accepted as edited, by {host}."
    else:
        yield f"Accepted{', as given and as edited' * result['edited']}, by {host}."
    yield _memory(result["memory"], result["memory_as_given"])
    if forecast := result["forecast"]:
        yield from simulate_text.forecast_lines(forecast, result["all"])
    if whole_step := result["whole_step"]:
        yield from simulate_text.whole_step_lines(whole_step)
    yield "Defaults that change:" + " none." * (not result["changed_defaults"])
    for change in result["changed_defaults"]:
        yield f"  {change['flag']}: {change['from']} -> {change['to']}. {change['why']}"
    yield "Paths of SGLang's that are turned off:" + " none." * (not result["turned_off"])
    yield from (f"  {path}" for path in result["turned_off"])
    if result["not_in_baseline"]:
        yield "A trial's baseline would differ from your launch:"
        yield from (f"  {difference}" for difference in result["not_in_baseline"])
    yield from simulate_text.some_notes(result["notes"], result["all"])
    if result["memory"]["fits"]:
        yield ""
        yield from _what_to_run(result)


def _what_to_run(result: Result) -> Lines:
    if result["image_needs_plugin"]:
        yield "The container's image must have sglang-ep installed, as deploy/Dockerfile does, or it will refuse this."
    if result["command"] is not None:
        yield "Run this:" if result["edited"] else "There is nothing to change:"
        yield _AsWritten(result["command"])
        return
    yield "Some flags cannot be edited in this text, such as those from a variable or a file. Change them by hand:"
    if added := as_text(result["changes"]):
        yield f"  Set: {added}"
    if removed := [name for name, value in result["changes"].items() if not value]:
        yield f"  Remove: {' '.join(removed)}"


def _memory(edited: Result, given: Result) -> str:
    taken = (
        f"An estimated {edited['memory_gb']['weights']:.1f} GB of weights and {edited['extra_gb_per_rank']:.1f} for "
        f"balancing leave {edited['kv_tokens_per_rank']:,} tokens of KV cache in a rank's {edited['allowed_gb']:.1f} GB"
    )
    taken += "." if edited == given else f"; as given, {given['kv_tokens_per_rank']:,}."
    if edited["fits"]:
        return f"It fits. {taken}"
    return f"It does not fit. {taken} Raise --mem-fraction-static, or use more GPUs or fewer replicas."
