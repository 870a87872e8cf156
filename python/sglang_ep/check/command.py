"""A launch command as the user pasted it: its flags, and the same text with some of them changed."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from sglang_ep.check.words import Word, find_launch
from sglang_ep.formats.faults import naming
from sglang_ep.simulator.errors import InputError
from sglang_ep.simulator.settings import Flags, as_text

MODEL_FLAGS = ("--model-path", "--model")
# As a shell writes them, with or without a default, and as Kubernetes does.
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?[-=]([^}]*))?\}|\((\w+)\))")
# Too short for a key, and likely to be in a message for another reason.
_SMALL_NUMBER = re.compile(r"[\d.]{1,4}")
_LONGEST = 2**20


class Flag(NamedTuple):
    """values: with the variables that are known filled in. words: those that spell it, if it can be edited there."""

    name: str
    values: list[str]
    words: list[Word]


def as_line(arguments: Sequence[str]) -> str:
    """Join the arguments that a shell has split. A variable stays one, and so does an assignment."""
    parts = (re.fullmatch(r"(?s)((?:[\w-]+=)?)(.*)", argument) for argument in arguments)
    return " ".join(part[1] + _quoted(part[2]) for part in parts if part)


def _quoted(value: str) -> str:
    return value if shlex.quote(plain := _VARIABLE.sub("x", value)) == plain else shlex.quote(value)


class Command:
    """flags: in order, after those of its `--config` file. variables: those that the text sets."""

    def __init__(self, text: str) -> None:
        if len(text) > _LONGEST:
            raise InputError(f"the command is longer than the limit of {_LONGEST:,} characters")
        self.text = text.replace("\r\n", "\n").rstrip()
        self._words, variables, self._item = find_launch(self.text)
        self.variables: dict[str, str] = {}
        self._from_environment: dict[str, str] = {}
        for name, value in variables.items():
            self.variables[name] = self._filled(value)
        self.flags = list(self._flags())
        if config := self.value("--config"):
            self.flags = _in_file(Path(config)) + [flag for flag in self.flags if flag.name != "--config"]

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
        values = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        return re.sub(rf"(?<!\w)(?:{values})(?!\w)", lambda found: names[found[0]], message) if names else message

    def edited(self, changes: Flags) -> "Command":
        """Change flags where they stand, and add the others after the last. All else stays as it was written."""
        edits, added = [], Flags()
        for name, value in changes.items():
            own = [flag for flag in self.flags if flag.name == name]
            if (own and value is True) or (value and self.value(name) == value):
                continue
            spelt = [flag.words for flag in own if flag.words]
            if value and own and own[-1].words:
                words = spelt.pop()
                edits.append((words[0].start, words[-1].end, self._spelt(name, value, len(words) == 1)))
            elif value:
                added[name] = value
            edits += [(self._end_before(words[0]), words[-1].end, "") for words in spelt]
        text, last = self.text, self._words[-1].end
        for start, end, new in sorted([*edits, (last, last, self._appended(added))], reverse=True):
            text = text[:start] + new + text[end:]
        return Command(text)

    def _spelt(self, name: str, value: str | bool | None, joined: bool = True) -> str:
        # In a manifest, a number by itself would have to be quoted.
        return name if value is True else f"{name}{'=' if joined or self._item else ' '}{value}"

    def _end_before(self, word: Word) -> int:
        index = self._words.index(word)
        return self._words[index - 1].end if index else word.start

    def _appended(self, flags: Flags) -> str:
        if self._item or not flags:
            return "".join(f"{self._item}{self._spelt(*flag)}" for flag in flags.items())
        indents = re.findall(r"\\[^\S\n]*\n([^\S\n]*)", self.text[self._words[0].start : self._words[-1].end])
        return (f" \\\n{indents[-1]}" if indents else " ") + as_text(flags)

    def _flags(self) -> Iterator[Flag]:
        # `sglang serve` takes the model before any flag.
        flag = Flag(MODEL_FLAGS[0], [], [])
        for word in self._words:
            filled = self._filled(word.text)
            parts = filled.split() if word.bare and filled != word.text else [filled]
            for part in parts:
                if part.startswith("--"):
                    if flag.values or flag.name != MODEL_FLAGS[0] or flag.words:
                        yield flag
                    name, joined, value = part.partition("=")
                    flag = Flag(name, [value] if joined else [], [word] * word.text.startswith(name))
                else:
                    flag.values.append(part)
                    if flag.words:
                        flag.words.append(word)
        yield flag

    def _filled(self, text: str) -> str:
        def value(found: re.Match[str]) -> str:
            name, default = found[1] or found[2] or found[4], found[0] if found[3] is None else found[3]
            if name not in self.variables and name in os.environ:
                self._from_environment[name] = os.environ[name]
            return self.variables.get(name, os.environ.get(name, default))

        return _VARIABLE.sub(value, text)


def _in_file(path: Path) -> list[Flag]:
    with naming(path):
        if not isinstance(content := yaml.safe_load(path.read_bytes()), dict):
            raise ValueError("it is not a --config file, which has a value for each flag")
    values = {name: value if isinstance(value, list) else [value] for name, value in content.items()}
    return [
        Flag(f"--{name}", [str(each) for each in own if each is not True], [])
        for name, own in values.items()
        if not any(each is False or each is None for each in own)
    ]
