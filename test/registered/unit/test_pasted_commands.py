"""A launch command as people paste it, and its edit."""

import pytest
import yaml

from sglang_ep.check import this_host
from sglang_ep.check.command import Command, as_line
from support.command import refusal

FLAGS = [("--model-path", ["m"]), ("--tp", ["8"]), ("--ep-dispatch-algorithm", ["dynamic"])]
PLAIN = "--model-path m --tp 8 --ep-dispatch-algorithm dynamic"
CHANGES = {"--ep-dispatch-algorithm": "balanced", "--enable-eplb": True, "--ep-num-redundant-experts": "8"}
FORMS = {
    "flags alone": f"SGLANG_X=1 {PLAIN}",
    "one line": f"SGLANG_X=1 python3 -m sglang.launch_server {PLAIN}",
    "serve": "env SGLANG_X=1 /opt/bin/sglang serve m --tp=8 --ep-dispatch-algorithm=dynamic",
    "script": (
        "#!/bin/bash\nset -e\nexport SGLANG_X=1  # why's that\nTP=8\nnohup python -m sglang.launch_server \\\n"
        '    --model-path "m" \\\n    --tp ${TP} \\ \n    --ep-dispatch-algorithm dynamic > "$LOG" 2>&1 &\necho done'
    ),
    "from Windows": f"SGLANG_X=1 \\\r\n python -m sglang.launch_server \\\r\n  {PLAIN}\r\n",
    "no backslash": "SGLANG_X=1 sglang serve\n --model-path m\n --tp ${NOT_SET:-8}\n --ep-dispatch-algorithm dynamic",
    "docker": f'docker run --gpus all -e SGLANG_X=1 image bash -c "python -m sglang.launch_server {PLAIN}" | tee log',
    "in a variable": 'SGLANG_X=1; ARGS="--model-path m --tp 8"; sglang serve $ARGS --ep-dispatch-algorithm dynamic',
    "container": (
        "- name: sglang\n  command: [python3, -m, sglang.launch_server]\n  args:\n    - --model-path=m\n    - --tp\n"
        '    - "8"  # ranks\n    - --ep-dispatch-algorithm\n    - dynamic\n  env:\n    - {name: SGLANG_X, value: "1"}\n'
    ),
    "flow list": (
        '{"args": ["--model-path", "m", "--tp", "$(TP)", "--ep-dispatch-algorithm", "dynamic"], '
        '"env": [{"name": "SGLANG_X", "value": "1"}, {"name": "TP", "value": "8"}]}'
    ),
    "script in a manifest": (
        "command: [sh, -c]\nargs:\n  - |\n    export SGLANG_X=1\n    exec python -m sglang.launch_server \\\n"
        f"      {PLAIN}\nimage: sglang\n"
    ),
}


def flags_of(command):
    return [flag[:2] for flag in command.flags]


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_flags_and_takes_an_edit(form):
    command = Command(FORMS[form])
    assert (flags_of(command), command.variables["SGLANG_X"]) == (FLAGS, "1")
    edited = command.edited(CHANGES)
    added = [("--ep-dispatch-algorithm", ["balanced"]), ("--enable-eplb", []), ("--ep-num-redundant-experts", ["8"])]
    assert flags_of(edited) == FLAGS[:2] + added
    assert edited.edited(CHANGES).text == edited.text
    assert flags_of(edited.edited(dict.fromkeys(CHANGES))) == FLAGS[:2]


def test_all_else_stays_as_it_was_written():
    edited = Command(FORMS["script"]).edited(CHANGES).text
    assert edited == FORMS["script"].replace("dynamic", "balanced \\\n    --enable-eplb --ep-num-redundant-experts 8")
    for form in ("container", "flow list", "script in a manifest"):
        content = yaml.safe_load(Command(FORMS[form]).edited(CHANGES).text)
        arguments = (content[0] if form == "container" else content)["args"]
        assert all(isinstance(each, str) for each in arguments)
        assert "--enable-eplb" in arguments[-2 if len(arguments) > 1 else 0]


def test_a_users_text_stays_text():
    words = ["SGLANG_X=a b", "--model-path", "m; rm x", "--deepep-config", '{"a": 1}', "--node-rank", "$NODE"]
    command = Command(as_line(words))
    assert flags_of(command) == [(name, [value]) for name, value in zip(words[1::2], words[2::2], strict=True)]
    assert command.text == """SGLANG_X='a b' --model-path 'm; rm x' --deepep-config '{"a": 1}' --node-rank $NODE"""


def test_a_config_file_is_read_and_overridden(tmp_path):
    (file := tmp_path / "launch.yaml").write_text(
        "model-path: m\ntp: 8\nep-dispatch-algorithm: dynamic\nlog-requests: no"
    )
    command = Command(f"sglang serve --config {file}")
    assert flags_of(command) == FLAGS
    assert command.edited(CHANGES).value("--ep-dispatch-algorithm") == "balanced"


def test_no_key_address_or_file_of_the_servers_reaches_the_resolver(tmp_path):
    own = "--api-key k --host $HOST --node-rank $(RANK) --init-expert-location /no/live.json --trust-remote-code"
    argv = this_host.request_for(Command(f"{PLAIN} {own}"), tmp_path)["argv"]
    assert argv[-4:] == PLAIN.split()[2:]
    assert not set(argv) & {"m", *own.split()}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("ls -l", "holds no launch"),
        (f"sglang serve {PLAIN} &\nsglang serve {PLAIN}", "holds 2 launches"),
        ("sglang serve --model-path 'm", "a quote is not closed"),
        ("--tp 8", "no --model-path"),
        ("--model-path /no/such/folder", "give --model"),
        ("--model-path DeepSeek-V3 --tp $NOT_SET", "$NOT_SET after --tp has no value here"),
        ("--model-path DeepSeek-V3 --node-rank --tp 8", "--node-rank has no value"),
        ("--config /no/such.yaml", "/no/such.yaml"),
    ],
)
def test_what_cannot_be_checked_is_said_at_once(text, cause):
    assert cause in refusal("check", "--", text)
