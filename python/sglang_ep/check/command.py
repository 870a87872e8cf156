"""A launch command as the user gave it: its flags, and the same text with some of them changed."""

import copy
import json
import re
import shlex
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from sglang_ep.check import manifest
from sglang_ep.check.shell import LAUNCHER, LONGEST, UNKNOWN, FoundLaunch, Shell, Word, cannot_follow
from sglang_ep.formats.faults import naming
from sglang_ep.simulator.errors import InputError
from sglang_ep.simulator.settings import Flags, as_text

MODEL_FLAGS = ("--model-path", "--model")
# The nodes of one server may differ in these.
NODE_FLAGS = ("--node-rank", "--host", "--port", "--dist-init-addr")
_SECRETS = ("api_key", "admin_api_key", "ssl_keyfile_password")
# Too short for a key, and likely to be in a message for another reason.
_SMALL_NUMBER = re.compile(r"[\d.]{1,4}")
# What a word processor or a web page puts in place of hyphens, blanks and quotes.
_TYPESET = re.compile(
    r"^-?[\u2010-\u2015\u2212]|^--[\w-]*[\u2010-\u2015\u2212]|[\xa0\u2000-\u200b\u202f]|^[\u2018-\u201d]"
)
# What parts a word from the one before it, in a block list, in a flow list and in a shell.
_SEPARATOR = re.compile(r"(?:\n *- +|,\s*|(?<!\s)(?:\s*\\\n)*\s*)\Z")


class Flag(NamedTuple):
    """values: with variables filled in. words: those that spell it; none if it is not from the text."""

    name: str
    values: list[str]
    words: list[Word]


def as_line(arguments: Sequence[str]) -> str:
    """Join the arguments that a shell has split, so that a shell would give the same again."""
    parts = (re.fullmatch(r"(?s)((?:[\w-]+=)?)(.*)", argument) for argument in arguments)
    return " ".join(part[1] + shlex.quote(part[2]) for part in parts if part)


def launch_of(info: Mapping[str, Any]) -> str:
    """Write the launch of a running server. info: its `/server_info`. A key is replaced by a variable."""
    if not isinstance(line := info.get("launch_command"), str) or not line.startswith("--"):
        raise InputError("that server does not say which flags it was launched with: give its command after --")
    for secret in (info[name] for name in _SECRETS if info.get(name)):
        line = re.sub(rf"(?<=[ =]){re.escape(str(secret))}(?= --|$)", "<redacted>", line)
    lines = ["python -m sglang.launch_server"]
    # SGLang joins the words with no quotes. Its resolved arguments show which flags take one string.
    for name, value in re.findall(r"(?s)(--[^ =]+)[ =]??(.*?)(?: (?=--\w)|\Z)", line):
        key, value = name[2:].replace("-", "_"), value[1:]
        is_one = isinstance(info.get(key), str) or value.startswith(("{", "["))
        values = shlex.join([value] if is_one and value else value.split())
        lines.append(f'{name} "$SGLANG_{key.upper()}"' if value == "<redacted>" else f"{name} {values}".rstrip())
    return " \\\n  ".join(lines)


class Command:
    """flags: in order, after those of its `--config` file. variables: those that the text sets for the server.

    A value that is not certain holds a marker (`shell.UNKNOWN`). The text may launch each of a server's nodes.
    """

    def __init__(self, text: str) -> None:
        if len(text) > LONGEST:
            raise InputError(f"the command is longer than the limit of {LONGEST:,} characters")
        self.text, self._text = text, text.replace("\r\n", "\n")
        self._from_environment: dict[str, str] = {}
        self._launches = self._find_launches()
        self._flags_by_node = [_with_config_file(list(_flags(launch.words))) for launch in self._launches]
        self.flags, self.variables = self._flags_by_node[0], self._launches[0].variables
        self.in_container = self._launches[0].in_container
        first, *others = (_last_values(flags, NODE_FLAGS) for flags in self._flags_by_node)
        if others and (self.value("--nnodes") in (None, "1") or any(other != first for other in others)):
            raise InputError(f"that holds {len(self._launches)} launches, and they are not one server's: give one")

    def has(self, name: str) -> bool:
        return any(flag.name == name for flag in self.flags)

    def value(self, *names: str) -> str | None:
        """The last one given counts, as for SGLang."""
        return next((flag.values[0] for flag in reversed(self.flags) if flag.name in names and flag.values), None)

    def as_written(self, message: str) -> str:
        """Put each variable of the environment back in place of its value, which may be a key."""
        names = {
            spelling: f"${name}"
            for name, value in self._from_environment.items()
            # A shell splits a value at its blanks, and SGLang's parser shows one as its `repr`.
            for word in value.split()
            for spelling in (word, repr(word)[1:-1])
            if not _SMALL_NUMBER.fullmatch(word)
        }
        values, message = "|".join(map(re.escape, sorted(names, key=len, reverse=True))), UNKNOWN.sub("...", message)
        return re.sub(rf"(?<!\w)(?:{values})(?!\w)", lambda found: names[found[0]], message) if names else message

    def needed(self, changes: Flags) -> Flags:
        """Leave out the changes that would change nothing."""
        held = _last_values(self.flags)
        return {name: value for name, value in changes.items() if held.get(name) != _values_for(value)}

    def assuming(self, changes: Flags) -> "Command":
        """Return it with its `flags` changed, and its text as it is."""
        changes, changed = self.needed(changes), copy.copy(self)
        changed.flags = [flag for flag in self.flags if flag.name not in changes]
        changed.flags += [Flag(name, _values_for(value) or [], []) for name, value in changes.items() if value]
        return changed

    def edited(self, changes: Flags) -> "Command | None":
        """Change flags where they stand, and add the others after the last. All else stays as it was written.

        The new text is read back. Returns None if it has other flags, as when one to remove is from a variable.
        """
        changes, wanted = self.needed(changes), _last_values(self.assuming(changes).flags)
        # A backslash continues a line only where YAML keeps the lines, and a shell reads them.
        for on_a_new_line in (True, False):
            nodes = zip(self._launches, self._flags_by_node, strict=True)
            edits = {edit for launch, flags in nodes for edit in self._edits(launch, flags, changes, on_a_new_line)}
            text = self._text
            for start, end, new in sorted(edits, reverse=True):
                text = text[:start] + new + text[end:]
            if self.text.count("\r\n") == self.text.count("\n") > 0:
                text = text.replace("\n", "\r\n")
            with suppress(InputError):
                edited = Command(text)
                if _last_values(edited.flags) == wanted:
                    return edited
        return None

    def _edits(
        self, launch: FoundLaunch, flags: list[Flag], changes: Flags, on_a_new_line: bool
    ) -> Iterator[tuple[int, int, str]]:
        """List where to put what: a start, an end and the new text."""
        added = Flags()
        for name, value in changes.items():
            own = [flag for flag in flags if flag.name == name]
            spelt = [flag for flag in own if flag.words and name in self._spelling(flag.words[0])]
            if isinstance(value, str) and spelt and spelt[-1] is own[-1] and any(own[-1].values):
                word, old = spelt[-1].words[-1], spelt.pop().values[-1]
                # In a manifest, a number by itself must be quoted.
                quote = '"' * bool(launch.item and value.isdigit() and self._spelling(word).startswith("$"))
                yield word.places[-len(old)][0], word.places[-1][1], f"{quote}{value}{quote}"
            elif value:
                added[name] = value
            for word in (word for flag in spelt for word in flag.words):
                separator = _SEPARATOR.search(self._text, max(word.start - 200, 0), word.start)
                yield separator.start() if separator else word.start, word.end, ""
        start, end = launch.words[0].start, launch.words[-1].end
        if launch.item:
            # A comment stays with its item.
            end += len("".join(re.findall(r"\A +#.*", self._text[end:]))) * launch.item.startswith("\n")
            items = (name if value is True else f"{name}={value}" for name, value in added.items())
            yield end, end, "".join(map(launch.item.format, items))
        elif added:
            indents = (
                re.findall(r"\\\n([ \t]*)", self._text[len(self._text[:start].rstrip(" \t\n\\")) : end]) * on_a_new_line
            )
            yield end, end, (f" \\\n{indents[-1]}" if indents else " ") + as_text(added)

    def _spelling(self, word: Word) -> str:
        return self._text[word.start : word.end]

    def _find_launches(self) -> list[FoundLaunch]:
        text, shell = self._text, Shell(self._text, self._from_environment)
        try:
            if not (launches := manifest.launches_in(text, self._from_environment)):
                shell.read(Word(text, [(at, at + 1) for at in range(len(text))], 0, len(text)))
                launches = shell.launches
        except RecursionError:
            raise cannot_follow("a function that calls itself, or text that is nested so deeply") from None
        if not launches and LAUNCHER.search(text):
            raise cannot_follow(
                "how the launch is run: it is in a string, a here-document or a branch that is not taken"
            )
        # A template in a manifest may have the launcher, and leave the flags to those that use it.
        if not (launches := [launch for launch in launches if launch.words]):
            raise InputError(
                "that holds no launch: give `python -m sglang.launch_server` or `sglang serve` with its flags, "
                "a script on standard input, or a server's URL"
            )
        return launches


def _values_for(change: str | bool | None) -> list[str] | None:
    return [change] if isinstance(change, str) else [] if change else None


def _last_values(flags: list[Flag], but: Sequence[str] = ()) -> dict[str, list[str]]:
    """A marker names its line, which an edit may move."""
    return {name: [UNKNOWN.sub("?", value) for value in values] for name, values, _ in flags if name not in but}


def _flags(words: list[Word]) -> Iterator[Flag]:
    flag = None
    for word in words:
        if typeset := _TYPESET.search(word.text):
            place = f"after {flag.name}" if flag else "before the first flag"
            raise InputError(
                f"there is a typeset character {place}, {unicodedata.name(typeset[0][-1])}: "
                "type plain hyphens, blanks and quotes in place of all such"
            )
        if flag and not word.text.startswith("--"):
            flag.values.append(word.text)
            flag.words.append(word)
        else:
            name, joined, value = word.text.partition("=")
            yield (flag := Flag(name, [value] if joined else [], [word]))


def _with_config_file(flags: list[Flag]) -> list[Flag]:
    if not (named := [value for flag in flags if flag.name == "--config" for value in flag.values]):
        return flags
    if UNKNOWN.search(" ".join(named)) or named[1:]:
        raise cannot_follow("--config, which must name one file that is known here")
    with naming(named[0]):
        if not isinstance(content := yaml.safe_load(Path(named[0]).read_bytes()), dict):
            raise ValueError("it is not a --config file, which has a value for each flag")
    values = {name: value if isinstance(value, list) else [value] for name, value in content.items()}
    return [
        Flag(
            f"--{name}",
            [json.dumps(each) if isinstance(each, dict) else str(each) for each in own if each is not True],
            [],
        )
        for name, own in values.items()
        if not any(each is False or each is None for each in own)
    ] + [flag for flag in flags if flag.name != "--config"]
