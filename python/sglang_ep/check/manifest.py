"""Find the launches in a Kubernetes manifest or a Compose file, as the YAML library parses it."""

import os
import re
import shlex
from collections.abc import Callable, Iterator

import yaml

from sglang_ep.check.shell import LAUNCHER, OTHERS, FoundLaunch, Shell, Variable, Word, cannot_follow, unknown, unset

Fields = dict[str, yaml.Node]

_PARTS = ("entrypoint", "command", "args")
_HAS_A_PART = re.compile(rf"""(?m)(^[ -]*|[{{,] ?)["']?({"|".join(_PARTS)})["']?:(\s|\[)""")
_KUBERNETES_VARIABLE = re.compile(r"\$(?:\$|\((?P<name>\w+)\))")
_COMPOSE_VARIABLE = re.compile(
    r"\$(?:\$|(?P<brace>\{)?(?P<name>\w+)(?(brace)(?:(?P<sign>:?-)(?P<default>[^$}]*))?\})|\{)"
)


def launches_in(text: str, from_environment: dict[str, str]) -> list[FoundLaunch]:
    """Returns none if the text is not YAML. from_environment: as for `Shell`."""
    try:
        documents = [each for each in yaml.compose_all(text) if each]
        containers = [container for each in documents for container in _containers(each, {}, set())]
    except yaml.YAMLError as error:
        if not _HAS_A_PART.search(text):
            return []
        # The library's own message quotes the line, which may have a key.
        where = f" on line {mark.line + 1}" if (mark := getattr(error, "problem_mark", None)) else ""
        raise cannot_follow(f"the YAML{where}: {getattr(error, 'problem', 'it has a control character')}") from None
    # A container's list of arguments may stand alone.
    containers += [({"args": each}, {}) for each in documents if isinstance(each, yaml.SequenceNode)]
    return [
        each for fields, known in containers for each in _Container(text, fields, known, from_environment).launches()
    ]


def _containers(node: yaml.Node, known: dict[str, str], seen: set[int]) -> Iterator[tuple[Fields, dict[str, str]]]:
    """List the mappings that have a command, each with the variables that its controller adds."""
    if id(node) in seen or isinstance(node, yaml.ScalarNode):
        return
    seen.add(id(node))
    fields = _fields(node)
    if "workerTemplate" in fields and "size" in fields:
        known = known | {"LWS_GROUP_SIZE": str(fields["size"].value)}
    if fields.keys() & _PARTS:
        yield fields, known
    for child in fields.values() if isinstance(node, yaml.MappingNode) else node.value:
        yield from _containers(child, known, seen)


def _fields(node: yaml.Node) -> Fields:
    if not isinstance(node, yaml.MappingNode):
        return {}
    yaml.constructor.SafeConstructor().flatten_mapping(node)
    return {key.value: value for key, value in node.value if isinstance(key, yaml.ScalarNode)}


class _Container:
    def __init__(self, text: str, fields: Fields, known: dict[str, str], from_environment: dict[str, str]) -> None:
        self._text, self._fields, self._from_environment = text, fields, from_environment
        self._parts = [fields[key] for key in _PARTS if key in fields and not fields[key].tag.endswith(":null")]
        self._is_compose = not fields.keys() & {"name", "args", "env"}
        self._known = dict(known)
        for name, value in self._declared():
            self._known[name] = self._word(value).text if value else self._ours(name, unset(name))

    def launches(self) -> list[FoundLaunch]:
        words = [word for part in self._parts for word in self._words(part)]
        alone = words and words[0].text.startswith("--") and not LAUNCHER.search(self._text)
        named = any(word.text.startswith(("--model", "--config")) for word in words)
        if not (named if alone else LAUNCHER.search(" ".join(word.text for word in words))):
            return []
        shell = Shell(self._text, self._from_environment, in_container=True)
        shell.variables = {name: Variable((value,), True) for name, value in self._known.items()}
        if sources := sorted(self._fields.keys() & {"envFrom", "env_file", "extends"}):
            shell.variables[OTHERS] = Variable((unknown(f"a variable that `{sources[0]}` may set"),))
        shell.start(words)
        last = self._parts[-1]
        if not isinstance(last, yaml.SequenceNode):
            return shell.launches
        dashes = re.findall(r"(?m)^ *- +", self._text[: words[-1].start])
        item = f"\n{dashes[-1]}{{}}" if dashes and not last.flow_style else ', "{}"'
        return [each._replace(item=item) if each.words[-1:] == words[-1:] else each for each in shell.launches]

    def _declared(self) -> Iterator[tuple[str, yaml.Node | None]]:
        """List the container's variables. One that has no value in the text takes ours."""
        node = self._fields.get("environment" if self._is_compose else "env")
        for name, value in _fields(node).items() if node else ():
            yield name, None if value.tag.endswith(":null") else value
        for entry in node.value if isinstance(node, yaml.SequenceNode) else ():
            if isinstance(entry, yaml.ScalarNode):
                name, is_given, rest = entry.value.partition("=")
                yield name, yaml.ScalarNode(entry.tag, rest, entry.start_mark, entry.end_mark) if is_given else None
            elif "name" in (fields := _fields(entry)):
                yield str(fields["name"].value), fields.get("value")

    def _words(self, part: yaml.Node) -> Iterator[Word]:
        if isinstance(part, yaml.SequenceNode):
            yield from map(self._word, part.value)
            return
        # Compose splits a string at blanks and takes its quotes off, but gives it to no shell.
        whole = self._word(part)
        lexer = shlex.shlex(whole.text, posix=True)
        lexer.whitespace_split, lexer.commenters, end = True, "", 0
        try:
            for text in lexer:
                start = len(whole.text) - len(whole.text[end:].lstrip(lexer.whitespace))
                end = lexer.instream.tell() - (lexer.state is not None)  # type: ignore[attr-defined]
                places = _places(text, whole.text, start, end, whole.places.__getitem__)
                yield Word(text, places, whole.places[start][0], whole.places[end - 1][1])
        except ValueError:
            raise cannot_follow(f"the string on line {part.start_mark.line + 1}: a quote is not closed") from None

    def _word(self, node: yaml.Node) -> Word:
        """Return a string with the manifest's variables filled in."""
        start = node.start_mark.index
        end = start + len(self._text[start : node.end_mark.index].rstrip())
        if not isinstance(node, yaml.ScalarNode):
            text = unknown(f"the item on line {node.start_mark.line + 1}, which YAML does not read as a string")
            return Word(text, [(start, end)] * len(text), start, end)
        # A block's first line has only its style.
        first = self._text.find("\n", start) if node.style in ("|", ">") else start + bool(node.style)
        text, places = node.value, _places(node.value, self._text, first, end, lambda at: (at, at + 1))
        for found in reversed(list((_COMPOSE_VARIABLE if self._is_compose else _KUBERNETES_VARIABLE).finditer(text))):
            (first, last), value = found.span(), self._filled(found)
            text = text[:first] + value + text[last:]
            places[first:last] = [(places[first][0], places[last - 1][1])] * len(value)
        return Word(text, places, start, end)

    def _filled(self, found: re.Match[str]) -> str:
        if not (name := found["name"]):
            return "$" if found[0] == "$$" else unknown("a `${` of Compose's with more than a plain default")
        if not self._is_compose:
            return self._known[name] if name in self._known else self._ours(name, unset(name))
        value = self._ours(name, found["default"] if found["sign"] else unset(name))
        return value or found["default"] if found["sign"] == ":-" else value

    def _ours(self, name: str, otherwise: str) -> str:
        if name in os.environ:
            self._from_environment[name] = os.environ[name]
        return os.environ.get(name, otherwise)


def _places(
    value: str, written: str, start: int, end: int, place_of: Callable[[int], tuple[int, int]]
) -> list[tuple[int, int]]:
    """Find each letter of a value where it is written, between quotes, escapes and folded lines.

    An escape may mislead this, so an edit is always read back.
    """
    places = []
    for letter in value:
        found = -1 if letter.isspace() else written.find(letter, start, end)
        places.append(place_of(found if found >= 0 else min(start, end - 1)))
        start = max(start, found + 1)
    return places
