"""`sglang-ep check`"""

import os
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib import metadata, util
from pathlib import Path
from tempfile import TemporaryDirectory

from sglang_ep import host
from sglang_ep.check import edits, findings, this_host
from sglang_ep.check.command import MODEL_FLAGS, Command, as_line
from sglang_ep.check.forecast import forecast
from sglang_ep.check.resolved import Resolved
from sglang_ep.check.resolver import Resolve, resolver
from sglang_ep.cli.check_text import describe
from sglang_ep.cli.loads import open_load
from sglang_ep.cli.simulate_text import in_full
from sglang_ep.cli.simulating import simulating
from sglang_ep.cli.terminal import CommandError, Result, progress
from sglang_ep.planning.cost.model_shape import ModelShape
from sglang_ep.simulator.errors import InputError
from sglang_ep.simulator.hardware import Hardware
from sglang_ep.simulator.inputs import Load

__all__ = ["describe", "run"]

_NEED_VALUES = (*MODEL_FLAGS, "--node-rank", "--dist-init-addr", "--host", "--port", "--api-key", "--admin-api-key")


def run(
    *,
    words: Sequence[str],
    gpu: str,
    model: str | None,
    load: Path | None,
    score: Path | None,
    api_key: str | None,
    everything: bool,
) -> Result:
    command = _read(words)
    try:
        result = _check(command, gpu, model, load, score)
    except InputError as error:
        raise InputError(command.as_written(str(error))) from None
    result["notes"] = list(map(command.as_written, result["notes"]))
    if not result["accepted"]:
        result["refusal"] = command.as_written(result["refusal"])
    return {"sglang": metadata.version("sglang"), "gpu": gpu, "all": everything} | result


def _check(command: Command, gpu: str, model: str | None, load: Path | None, score: Path | None) -> Result:
    if score and not load:
        raise CommandError("--score needs --load")
    if not util.find_spec("sglang"):
        raise CommandError(f"check needs SGLang {' or '.join(host.TESTED_SGLANG)}, but no GPU: pip install '.[serve]'")
    variables = {name: value for name, value in command.variables.items() if name.startswith(("SGLANG_", "SGL_"))}
    with TemporaryDirectory() as folder:
        notes = this_host.write_config(command, model, Path(folder))
        whole = Hardware.of(folder, gpu)
        shape = replace(whole.model, name=Path(model or command.value(*MODEL_FLAGS) or "").name)
        variables |= _v4_precision(shape, variables)
        whole = replace(whole, model=_as_loaded(shape, command))
        # This refuses a variable with no value now, and not after the resolver's slow start.
        this_host.request_for(command, Path(folder))
        with resolver(gpu, variables) as resolve:
            loads = [open_load(path, None, whole.model.experts) for path in (load, score) if path]
            return _Check(resolve, Path(folder), whole, notes).run(command, loads)


def _v4_precision(model: ModelShape, variables: dict[str, str]) -> dict[str, str]:
    """Tell SGLang the precision of V4's experts, which a server finds in its weights unless the variable is set."""
    name, is_fp4 = "SGLANG_DSV4_FP4_EXPERTS", model.precision == "fp4"
    given = variables.get(name, os.environ.get(name))
    if model.packed_cache and is_fp4 and given and not _is_on(given):
        raise InputError(f"the command cannot start: {name} is off, but {model.name} has FP4 experts")
    return {name: given or str(int(is_fp4))} if model.packed_cache else {}


def _is_on(value: str) -> bool:
    return value.lower() in ("1", "true", "yes", "y")


def _as_loaded(model: ModelShape, command: Command) -> ModelShape:
    """A launch may change the experts' precision as it loads them."""
    name = "SGLANG_DSV4_FP4_DEQUANT"
    widened = model.precision == "fp4" and _is_on(command.variables.get(name, os.environ.get(name, "")))
    narrowed = model.precision == "16-bit" and command.value("--quantization") == "fp8"
    return replace(model, precision="fp8") if widened or narrowed else model


def _read(words: Sequence[str]) -> Command:
    if list(words) in ([], ["-"]):
        if sys.stdin.isatty() and not words:
            raise CommandError("give the launch command after --, or on standard input")
        text = sys.stdin.buffer.read().decode("utf-8-sig", "replace")
    else:
        text = words[0] if len(words) == 1 else as_line(words)
    command = Command(text)
    for name, values, _ in command.flags:
        if name in _NEED_VALUES and not values:
            raise CommandError(
                f"{name} has no value. If a variable stood there, put the command in single quotes or on standard input"
            )
    return command


class _Check:
    def __init__(self, resolve: Resolve, folder: Path, whole: Hardware, notes: list[str]) -> None:
        self._resolve, self._folder, self._whole, self._notes = resolve, folder, whole, notes

    def _resolved(self, command: Command) -> Resolved | str:
        """Return why it is refused, if it is."""
        with progress("Resolving the launch"):
            (reply,) = self._resolve(this_host.request_for(command, self._folder))
        if "refused" in reply:
            return str(reply["refused"]).replace(str(self._folder), self._whole.model.name)
        return Resolved(reply, self._whole)

    def run(self, command: Command, loads: list[Load]) -> Result:
        if isinstance(given := self._resolved(command), str):
            return self._refused(given)
        location, saved = (command.value(name) for name in ("--init-expert-location", "--eplb-save-placement"))
        keeps_replicas = location not in (None, "trivial", saved)
        if keeps_replicas and this_host.lacks_location(command):
            self._notes.append(f"{location} is not on this host, so it is not checked. Its replicas are kept.")
        rows, simulated = list(edits.usual_settings(given, command, keeps_replicas)) if given.ranks > 1 else [], None
        if given.ranks == 1:
            self._notes.insert(0, "The experts are not spread over ranks, so there is nothing to balance (--ep-size).")
        if loads:
            with simulating() as advance:
                simulated = forecast(given, loads[0], loads[1] if loads[1:] else None, keeps_replicas, advance)
            advice = simulated["layouts"][0]["advice"]
            rows = [advice["setting"], *rows] if advice["setting"] and not advice["present_is_as_good"] else []
            self._notes += [note for load in loads for note in load.notes] + simulated["notes"]
        elif given.ranks > 1:
            self._notes.append("With no load, this is the usual edit. --load sizes it, and forecasts the gain.")

        new, edited = self._edit(command, given, rows)
        if (changes := edits.balanced_requests(given, command)) and isinstance(
            with_requests := self._resolved(new.edited(changes)), Resolved
        ):
            new, edited = new.edited(changes), with_requests
        if edited.cannot_start:
            return self._refused(edited.cannot_start)
        plain = self._resolved(command.edited(edits.without_us(command))) if given.is_ours else given
        # A launch that only we accept has nothing of SGLang's to compare with.
        plain = given if isinstance(plain, str) else plain
        memory = edited.memory()
        return {
            "ok": memory["fits"] and not given.cannot_start,
            "accepted": True,
            "cannot_start_as_given": given.cannot_start,
            "ranks": given.ranks,
            "phase": given.phase,
            "memory": memory,
            "memory_as_given": given.memory(),
            "changed_defaults": findings.changed_defaults(plain, edited),
            "turned_off": list(findings.lost_paths(plain, edited)),
            "forecast": simulated,
            "edited": new.text != command.text,
            "command": new.text,
            "notes": self._notes,
        }

    def _refused(self, why: str) -> Result:
        return {"ok": False, "accepted": False, "refusal": why, "command": None, "notes": self._notes}

    def _edit(self, command: Command, given: Resolved, rows: Iterable[Result]) -> tuple[Command, Resolved]:
        """Take the first of the settings that is accepted, with a runner that works."""
        runner = edits.working_runner(given)
        for row in rows:
            new = command.edited(runner | edits.edit_for(row, given, command))
            if not isinstance(edited := self._resolved(new), str):
                return new, edited
            self._notes.insert(0, f"The edit is not {in_full(row)}, which would be refused: {edited}")
        if runner and not isinstance(edited := self._resolved(new := command.edited(runner)), str):
            return new, edited
        return command, given
