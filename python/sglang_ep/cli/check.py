"""`sglang-ep check`"""

import json
import os
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib import metadata, util
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from rich.console import Console, ConsoleOptions, RenderResult

from sglang_ep import host
from sglang_ep.check import edits
from sglang_ep.check.command import MODEL_FLAGS, Command, as_line, launch_of
from sglang_ep.check.resolved import Resolved, forecast, whole_step
from sglang_ep.check.resolver import Resolve, lacks_location, request_for, resolver, write_config
from sglang_ep.check.shell import UNKNOWN
from sglang_ep.cli.client import Client
from sglang_ep.cli.simulate import forecast_lines, in_full, open_load, simulating, some_notes, whole_step_lines
from sglang_ep.cli.terminal import CommandError, Lines, Result, progress
from sglang_ep.formats.faults import printable
from sglang_ep.planning.cost.model_shape import ModelShape
from sglang_ep.simulator.errors import InputError
from sglang_ep.simulator.hardware import Hardware
from sglang_ep.simulator.inputs import Load
from sglang_ep.simulator.prompts import Prompts, open_prompts
from sglang_ep.simulator.settings import Flags, as_text

_URL = re.compile(r"https?://\S+|[\w.:\[\]-]+:\d+(/\S*)?")


def run(
    *,
    words: Sequence[str],
    gpu: str,
    model: str | None,
    load: Path | None,
    score: Path | None,
    api_key: str | None,
    everything: bool,
    prompts: str | None,
) -> Result:
    if score and not load:
        raise CommandError("--score needs --load")
    if not util.find_spec("sglang"):
        raise CommandError(f"check needs SGLang {' or '.join(host.TESTED_SGLANG)}, but no GPU: pip install '.[serve]'")
    command, notes = _read(words, api_key)
    try:
        result = _check(command, notes, gpu, model, [path for path in (load, score) if path], prompts)
    except InputError as error:
        raise InputError(command.as_written(str(error))) from None
    result["notes"] = list(map(command.as_written, result["notes"]))
    if not result["accepted"]:
        result["refusal"] = command.as_written(result["refusal"])
    return {"sglang": metadata.version("sglang"), "gpu": gpu, "all": everything} | result


def _read(words: Sequence[str], api_key: str | None) -> tuple[Command, list[str]]:
    """Return the launch, and notes on how it was read."""
    if list(words) in ([], ["-"]):
        if sys.stdin.isatty() and not words:
            raise CommandError("give a server's URL, or the launch command after -- or on standard input")
        given = sys.stdin.buffer.read()
        return Command(given.decode(json.detect_encoding(given), "replace")), []
    if not _URL.fullmatch(words[0]):
        return Command(words[0] if len(words) == 1 else as_line(words)), []
    if words[1:]:
        raise CommandError("give one URL, with any options in front of it")
    info = Client(words[0], api_key).server_info()
    notes = ["The server's environment is not read. Set any SGLANG_* variables of its own here, and keep them there."]
    if info.get("version") != metadata.version("sglang"):
        notes.insert(0, f"The server runs SGLang {info.get('version')}, whose flags and defaults may differ.")
    return Command(launch_of(info)), notes


def _check(
    command: Command, notes: list[str], gpu: str, model: str | None, paths: list[Path], prompts: str | None
) -> Result:
    """paths: the load to fit on, and then any to score on."""
    variables = {name: value for name, value in command.variables.items() if name.startswith(("SGLANG_", "SGL_"))}
    if unknown := [name for name, value in variables.items() if UNKNOWN.search(value)]:
        notes.append(f"It is checked without {', '.join(unknown)}, since only running it would give the value.")
        variables = {name: value for name, value in variables.items() if name not in unknown}
    with TemporaryDirectory() as folder:
        # This refuses what is not certain now, and not after the resolver's slow start.
        request_for(command, Path(folder))
        notes += write_config(command, model, Path(folder))
        whole = Hardware.of(folder, gpu)
        shape = replace(whole.model, name=Path(model or command.value(*MODEL_FLAGS) or "").name)
        variables |= _v4_precision(shape, variables)
        whole = replace(whole, model=_as_loaded(shape, command, variables))
        with resolver(gpu, variables) as resolve:
            # A fault in these is told before the wait too.
            loads = [open_load(path, None, whole.model.experts) for path in paths]
            for load in loads:
                whole.require_fit(load)
            opened = open_prompts(prompts) if prompts else None
            _announce(f"Starting SGLang as if on {gpu}. That can take a minute")
            return _Check(command, resolve, Path(folder), whole, notes).run(loads, opened)


def _announce(step: str) -> None:
    """A terminal gets a bar instead."""
    if not sys.stderr.isatty():
        print(f"{step}.", file=sys.stderr, flush=True)


def _v4_precision(model: ModelShape, variables: dict[str, str]) -> dict[str, str]:
    """Tell SGLang the precision of V4's experts, which a server finds in its weights unless the variable is set."""
    name, is_fp4 = "SGLANG_DSV4_FP4_EXPERTS", model.precision == "fp4"
    given = variables.get(name, os.environ.get(name))
    if model.packed_cache and is_fp4 and given and not _is_on(given):
        raise InputError(f"the command cannot start: {name} is off, but {model.name} has FP4 experts")
    return {name: given or str(int(is_fp4))} if model.packed_cache else {}


def _is_on(value: str) -> bool:
    return value.lower() in ("1", "true", "yes", "y")


def _as_loaded(model: ModelShape, command: Command, variables: dict[str, str]) -> ModelShape:
    """A launch may change the experts' precision as it loads them."""
    name = "SGLANG_DSV4_FP4_DEQUANT"
    widened = model.precision == "fp4" and _is_on(variables.get(name, os.environ.get(name, "")))
    narrowed = model.precision == "16-bit" and command.value("--quantization") == "fp8"
    return replace(model, precision="fp8") if widened or narrowed else model


class _Check:
    def __init__(self, command: Command, resolve: Resolve, folder: Path, whole: Hardware, notes: list[str]) -> None:
        self._command, self._resolve, self._folder, self._whole, self._notes = command, resolve, folder, whole, notes

    def _resolved(self, changes: Flags, label: str = "Resolving the edited launch") -> Resolved | str:
        """Resolve the launch with these changes. Returns why it is refused, if it is."""
        with progress(label):
            (reply,) = self._resolve(request_for(self._command.assuming(changes), self._folder))
        if "refused" in reply:
            return str(reply["refused"]).replace(str(self._folder), self._whole.model.name)
        return Resolved(reply, self._whole)

    def run(self, loads: list[Load], prompts: Prompts | None) -> Result:
        command = self._command
        if isinstance(given := self._resolved({}, "Starting SGLang, and resolving the launch"), str):
            return self._refused(given)
        rows, simulated = self._settings(given, loads) if given.ranks > 1 else ([], None)
        changes, edited = self._edit(given, rows)
        if edited.cannot_start:
            return self._refused(edited.cannot_start)
        plain = self._resolved(edits.without_us(command), "Resolving it without sglang-ep") if given.is_ours else given
        # A launch that only we accept has nothing of SGLang's to compare with.
        plain = given if isinstance(plain, str) else plain
        memory, changes, new = edited.memory(), command.needed(changes), command.edited(changes)
        throughput = None
        if prompts and memory["fits"]:
            _announce(label := "Forecasting the throughput. With many ranks and long prompts, that takes minutes")
            with progress(label):
                throughput = whole_step(given, edited, prompts, simulated)
        return {
            "ok": memory["fits"] and not given.cannot_start,
            "accepted": True,
            "cannot_start_as_given": given.cannot_start,
            "ranks": given.ranks,
            "balances_requests": edited.plan.requests,
            "phase": given.phase,
            "memory": memory,
            "memory_as_given": given.memory(),
            "changed_defaults": edits.changed_defaults(plain, edited),
            "turned_off": list(edits.lost_paths(plain, edited)),
            "not_in_baseline": list(edits.not_in_baseline(given, edited)),
            "forecast": simulated,
            "whole_step": throughput,
            "edited": bool(changes),
            "changes": changes,
            "image_needs_plugin": command.in_container and edited.is_ours and not given.is_ours,
            "command": new and new.text,
            "notes": self._notes,
        }

    def _refused(self, why: str) -> Result:
        return {"ok": False, "accepted": False, "refusal": why, "command": None, "notes": self._notes}

    def _settings(self, given: Resolved, loads: list[Load]) -> tuple[list[Result], Result | None]:
        """Return the settings to try, the best first, and the forecast if there is a load."""
        command = self._command
        location, saved = (command.value(name) for name in ("--init-expert-location", "--eplb-save-placement"))
        keeps_replicas = location not in (None, "trivial", saved)
        if keeps_replicas and lacks_location(command):
            self._notes.append(f"{location} is not on this host, so it is not checked. Its replicas are kept.")
        rows = list(edits.usual_settings(given, command, keeps_replicas))
        if not loads:
            self._notes.append("With no load, this is the usual edit. --load sizes it, and forecasts the gain.")
            return rows, None
        _announce("Simulating the load")
        with simulating() as advance:
            simulated = forecast(given, loads[0], loads[1] if loads[1:] else None, keeps_replicas, advance)
        advice = simulated["layouts"][0]["advice"]
        self._notes += [note for load in loads for note in load.notes] + simulated["notes"]
        if advice["setting"] and not advice["present_is_as_good"]:
            return [advice["setting"], *rows], simulated
        # A launch that cannot start needs an edit, however well it would balance.
        return rows if given.reply["late_fault"] else [], simulated

    def _edit(self, given: Resolved, rows: Iterable[Result]) -> tuple[Flags, Resolved]:
        """Take the first of the settings that is accepted and leaves room for a cache, with a runner that works."""
        runner = edits.working_runner(given)
        for row in rows:
            changes, edited = self._with_requests(given, runner | edits.edit_for(row, given, self._command))
            if isinstance(edited, str):
                self._notes.insert(0, f"The edit is not {in_full(row)}, which would be refused: {edited}")
            elif given.memory()["fits"] and not edited.memory()["fits"]:
                self._notes.insert(0, f"The edit is not {in_full(row)}, which would not fit.")
            else:
                return changes, edited
        changes, edited = self._with_requests(given, runner)
        return ({}, given) if isinstance(edited, str) else (changes, edited)

    def _with_requests(self, given: Resolved, changes: Flags) -> tuple[Flags, Resolved | str]:
        """Resolve the changes, and with them the balancing of the requests if that is accepted."""
        more = edits.balanced_requests(given, self._command)
        if more and isinstance(edited := self._resolved(changes | more), Resolved):
            return changes | more, edited
        return changes, self._resolved(changes) if changes else given


# `check`'s result in words.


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
        yield from some_notes(result["notes"], result["all"])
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
        yield from forecast_lines(forecast, result["all"])
    if whole_step := result["whole_step"]:
        yield from whole_step_lines(whole_step)
    yield "Defaults that change:" + " none." * (not result["changed_defaults"])
    for change in result["changed_defaults"]:
        yield f"  {change['flag']}: {change['from']} -> {change['to']}. {change['why']}"
    yield "Paths of SGLang's that are turned off:" + " none." * (not result["turned_off"])
    yield from (f"  {path}" for path in result["turned_off"])
    if result["not_in_baseline"]:
        yield "A trial's baseline would differ from your launch:"
        yield from (f"  {difference}" for difference in result["not_in_baseline"])
    yield from some_notes(result["notes"], result["all"])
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
