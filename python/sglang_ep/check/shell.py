"""Find the launches in a shell script, as tree-sitter-bash parses it. Nothing is run.

A value that only running the script would give is replaced by a marker, which names the construct. A marker is an
error only if it reaches a flag that the verdict depends on.
"""

import operator
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby, takewhile
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser, Query, QueryCursor

from sglang_ep.simulator.errors import InputError

LONGEST, _MOST_STEPS = 2**20, 20_000
LAUNCHER = re.compile(r"""\bsglang[./]launch_server|\bsglang(?!-)[\s"',-]+serve\b|\bdynamo\.sglang\b""")
UNKNOWN = re.compile("\ue000([0-9a-f]*)\ue001")
# Among the variables: what any that is not listed holds, and whether `set -a` is on.
OTHERS, _EXPORTS_ALL = "*", "-a"

# These programs pass their last arguments on as they are.
_CONTAINERS = {"docker", "podman", "nerdctl", "kubectl"}
_IMAGES = _CONTAINERS | {"apptainer", "singularity", "enroot"}
_WRAPPERS = _IMAGES | {"env", "exec", "command", "nohup", "time", "timeout", "sudo", "nice", "numactl", "taskset"}
_WRAPPERS |= {"stdbuf", "setsid", "tini", "srun", "mpirun", "nsys", "uv", "conda", "sglang", "sglang-ep"}
_SHELLS = {"sh", "bash", "dash"}
_ONLY_MENTION = {"echo", "printf", "grep", "pgrep", "pkill"}
_READERS = {"read", "readarray", "mapfile", "getopts", "let"}

_MODULE = re.compile(r"^-m sglang\.launch_server$|sglang/launch_server\.py$")
_BASH = Language(tree_sitter_bash.language())
_PREFIXES, _LINE_END = Query(_BASH, "(command (variable_assignment) @prefix)"), re.compile(rb"[ \t]*\n|[ \t]+#")
# These count as blanks: a prompt, a Markdown fence, a backslash that continues nothing, and a comment in backticks.
_NOT_SHELL = re.compile(r"(?m)^\$ |^```\w*$|(?<=\s)\\\n?\Z|(?<=\s)`#[^`\\\n]*`(?=\s)")
_ESCAPED_BLANK = re.compile(r"[ \t]*\\[ \t]")
_LITERAL = re.compile(r"\\(.)|\$([A-Za-z_](?:\w|\\\n)*)|(\$.?|[`\"])|.", re.ASCII | re.DOTALL)
_EXPANSION = re.compile(r"\$\{([A-Za-z_]\w*)(?:\[([@*])\]|(:?)([-=+?])([^\\']*))?\}", re.ASCII)
_TARGET = re.compile(r"([A-Za-z_]\w*)(\[.*\])?(\+)?=", re.ASCII)
_ASSIGNS = re.compile(r"(?<![\w$])(\w+)\s*(?:[-+*/%:]?=(?!=)|\+\+|--)|(?:\+\+|--)\s*(\w+)")
_PLAIN_NODES = {"word", "number", "simple_expansion", "string_content", "variable_name", "extglob_pattern", "regex"}


class Word(NamedTuple):
    """text: as a program gets it. places: each letter's start and end in the pasted text. start, end: with quotes."""

    text: str
    places: list[tuple[int, int]]
    start: int
    end: int


class FoundLaunch(NamedTuple):
    """words: the launcher's arguments. variables: those that the text sets for the server.

    item: the format of one more word, if the words are the items of a manifest's list.
    """

    words: list[Word]
    variables: dict[str, str]
    in_container: bool
    item: str | None = None


class Variable(NamedTuple):
    """values: an array's. A string is one value, and a variable that is unset has none.

    exported: None if that is not certain.
    """

    values: tuple[str, ...]
    exported: bool | None = False
    is_array: bool = False


class _Piece(NamedTuple):
    """A part of a word. bare: it has no quotes, so the shell splits it at blanks."""

    text: str
    place: tuple[int, int]
    bare: bool = False


def unknown(construct: str) -> str:
    """Return a marker. It has no letter that a shell or a path gives a meaning to."""
    return f"\ue000{construct.encode(errors='replace').hex()}\ue001"


def unset(name: str) -> str:
    return unknown(f"${name}, which has no value here")


def cannot_follow(construct: str) -> InputError:
    return InputError(
        f"cannot follow {construct}. Two ways cannot be misread: `sglang-ep check URL` for a running server, "
        "and `sglang-ep check --` in front of the launch in its script"
    )


def require_known(value: str, where: str) -> None:
    if found := UNKNOWN.search(value):
        raise cannot_follow(f"{where}: it depends on {bytes.fromhex(found[1]).decode()}")


class Shell:
    """Follows statements and collects `launches`. from_environment: gets those of our own variables that are used."""

    def __init__(self, pasted: str, from_environment: dict[str, str], in_container: bool = False) -> None:
        self.variables: dict[str, Variable] = {}
        self.launches: list[FoundLaunch] = []
        self._pasted, self._from_environment, self.in_container = pasted, from_environment, in_container
        self._script = Word("", [], 0, 0)
        self._functions: dict[str, list[tuple[Word, Node]]] = {}
        self._steps_left, self._names_launcher = _MOST_STEPS, bool(LAUNCHER.search(pasted))

    def read(self, script: Word, node: Node | None = None) -> None:
        """Follow a script, or one node of it."""
        outer, self._script = self._script, script
        if node is None:
            node = faulty = _parse(script.text)
            while not faulty.is_error and (inner := [child for child in faulty.children if child.has_error]):
                faulty = inner[0]
            if node.has_error:
                raise cannot_follow(f"the syntax on {self._line(faulty)}; a quote or a bracket may not be closed")
        self._run(node)
        self._script = outer

    def start(self, words: list[Word]) -> None:
        """Note the launch that running a program with these words would be, if it is one."""
        texts, line = [word.text for word in words], self._line_at(words[0].start)
        names = [text.rpartition("/")[2] for text in texts]
        if not self._names_launcher:
            # The flags may stand alone, on any number of lines.
            if self.launches:
                self.launches[-1].words.extend(words)
            elif texts[0].startswith("--"):
                self.launches.append(FoundLaunch(list(words), _exported(self.variables), self.in_container))
            return
        if re.match(r"[-\u2010-\u2015]|\w+:$", texts[0]):
            raise cannot_follow(f"{line}, which begins with no command; the line before it may lack its backslash")
        for index in range(1, len(texts)):
            before, text, programs = texts[index - 1], texts[index], set(names[:index])
            wraps = names[0] in _WRAPPERS or names[0].startswith("python") or (index == 2 and UNKNOWN.match(texts[0]))
            if programs & _ONLY_MENTION:
                return
            if programs & {"ssh", "xargs"} or (before == "env" and text.startswith("-")):
                break
            if (before, text) == ("-m", "dynamo.sglang"):
                raise InputError(
                    "dynamo.sglang parses its flags before SGLang loads any plugin, so it would refuse ours: "
                    "launch with `python -m sglang.launch_server` or `sglang serve`"
                )
            if (wraps or names[0] in _SHELLS) and programs & _SHELLS and re.fullmatch(r"-[a-z]*c[a-z]*", before):
                if LAUNCHER.search(text):
                    (inner := self._started_by(texts[:index])).read(words[index])
                    self.launches += inner.launches
                return
            serves = (names[index - 1], text) == ("sglang", "serve")
            if wraps and (serves or _MODULE.search(f"{before} {text}")):
                inner, arguments = self._started_by(texts[:index]), words[index + 1 :]
                if serves and arguments and not arguments[0].text.startswith("-"):
                    arguments.insert(0, Word("--model-path", [], arguments[0].start, arguments[0].start))
                self.launches.append(FoundLaunch(arguments, _exported(inner.variables), inner.in_container))
                return
        if LAUNCHER.search(" ".join(texts)):
            raise cannot_follow(f"the program on {line}, which may change the launch that it is given")

    def _started_by(self, texts: list[str]) -> "Shell":
        """Return a shell with the variables that these words, such as `docker run -e A=1 IMAGE`, hand on."""
        programs = {text.rpartition("/")[2] for text in texts}
        inner = Shell(self._pasted, self._from_environment, self.in_container or bool(programs & _IMAGES))
        if programs & _CONTAINERS or ("sudo" in programs and "-E" not in texts):
            inner.variables[OTHERS] = Variable((unknown("a variable of the container's, or of sudo's"),))
        else:
            inner.variables = {name: held for name, held in self.variables.items() if held == Variable(())}
            inner.variables |= {name: Variable((value,), True) for name, value in _exported(self.variables).items()}
            inner.variables.pop(_EXPORTS_ALL, None)
        assigns = False
        for before, text in zip(["", *texts], texts, strict=False):
            named = before in ("-e", "--env") or text.startswith("--env=")
            name, is_given, value = text.removeprefix("--env=").partition("=")
            assigns |= before.rpartition("/")[2] in ("env", "sudo")
            if name.isidentifier() and is_given and (named or assigns):
                inner.variables[name] = Variable((value,), True)
            elif name.isidentifier() and named and self._get(name).exported is not False:
                inner.variables[name] = self._get(name)
        return inner

    def _run(self, node: Node) -> bool | None:
        """Follow a statement. Returns whether it succeeds, or None if that is not certain."""
        self._steps_left -= 1
        if self._steps_left < 0:
            raise cannot_follow(f"a script of more than {_MOST_STEPS:,} statements")
        match node.type:
            case "command" | "variable_assignments":
                return self._command(node, self._groups(node.children))
            case "variable_assignment":
                return self._command(node, self._groups([node]))
            case "declaration_command" | "unset_command":
                self._declare(node)
            case "list":
                return self._list(node)
            case "test_command" if (holds := self._test(node)) is not None:
                return holds
            case "if_statement":
                self._if(node, list(_flattened(node.children, "elif_clause", "else_clause")))
            case "program" | "compound_statement" | "do_group" | "case_item" | "subshell":
                with self._perhaps(node, node.type == "subshell"):
                    self._sequence(node.children)
            case "function_definition":
                name, body = node.named_children[0], node.child_by_field_name("body")
                self._functions.setdefault(self._text(name), []).append((self._script, body or name))
            case "for_statement" | "c_style_for_statement" | "while_statement":
                self._loop(node)
            case "redirected_statement":
                self._redirected(node)
            case "pipeline" | "negated_command" | "case_statement" | "heredoc_redirect":
                self._each_perhaps(node)
            case kind if kind != "heredoc_body":
                self._forget_assigned(node)
        return None

    def _sequence(self, nodes: Iterable[Node]) -> bool | None:
        status = None
        for node in nodes:
            if node.is_named and node.type != "comment":
                background = node.next_sibling is not None and node.next_sibling.type == "&"
                with self._perhaps(node, background):
                    status = self._run(node)
                status = None if background else status
        return status

    def _each_perhaps(self, node: Node) -> None:
        for child in node.named_children:
            with self._perhaps(node):
                self._sequence([child])

    def _list(self, node: Node) -> bool | None:
        first, *rest = _flattened([node], "list")
        status = self._run(first)
        for joint, steps in groupby(zip(rest[::2], rest[1::2], strict=True), lambda step: step[0].type):
            certain = True
            with ExitStack() as doubts:
                for _, step in steps:
                    certain &= status is not None
                    doubts.enter_context(self._perhaps(node, status is None))
                    if status in (None, joint == "&&"):
                        status = self._run(step)
            status = status if certain else None
        return status

    def _if(self, node: Node, parts: list[Node]) -> None:
        """parts: the statement's keywords and commands, from an `if`, an `elif`, the `else` or the `fi`."""
        kinds = [part.type for part in parts]
        if "then" not in kinds:
            self._sequence(parts)
            return
        then = kinds.index("then")
        end = next(index for index in range(then, len(kinds)) if kinds[index] in ("elif", "else", "fi"))
        holds = self._sequence(parts[:then])
        if holds is not False:
            with self._perhaps(node, holds is None):
                self._sequence(parts[then:end])
        if holds is not True:
            with self._perhaps(node, holds is None):
                self._if(node, parts[end:])

    def _test(self, node: Node) -> bool | None:
        parts = list(_flattened(node.children[1:-1], "binary_expression", "unary_expression"))
        operands = [self._words([[part]]) for part in parts if part.is_named and part.type != "test_operator"]
        if any(len(words) != 1 or UNKNOWN.search(words[0].text) for words in operands):
            return None
        match [self._text(part) for part in parts], [words[0].text for words in operands]:
            case ["-n" | "-z" as test, _], [value]:
                return bool(value) == (test == "-n")
            case [_, "=" | "==" | "!=" as test, _], [left, right]:
                return (left == right) == (test != "!=")
            case [_, "-eq" | "-ne" | "-lt" | "-le" | "-gt" | "-ge" as test, _], [left, right]:
                if all(re.fullmatch(r"0|[1-9][0-9]{0,9}", number) for number in (left, right)):
                    return bool(getattr(operator, test[1:])(int(left), int(right)))
        return None

    def _loop(self, node: Node) -> None:
        """Repeat the body until no more variables become uncertain. The last pass has the launches."""
        if counter := node.child_by_field_name("variable"):
            self._forget(node, [self._text(counter)])
        before, found = None, len(self.launches)
        while before != self.variables:
            before = dict(self.variables)
            del self.launches[found:]
            self._each_perhaps(node)

    def _redirected(self, node: Node) -> None:
        found = len(self.launches)
        self._run(node.children[0])
        for redirect in node.children[1:] if self.launches[found:] else ():
            # The parser takes any arguments after a file's name for more names.
            targets = self._groups(redirect.children_by_field_name("destination"))
            if redirect.type != "file_redirect" or targets[1:] or any(self._text(t[0])[:2] == "--" for t in targets):
                raise cannot_follow(f"the `<` or `>` among the launch's words on {self._line(redirect)}")
        self._sequence(node.children[1:])

    def _command(self, node: Node, groups: list[list[Node]]) -> bool | None:
        assignments = list(takewhile(self._target, groups))
        words, before = self._words(groups[len(assignments) :]), dict(self.variables)
        names = [self._set(*self._assignment(group), exports=bool(words)) for group in assignments]
        if not words:
            return None if re.search(r"\$\(|`|[<>]", self._text(node)) else True
        self._call(node, words)
        # Assignments in front of a command last only as long as it does.
        for name in set(names):
            del self.variables[name]
        self.variables |= {name: before[name] for name in names if name in before}
        return None if words[0].text in self._functions else {"true": True, "false": False}.get(words[0].text)

    def _call(self, node: Node, words: list[Word]) -> None:
        name, *arguments = (word.text for word in words)
        line = " ".join(arguments)
        if name in self._functions:
            for script, body in list(self._functions[name]):
                with self._perhaps(node):
                    self.read(script, body)
        elif name == "eval" and line:
            places = [place for word in words[1:] for place in (*word.places, (word.end, word.end))]
            self.read(Word(line, places, words[1].start, words[-1].end))
            self._forget(node, [OTHERS, *self.variables] if UNKNOWN.search(line) else [])
        elif name in ("source", "."):
            self._forget(node, ["PATH"] if line.endswith("bin/activate") else [OTHERS, *self.variables])
        elif name in _READERS or (name == "printf" and line.startswith("-v")):
            self._forget(node, ["REPLY", "OPTARG", *re.findall(r"\w+", line)])
        elif name in ("cd", "pushd", "popd"):
            self._forget(node, ["PWD"])
        elif name == "set" and (option := re.match(r"(?:[-+]\w+ )*([-+])(?:[a-z]*a|o allexport)", line)):
            self.variables[_EXPORTS_ALL] = Variable((), exported=option[1] == "-")
        else:
            self.start(words)

    def _declare(self, node: Node) -> None:
        keyword, groups = self._text(node.children[0]), self._groups(node.children)[1:]
        # The shell expands all the arguments before it assigns any.
        assigned = [self._assignment(group) for group in groups if self._target(group)]
        texts = [word.text for word in self._words([group for group in groups if not self._target(group)])]
        names = [text for text in texts if text.isidentifier()]
        if not all(re.fullmatch(r"-[agrvx]+", text) for text in texts if text not in names):
            self._forget(node, [OTHERS, *self.variables])
            return
        exports = keyword == "export" or any("x" in text for text in texts if text not in names)
        for name in names:
            if keyword == "unset":
                self.variables[name] = Variable(())
            elif keyword == "export":
                self._set(name, self._get(name).values, exports=True)
            elif keyword == "local" or self._get(name).values:
                self._forget(node, [name])
        for assignment in assigned:
            self._set(*assignment, exports=exports)

    def _target(self, group: list[Node]) -> re.Match[str] | None:
        """Find an assignment's left side. The parser takes one for a command's name, after a word that it has split."""
        return _TARGET.match(self._script.text, group[0].start_byte, group[-1].end_byte)

    def _assignment(self, group: list[Node]) -> tuple[str, tuple[str, ...], bool]:
        """Return the name, the values that it would have, and whether they make it an array."""
        target, parts = self._target(group), list(_flattened(group, "variable_assignment"))
        assert target
        name, appends, held = target[1], bool(target[3]), self._get(target[1]).values
        if target[2]:
            return name, (self._unknown(group[0]),) * 2, True
        if parts[-1].type == "array":
            elements = self._words(self._groups(parts[-1].named_children, lines=True))
            return name, (*held * appends, *(word.text for word in elements)), True
        text = "".join(piece.text for piece in self._word(target.end(), group[-1].end_byte, parts))
        return name, ("".join(held[:1] * appends) + text, *held[1:]), False

    def _get(self, name: str) -> Variable:
        if (held := self.variables.get(name, self.variables.get(OTHERS))) is not None:
            return held
        if name not in os.environ:
            return Variable(())
        self._from_environment[name] = os.environ[name]
        return Variable((os.environ[name],), True)

    def _set(self, name: str, values: tuple[str, ...], is_array: bool = False, *, exports: bool = False) -> str:
        if sum(map(len, values)) + len(values) > LONGEST:
            raise InputError(f"${name} is longer than the limit of {LONGEST:,} characters")
        held, exports_all = self._get(name), self.variables.get(_EXPORTS_ALL, Variable(()))
        ways = (exports, held.exported, exports_all.exported)
        exported = any(ways) or (None if None in ways else False)
        self.variables[name] = Variable(values, exported, is_array or held.is_array)
        return name

    @contextmanager
    def _perhaps(self, node: Node, doubted: bool = True) -> Iterator[None]:
        """Within the block, assignments hold. After it, what they set is unknown."""
        before = dict(self.variables) if doubted else self.variables
        yield
        self._forget(node, [name for name, held in self.variables.items() if doubted and held is not before.get(name)])

    def _forget(self, node: Node, names: Iterable[str]) -> None:
        for name in names:
            which = "a variable that" if name == OTHERS else f"${name}, which"
            marker = unknown(f"{which} `{self._text(node).split()[0].partition('=')[0]}` on {self._line(node)} may set")
            # Twice, since it may be an array, and assigning a string replaces only the first value.
            self.variables[name] = self._get(name)._replace(values=(marker, marker), exported=None)

    def _forget_assigned(self, node: Node) -> None:
        if node.type != "command_substitution":
            self._forget(node, map("".join, _ASSIGNS.findall(self._text(node))))

    def _groups(self, nodes: Sequence[Node], lines: bool = False) -> list[list[Node]]:
        """Group nodes into words: the parser splits some, such as `$A.$B/c`. lines: a new line may part two."""
        groups: list[list[Node]] = []
        for node in nodes:
            gap = self._script.text[groups[-1][-1].end_byte : node.start_byte] if groups else " "
            gap = _NOT_SHELL.sub("", gap).replace("\\\n", "")
            if gap.strip(" \t" + "\n" * lines) or _ESCAPED_BLANK.match(self._script.text, node.end_byte):
                raise cannot_follow(f"the blank beside a backslash on {self._line(node)}")
            groups += [[node]] if gap else [[*groups.pop(), node]]
        return [group for group in groups if group[0].type != "comment" and not group[0].type.endswith("redirect")]

    def _words(self, groups: list[list[Node]]) -> list[Word]:
        words = []
        for group in groups:
            start, end = group[0].start_byte, group[-1].end_byte
            if re.fullmatch(r"\d+[<>]", self._script.text[start : end + 1]):
                continue
            parts: list[list[tuple[str, tuple[int, int]]]] = [[]]
            for text, place, bare in self._word(start, end, group):
                if bare and re.search(r"[*?\[]", text):
                    parts[-1].append((unknown(f"a pattern for files' names on {self._line(group[0])}"), place))
                    continue
                for index, part in enumerate(re.split(r"[ \t\n]+", text) if bare else [text]):
                    parts += [[]] * bool(index)
                    parts[-1] += [(part, place)] * bool(part or not bare)
            for own in filter(None, parts):
                places = [place for part, place in own for _ in part]
                words.append(Word("".join(part for part, _ in own), places, *self._place(start, end)))
        return words

    def _word(self, start: int, end: int, nodes: Sequence[Node]) -> Iterator[_Piece]:
        if at_home := self._script.text.startswith("~/", start, end):
            yield from self._value("HOME", self._place(start, start + 1), quoted=True)
        yield from self._pieces(start + at_home, end, nodes, quoted=False)

    def _pieces(self, start: int, end: int, nodes: Sequence[Node], quoted: bool) -> Iterator[_Piece]:
        for node in _flattened(nodes, "concatenation", "command_name"):
            if not node.is_named or node.type in _PLAIN_NODES:
                continue
            # Within quotes, the parser counts the blanks before a node as part of it.
            first, last = node.end_byte - len(text := self._text(node).lstrip()), node.end_byte
            yield from self._literal(start, first, quoted)
            start, place = last, self._place(first, last)
            if node.type in ("string", "raw_string") and not (node.type == "string" and "[@]}" in text):
                yield _Piece("", place)
            if node.type == "string":
                yield from self._pieces(first + 1, last - 1, node.children, quoted=True)
            elif node.type == "raw_string":
                yield from (_Piece(letter, self._script.places[at]) for at, letter in enumerate(text[1:-1], first + 1))
            elif found := _EXPANSION.fullmatch(text):
                yield from self._expansion(node, found, place, quoted)
            else:
                self._forget_assigned(node)
                yield _Piece(self._unknown(node), place)
        yield from self._literal(start, end, quoted)

    def _literal(self, start: int, end: int, quoted: bool) -> Iterator[_Piece]:
        for found in _LITERAL.finditer(self._script.text, start, end):
            (escaped, name, special), place = found.groups(), self._place(*found.span())
            if name:
                yield from self._value(name.replace("\\\n", ""), place, quoted)
            elif escaped and escaped != "\n":
                yield _Piece(found[0] if quoted and escaped not in '$`"\\' else escaped, place)
            elif special or (not quoted and found[0] in "{~'\n"):
                yield _Piece(unknown(f"`{found[0]}` on {self._line_at(place[0])}"), place)
            elif not escaped:
                yield _Piece(found[0], place, not quoted)

    def _expansion(self, node: Node, found: re.Match[str], place: tuple[int, int], quoted: bool) -> Iterator[_Piece]:
        name, each, colon, sign, _ = found.groups()
        value = "".join(held := self._get(name).values[:1])
        is_set = bool(value if colon else held)
        other = self._pieces(node.end_byte - 1 - len(found[5] or ""), node.end_byte - 1, node.children[3:], quoted)
        if sign and (UNKNOWN.search(value) or ("IFS" in self.variables and not quoted)):
            self._forget_assigned(node)
            yield _Piece(value if UNKNOWN.search(value) else self._unknown(node), place)
        elif sign == "+" or (sign == "-" and not is_set):
            yield from (piece._replace(place=place) for piece in (other if is_set or sign == "-" else ()))
        else:
            if sign == "=" and not is_set:
                self._set(name, ("".join(piece.text for piece in other),))
            yield from self._value(name, place, quoted, each)

    def _value(self, name: str, place: tuple[int, int], quoted: bool, each: str | None = None) -> Iterator[_Piece]:
        """each: `@` or `*`, for all of an array's values."""
        values = self._get(name).values[: None if each else 1]
        if not values and name not in self.variables:
            values = (unset(name),)
        elif "IFS" in self.variables and (each == "*" or not quoted):
            values = (unknown(f"${name}, which is split at a changed IFS"),)
        for index, value in enumerate(values):
            yield from [_Piece(" ", place, each == "@" or not quoted)] * bool(index)
            yield _Piece(value, place, not quoted)

    def _text(self, node: Node) -> str:
        return self._script.text[node.start_byte : node.end_byte]

    def _place(self, start: int, end: int) -> tuple[int, int]:
        return self._script.places[start][0], self._script.places[end - 1][1]

    def _unknown(self, node: Node) -> str:
        return unknown(f"`{UNKNOWN.sub('...', self._text(node).strip())[:60]}` on {self._line(node)}")

    def _line(self, node: Node) -> str:
        return self._line_at(self._script.places[min(node.start_byte, len(self._script.places) - 1)][0])

    def _line_at(self, position: int) -> str:
        return f"line {self._pasted.count(chr(10), 0, position) + 1}"


def _parse(script: str) -> Node:
    """The parser counts bytes, so it is given a copy that has one for each letter."""
    text = bytearray(_NOT_SHELL.sub(lambda found: " " * len(found[0]), re.sub(r"[^\1-\x7f]", "%", script)).encode())
    while True:
        root = Parser(_BASH).parse(bytes(text)).root_node
        # It joins a line of several assignments to the next line's command, unless a semicolon parts them.
        ends = [node.end_byte for node in QueryCursor(_PREFIXES).captures(root).get("prefix", [])]
        if not (ends := [end for end in ends if _LINE_END.match(text, end)]):
            return root
        for end in ends:
            text[end] = ord(";")


def _flattened(nodes: Iterable[Node], *kinds: str) -> Iterator[Node]:
    """Replace the nodes of those kinds by their children, and leave comments out."""
    for node in nodes:
        if node.type in kinds:
            yield from _flattened(node.children, *kinds)
        elif node.type != "comment":
            yield node


def _exported(variables: dict[str, Variable]) -> dict[str, str]:
    """Return what a program would get. Bash exports no array."""
    return {
        name: held.values[0] if held.exported and not held.is_array else unknown(f"${name}, which may not be exported")
        for name, held in variables.items()
        if held.exported is not False and held.values
    }
