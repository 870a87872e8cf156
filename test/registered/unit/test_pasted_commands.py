"""A launch command as people paste it, and its edit: against what bash and the YAML library make of the same text."""

import json
import os
import random
import shlex
import subprocess
from pathlib import Path

import pytest
import yaml

from sglang_ep.check.command import Command, as_line, launch_of
from sglang_ep.check.resolver import request_for
from sglang_ep.check.shell import OTHERS, UNKNOWN
from sglang_ep.simulator.errors import InputError
from support.command import refusal

INPUTS = Path(__file__).parents[2] / "inputs" / "launches"
LAUNCH = "python -m sglang.launch_server"
FLAGS = [("--model-path", ["m"]), ("--tp", ["8"]), ("--ep-dispatch-algorithm", ["dynamic"])]
PLAIN = "--model-path m --tp 8 --ep-dispatch-algorithm dynamic"
CHANGES = {"--ep-dispatch-algorithm": "balanced", "--enable-eplb": True, "--ep-num-redundant-experts": "8"}
FORMS = {
    "flags alone": f"SGLANG_X=1 {PLAIN}",
    "flags on lines": "SGLANG_X=1 --model-path m\n --tp ${NOT_SET:-8}\n --ep-dispatch-algorithm dynamic",
    "one line": f"SGLANG_X=1 python3 -m sglang.launch_server {PLAIN}",
    "from a page": f"```bash\n$ SGLANG_X=1 {LAUNCH} {PLAIN}\n```\n",
    "serve": "env SGLANG_X=1 /opt/bin/sglang serve m --tp=8 --ep-dispatch-algorithm=dynamic",
    "script": (
        "#!/bin/bash\nset -e\nsource venv/bin/activate\nexport SGLANG_X=1  # why's thät\nTP=8\n"
        f'pkill -f sglang.launch_server\nnohup {LAUNCH} \\\n\t--model-path "m" \\\n\t--tp ${{TP}} \\\n'
        '\t--ep-dispatch-algorithm dynamic > "$LOG" 2>&1 &\necho done\n'
    ),
    "function": f"f() {{\n local own=(--model-path m)\n SGLANG_X=1 {LAUNCH} ${{own[@]}} {PLAIN[15:]}\n}}\nf",
    "branches": (
        "A=8 B=1\nif false; then if true; then A=2 B=2\nelse A=4; fi; fi\n"
        f"SGLANG_X=$B {LAUNCH} {PLAIN.replace('8', '$A')}"
    ),
    "from Windows": f"SGLANG_X=1 \\\r\n {LAUNCH} \\\r\n  {PLAIN}\r\n",
    "docker": f'docker run --gpus all -e SGLANG_X=1 image bash -c "{LAUNCH} {PLAIN}" | tee log',
    "in a variable": 'export SGLANG_X=1; A="--model-path m --tp 8"; sglang serve $A --ep-dispatch-algorithm dynamic',
    "container": (
        "- name: sglang\n  command: [python3, -m, sglang.launch_server]\n  args:\n    - --model-path=m\n    - --tp\n"
        '    - "8"  # ranks\n    - --ep-dispatch-algorithm\n    - dynamic  # ours\n'
        '  env:\n    - {name: SGLANG_X, value: "1"}\n'
    ),
    "flow list": (
        '{"args": ["--model-path", "m", "--tp", "$(TP)", "--ep-dispatch-algorithm", "dynamic"], '
        '"env": [{"name": "SGLANG_X", "value": "1"}, {"name": "TP", "value": "8"}]}'
    ),
    "script in a manifest": (
        f"command: [sh, -c]\nargs:\n  - |\n    export SGLANG_X=1\n    exec {LAUNCH} \\\n      {PLAIN}\nimage: sglang\n"
    ),
    "compose": (
        f"services:\n  sglang:\n    environment: [SGLANG_X=1]\n    entrypoint: {LAUNCH}\n"
        "    command: >\n      --model-path 'm' --tp ${NOT_SET:-8}\n      --ep-dispatch-algorithm dynamic\n"
    ),
    "merged": (
        "x: &base {entrypoint: [sglang, serve], environment: {SGLANG_X: 1}}\n"
        f"services:\n  sglang:\n    <<: *base\n    command: {PLAIN}\n"
    ),
}


def flags_of(command):
    return [flag[:2] for flag in command.flags]


def words_of(command):
    return [word.text for flag in command.flags for word in flag.words]


def last_values(words):
    """As SGLang's parser reads them."""
    flags = {}
    for word in words:
        if word.startswith("--"):
            name, joined, value = word.partition("=")
            flags[name] = values = [value] if joined else []
        elif flags:
            values.append(word)
    return flags


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_flags_and_takes_an_edit(form):
    command = Command(FORMS[form])
    assert (flags_of(command), command.variables["SGLANG_X"]) == (FLAGS, "1")
    edited = command.edited(CHANGES)
    added = [("--ep-dispatch-algorithm", ["balanced"]), ("--enable-eplb", []), ("--ep-num-redundant-experts", ["8"])]
    assert flags_of(edited) == FLAGS[:2] + added
    assert edited.edited(CHANGES).text == edited.text
    undone = edited.edited(dict.fromkeys(CHANGES) | {"--ep-dispatch-algorithm": "dynamic"})
    assert undone.text == FORMS[form]
    assert flags_of(edited.edited(dict.fromkeys(CHANGES))) == FLAGS[:2]


def test_added_flags_follow_the_style_of_the_others():
    def edited(form):
        return Command(FORMS[form]).edited(CHANGES).text

    more = "--enable-eplb --ep-num-redundant-experts 8"
    assert edited("script") == FORMS["script"].replace("dynamic", f"balanced \\\n\t{more}")
    assert edited("from Windows") == FORMS["from Windows"].replace("dynamic", f"balanced \\\r\n  {more}")
    assert "- balanced  # ours\n    - --enable-eplb\n    - --ep-num-redundant-experts=8\n" in edited("container")
    assert json.loads(edited("flow list"))["args"][-2:] == ["--enable-eplb", "--ep-num-redundant-experts=8"]


def test_a_flag_that_cannot_be_taken_out_of_the_text_gives_no_edit():
    assert Command(f'A="--enable-waterfill --tp 8"; {LAUNCH} $A').edited({"--enable-waterfill": None}) is None


def test_words_are_taken_exactly_as_they_are(monkeypatch):
    monkeypatch.setenv("NODE", "1")
    words = ["SGLANG_X=a b", "--model-path", "m; rm x", "--deepep-config", '{"a": 1}', "--x", "$NODE", "--y", "~/*'\t"]
    command = Command(as_line(words))
    assert (words_of(command), command.variables) == (words[1:], {"SGLANG_X": "a b"})
    assert shlex.split(command.text) == words


def test_a_servers_flags_are_read_from_what_it_says_and_its_keys_are_left_out():
    words = ["--model-path", "/m", "--tp=8", "--cuda-graph-bs-decode", "1", "2", "--enable-eplb"]
    words += ["--served-model-name", "a b", "--json-model-override-args", '{"a": 1}', "--base-gpu-id", "-1"]
    line = " ".join([*words, "--api-key", "made up", "--admin-api-key=<redacted>"])
    text = launch_of({"launch_command": line, "served_model_name": "a b", "enable_eplb": True, "api_key": "made up"})
    assert dict(flags_of(Command(text))[:-2]) == last_values(words)
    assert text.endswith('--api-key "$SGLANG_API_KEY" \\\n  --admin-api-key "$SGLANG_ADMIN_API_KEY"')
    with pytest.raises(InputError, match="does not say which flags"):
        launch_of({"launch_command": "Engine(model_path='m')"})


def test_a_config_file_is_read_and_overridden(tmp_path):
    (file := tmp_path / "launch.yaml").write_text(
        "model-path: m\ntp: 8\nep-dispatch-algorithm: dynamic\nlog-requests: no"
    )
    command = Command(f"sglang serve --config {file}")
    assert flags_of(command) == FLAGS
    assert command.edited(CHANGES).value("--ep-dispatch-algorithm") == "balanced"


def test_no_key_address_or_file_of_the_servers_reaches_the_resolver(tmp_path):
    own = "--api-key k --host $HOST --node-rank $(RANK) --init-expert-location /no/live.json --trust-remote-code"
    argv = request_for(Command(f"{PLAIN} {own}"), tmp_path)["argv"]
    assert argv[-4:] == PLAIN.split()[2:]
    assert not set(argv) & {"m", *own.split()}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ls -l", "holds no launch"),
        (f"sglang serve {PLAIN} &\nsglang serve {PLAIN}", "holds 2 launches"),
        (f"sglang serve {PLAIN} --nnodes 2 &\nsglang serve {PLAIN} --nnodes 2 --ep 8", "holds 2 launches"),
        ("sglang serve --model-path 'm", "a quote or a bracket"),
        ("--tp 8", "no --model-path"),
        ("--model-path /no/such/folder", "give --model"),
        ("--model-path DeepSeek-V3 --node-rank --tp 8", "--node-rank has no value"),
        ("--model-path DeepSeek-V3 --host 0.0.0.0 tp 8", "--host is followed by more words"),
        ("--model-path DeepSeek-V3 --host 0.0.0.0\xa0--enable-eplb", "NO-BREAK SPACE"),
        ("--config /no/such.yaml", "/no/such.yaml"),
        ((INPUTS / "long_dash.sh").read_text(), "after --host, EM DASH"),
        ((INPUTS / "dynamo_worker.sh").read_text(), "before SGLang loads any plugin"),
        ("A=xxxxxxxx\n" + "A=$A$A\n" * 40 + f"{LAUNCH} {PLAIN}", "longer than the limit"),
    ],
)
def test_what_cannot_be_checked_is_said_at_once(text, cause):
    assert cause in refusal("check", "--", text)


@pytest.mark.parametrize(
    ("text", "construct"),
    [
        (f"{LAUNCH} {PLAIN} --tp $NOT_SET", "what follows --tp: it depends on $NOT_SET, which has no value here"),
        (f"{LAUNCH} {PLAIN} --host h $NOT_SET", "$NOT_SET"),
        (f"{LAUNCH} --model-path /models/$NOT_SET", "the model's path"),
        (f'{LAUNCH} {PLAIN} "$@"', "`$@` on line 1"),
        (f"{LAUNCH} {PLAIN} \\\n --tp $(nproc)", "`$(nproc)` on line 2"),
        (f"A=8\nif test -f x; then A=4; fi\n{LAUNCH} {PLAIN} --tp $A", "$A, which `if` on line 2 may set"),
        (f"source env.sh\n{LAUNCH} {PLAIN} --tp ${{A:-8}}", "`source` on line 1"),
        (f"{LAUNCH} {PLAIN}\n  --enable-eplb", "line 2, which begins with no command"),
        (f"{LAUNCH} {PLAIN} \\\n  # a comment \\\n  --enable-eplb", "line 3, which begins with no command"),
        (f"{LAUNCH} {PLAIN} \\ \n  --enable-eplb", "the blank beside a backslash on line 1"),
        (f"{LAUNCH} {PLAIN} --host <ip> --enable-eplb", "`<` or `>`"),
        (f"ssh node {LAUNCH} {PLAIN}", "the program on line 1"),
        (f"cat <<EOF\n{LAUNCH} {PLAIN}\nEOF\n", "here-document"),
        (f"f() {{ f; }}; f; {LAUNCH} {PLAIN}", "calls itself"),
        (f"docker run image sh -c '{LAUNCH} {PLAIN} --tp ${{A:-8}}'", "a variable of the container's"),
        ("command: [sglang, serve, m]\nargs:\n- --tp=8\n{{ if .x }}\n", "the YAML on line"),
        ("command: sglang serve m --host 'h --tp 8", "a quote is not closed"),
        ("command: [sglang, serve, m]\nargs:\n- --tp\n- a: b\n", "the item on line 4"),
    ],
)
def test_what_is_not_certain_is_named_with_the_two_ways_that_are(text, construct):
    line = refusal("check", "--", text)
    assert all(part in line for part in (construct, "`sglang-ep check URL`", "`sglang-ep check --`")), line


# The parts of the random scripts.
NAMES = ["A", "B", "SGLANG_X", "GIVEN"]
LITERALS = ["8", "x", "--tp", "--enable-eplb", "--a=1", "0.5", "a/b", "é", "a#b", "a:b", "=", "-1"]
QUOTED = ["''", '""', "'a  b'", '"--b 2"', "'$A'", '"\\$A"', "a\\ b", '"it\'s"', '"a\\b"', "'\t'", "a\\\nb", '"a\nb"']
EXPANDED = ["$N", '"$N"', "${N}", '" $N "', "${N:-4}", '"${N:-a b}"', "${N-a b}", "${N:+--c $N}", "${N:=5}", "$N.$N/c"]
EXPANDED += ['"${N[@]}"', "${N[@]}", '"${N[*]}"', '${N:-"a b"}', "${N:-$N}", "~/x", "$N\\\nx", '"--d=$N"']
UNCERTAIN = [
    "$(echo 3)",
    "`echo 3`",
    "$((1+2))",
    "$((N=3))",
    "{1,2}",
    "{1..3}",
    "*",
    "${#N}",
    "${N%x}",
    "$'a\\n'",
    "$1",
]
TESTS = ["true", "false", '[ "$N" = 8 ]', "[[ $N == x ]]", '[ -z "$N" ]', '[ -n "${N:-}" ]', "[ $N -gt 4 ]", "[ -d . ]"]
TESTS += ["! true", '[ "$N" != "$N" ]', "[[ $N == 8* ]]", "test -f x"]
SIMPLE = ["N=W", "N=W", "N+=W", "export N=W", "N=W N=W", "export N=W N=W", "N=(W W)", "N+=(W)", "export N", "unset N"]
SIMPLE += ['N="--e 1 $N"', "echo N=W", "N=W true", ": W", "declare -x N=W", "set -a", "N=", "true # N=W\ntrue"]
RARE = ["read N <<< 7", "((N++))", "eval 'N=6'", "N[1]=W", "IFS=x", "printf -v N 2", ". <(echo N=9)", "let N=2"]
RARE += ["declare -u N=W", "cat <<EOF\nN=1\nEOF\ntrue", "export 'N=3'", "N=W &\nwait", "cd /"]
COMPOUND = ["if T; then S; fi", "if T; then S; else S; fi", "if T\nthen S\nelif T; then S\nelse S\nfi", "T && S"]
COMPOUND += ["T || S", "T && S || S", "( S )", "{ S; }", "for N in 1 2; do S; S; done", "case $N in 8) S;; *) S;; esac"]
COMPOUND += [
    "f() { S; }; S; f",
    "g() { local N=W; S; }; g",
    "S | cat",
    "S && echo 2>&1 | cat",
    "while false; do S; done",
]
STARTS = [
    "L",
    "L",
    "N=W L",
    "exec L",
    "env N=W L",
    "L > /dev/null 2>&1",
    "L 0</dev/null | cat",
    "L # W",
    "T && N=W && L",
]
STARTS += ["h() { N=W; L; }; h", "if T; then N=W; L; fi", "for i in 1; do L; done", "bash -c Q", "eval Q"]


def random_script(rng):
    def pick(*weighted):
        return rng.choice(rng.choices(weighted[::2], weighted[1::2])[0])

    def word():
        return "".join(pick(LITERALS, 8, QUOTED, 2, EXPANDED, 6, UNCERTAIN, 0.3) for _ in range(rng.choice([1, 1, 2])))

    def launch():
        gaps = [" ", " ", "\t", " \\\n  ", " \\\n\t", "  ", " `# why` \\\n "] * 20 + [
            " \\ \n",
            "\n",
            " # \\\n",
            " \\\n\n",
            " >log ",
        ]
        own = rng.sample(["--ep-dispatch-algorithm dynamic", "--enable-waterfill", "--ep-num-redundant-experts=4"], 2)
        words = rng.sample([f"--v {word()}", f"--w {word()} {word()}", *own], 4)
        return LAUNCH + "".join(rng.choice(gaps) + fill(each) for each in words)

    def fill(form):
        makers = {"N": lambda: rng.choice(NAMES), "W": lambda: fill(word()), "T": lambda: fill(rng.choice(TESTS))}
        makers |= {"S": statement, "L": launch, "Q": lambda: shlex.quote(launch())}
        return "".join(makers[letter]() if letter in makers else letter for letter in form.replace("IFS", "\0"))

    def statement():
        return fill(pick(SIMPLE, 10, COMPOUND, 3, RARE, 0.5)).replace("\0", "IFS")

    first = [f"{name}={rng.choice(['8', 'x', QUOTED[3]])}" for name in NAMES[:3] if rng.random() < 0.9]
    return "\n".join([*first, *(statement() for _ in range(rng.randrange(5))), fill(rng.choice(STARTS))]) + "\n"


@pytest.fixture
def bash(tmp_path, monkeypatch):
    """Runs a script with a stand-in for `python`. Returns each launch's arguments, and its SGLANG_X."""
    (python := tmp_path / "python").write_text(
        '#!/bin/sh\nshift 2\nprintf "%s\\0" "${SGLANG_X-unset}" "$@" "end of launch" >> "$0.out"\n'
    )
    python.chmod(0o755)
    for name in NAMES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("GIVEN", "from outside")

    def run(script, **variables):
        (out := tmp_path / "python.out").write_text("")
        environment = os.environ | {"PATH": f"{tmp_path}:{os.defpath}"} | variables
        subprocess.run(
            ["bash", "-c", script], env=environment, cwd=tmp_path, capture_output=True, input=b"", timeout=60
        )
        launches = [each.split("\0")[:-1] for each in out.read_text().split("end of launch\0")[:-1]]
        return [(words, variable) for variable, *words in launches]

    return run


def certain(text):
    """Return the command, unless it is refused or any of its words is not certain."""
    try:
        command = Command(text)
    except InputError:
        return None
    return None if UNKNOWN.search("".join(words_of(command))) else command


EDIT = CHANGES | {"--enable-waterfill": None}


def after_edit(words):
    kept = {name: values for name, values in last_values(words).items() if name not in EDIT}
    return kept | {name: [value] if value is not True else [] for name, value in EDIT.items() if value}


def test_no_script_gives_other_flags_than_it_does_under_bash(bash):
    scripts, followed, edits = 600, 0, 0
    for index in range(scripts):
        script = random_script(random.Random(index))
        if not (command := certain(script)) or not (ran := bash(script)):
            continue
        followed += 1
        ((words, variable),) = ran
        assert words_of(command) == words, script
        if not UNKNOWN.search(ours := command.variables.get("SGLANG_X", command.variables.get(OTHERS, "unset"))):
            assert ours == variable, script
        if edited := command.edited(EDIT):
            edits += 1
            assert [(last_values(new), held) for new, held in bash(edited.text)] == [(after_edit(words), variable)], (
                script
            )
    # Refusing everything would pass too.
    assert followed > 0.4 * scripts
    assert edits > 0.9 * followed


def random_manifest(rng):
    """Return a container in one of YAML's styles."""
    values = ["8", "a b", "it's", '{"a": 1}', "é", "a: b", "#", "$(TP)", "$$(TP)", "x" * 60, "-", "a\\b"]
    flags = [[f"--v{index}", *rng.sample(values, rng.randrange(3))] for index in range(3)]
    flags += [["--model-path=m"], ["--enable-waterfill"], ["--ep-dispatch-algorithm", "dynamic"]]
    flags += [["--ep-num-redundant-experts", "4"]] * rng.randrange(2)
    words = [word for flag in rng.sample(flags, len(flags)) for word in flag]
    container = {"name": "sglang", "env": [{"name": "TP", "value": "16"}]}
    if rng.random() < 0.5:
        container |= {"command": LAUNCH.split(), "args": words}
    else:
        line = "".join(rng.choice([" ", " ", " \\\n  "]) + shlex.quote(word) for word in words)
        container |= {"command": ["bash", "-c"], "args": [rng.choice(["", "set -e\n\n"]) + LAUNCH + line + "\n"]}
    style = {"default_style": rng.choice([None, None, "'", '"', "|", ">"]), "width": rng.choice([30, 80, 1000])}
    style |= {"default_flow_style": rng.choice([False, False, None, True]), "allow_unicode": rng.random() < 0.5}
    return yaml.safe_dump({"spec": {"containers": [container]}}, indent=rng.choice([2, 4]), **style)


def test_no_manifest_gives_other_flags_than_it_does_under_yaml_and_bash(bash):
    def run(text):
        (container,) = yaml.safe_load(text)["spec"]["containers"]
        # As Kubernetes fills them in.
        words = ["$".join(part.replace("$(TP)", "16") for part in each.split("$$")) for each in container.pop("args")]
        ((words, _),) = bash(shlex.join(container["command"] + words))
        return words, container

    manifests, edits = 150, 0
    for index in range(manifests):
        # The library folds some scripts so that it reads other lines back, which are then refused.
        if not (command := certain(text := random_manifest(random.Random(index)))):
            continue
        words, rest = run(text)
        assert words_of(command) == words, text
        if edited := command.edited(EDIT):
            edits += 1
            new, new_rest = run(edited.text)
            assert (last_values(new), new_rest) == (after_edit(words), rest), text
    assert edits > 0.9 * manifests


@pytest.mark.parametrize("name", ["appended", "array_args", "branch", "echo_assigns", "last_backslash"])
def test_a_script_that_was_once_misread_gives_the_flags_that_bash_does(name, bash):
    text = (INPUTS / f"{name}.sh").read_text()
    assert [(words_of(Command(text)), "unset")] == bash(text)
