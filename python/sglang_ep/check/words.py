"""Find the words of a launch in a shell's or a manifest's text, with their places, so that it can be edited there."""

import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple, TypeGuard

import yaml

from sglang_ep.simulator.errors import InputError

_SHELL = re.compile(
    r"""(?P<blank>(?:[^\S\n]|\\[^\S\n]*\n)+ | \#[^\n]*)
      | (?P<end>\n | [;|&()]+ | \d*[<>]+&?)
      | (?P<word>(?:\$\([^)]*\)+ | \\[^\s] | \\[ ](?![^\S\n]*\n) | '[^']*' | "(?:\\.|[^"\\])*" | [^\s'"\\;|&<>()])+)""",
    re.VERBOSE | re.DOTALL,
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
_LAUNCHER = re.compile(r"sglang[./]launch_server|\bsglang serve\b")


class Word(NamedTuple):
    """text: without its quotes. start, end: in the whole text. bare: it had no quotes, so a shell would split it."""

    text: str
    start: int
    end: int
    bare: bool = False


class Found(NamedTuple):
    """words: the launcher's arguments. variables: those set before it.

    item: what goes before one more item, if the words are those of a manifest's list.
    """

    words: list[Word]
    variables: dict[str, str]
    item: str | None = None


def find_launch(text: str) -> Found:
    launches = list(_in_manifest(text)) or list(_in_shell(text, 0, len(text), {}))
    if len(launches) > 1:
        raise InputError(f"that holds {len(launches)} launches: give one at a time")
    if not launches or not launches[0].words:
        raise InputError("that holds no launch: give `python -m sglang.launch_server` or `sglang serve`, and its flags")
    return launches[0]


def _in_shell(text: str, start: int, end: int, variables: dict[str, str]) -> Iterator[Found]:
    variables = dict(variables)
    for words in _commands(text, start, end):
        for index, word in enumerate(words):
            if assigned := _ASSIGNMENT.fullmatch(word.text):
                variables[assigned[1]] = assigned[2]
            elif not word.bare and _LAUNCHER.search(word.text) and " " in word.text:
                # As in bash -c "...".
                yield from _in_shell(text, word.start + 1, word.end - 1, variables)
            elif (first := _first_argument(words, index)) is not None:
                yield Found(words[first:], dict(variables))
                break


def _first_argument(words: list[Word], index: int) -> int | None:
    """Say where the launcher's arguments begin, if this word shows it. They may also stand alone."""
    text = words[index].text
    if _LAUNCHER.search(text) or (text == "serve" and index and words[index - 1].text.endswith("sglang")):
        return index + 1
    alone = all(_ASSIGNMENT.fullmatch(word.text) for word in words[:index])
    return index if alone and text.startswith("--") else None


def _commands(text: str, start: int, end: int) -> list[list[Word]]:
    commands: list[list[Word]] = [[]]
    ended = ""
    while start < end:
        if not (token := _SHELL.match(text, start, end)):
            raise InputError(f"a quote is not closed, or a backslash ends the command, at: {text[start:end][:40]}")
        start = token.end()
        if token["end"]:
            ended += token["end"]
        elif raw := token["word"]:
            # A line that begins with a flag goes on from the last, also if a backslash was lost in pasting.
            if ended and (ended.strip() or not raw.startswith("--")):
                commands.append([])
            ended, bare = "", not set(raw) & set("'\"")
            commands[-1].append(Word(" ".join(shlex.split(raw.replace("\\\n", ""))), token.start(), start, bare))
    return commands


def _in_manifest(text: str) -> Iterator[Found]:
    try:
        documents = [each for each in yaml.compose_all(text) if each]
    except yaml.YAMLError:
        return
    seen: set[int] = set()
    for document in documents:
        alone = isinstance(document, yaml.SequenceNode) and all(_is_scalar(item) for item in document.value)
        for fields in [{"args": document}] if alone else _mappings(document, seen):
            yield from _in_container(text, fields)


def _mappings(node: yaml.Node, seen: set[int]) -> Iterator[dict[str, yaml.Node]]:
    if id(node) in seen or _is_scalar(node):
        return
    seen.add(id(node))
    children = node.value
    if isinstance(node, yaml.MappingNode):
        yield {key.value: value for key, value in node.value if _is_scalar(key)}
        children = [value for _, value in node.value]
    for child in children:
        yield from _mappings(child, seen)


def _in_container(text: str, fields: dict[str, yaml.Node]) -> Iterator[Found]:
    parts = [fields[key] for key in ("command", "args") if key in fields]
    items = [item for part in parts for item in ([part] if _is_scalar(part) else part.value) if _is_scalar(item)]
    entries = _mappings(fields["env"], set()) if "env" in fields else ()
    variables = {each["name"].value: each["value"].value for each in entries if {"name", "value"} <= each.keys()}
    words = [Word(item.value, item.start_mark.index, item.end_mark.index) for item in items]
    for item, word in zip(items, words, strict=True):
        if _LAUNCHER.search(word.text) and " " in word.text.strip():
            quoted = item.style in ("'", '"')
            # A block's first line has only its style.
            start = text.index("\n", word.start) if item.style in ("|", ">") else word.start + quoted
            yield from _in_shell(text, start, word.end - quoted, variables)
            return
    starts = (_first_argument(words, index) for index in range(len(words)))
    first = next((index for index in starts if index is not None), None)
    if first is not None and any(word.text.startswith(("--model", "--config")) for word in words):
        line = text[text.rfind("\n", 0, words[-1].start) + 1 : words[-1].start]
        yield Found(words[first:], variables, ", " if getattr(parts[-1], "flow_style", False) else f"\n{line}")


def _is_scalar(node: object) -> TypeGuard[yaml.ScalarNode]:
    return isinstance(node, yaml.ScalarNode)
