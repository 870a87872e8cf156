"""Have SGLang resolve launches as it would on GPUs, in a process of its own.

This host has neither a launch's weights, its files nor its network, so the flags that name those are replaced.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, Protocol

from sglang_ep.check.command import MODEL_FLAGS, Command, Flag
from sglang_ep.check.released import CHECKPOINTS, CONFIGS
from sglang_ep.check.shell import UNKNOWN, require_known
from sglang_ep.simulator.errors import InputError
from sglang_ep.simulator.hardware import CONFIG, QUANTISATION, read_model_files

# These name the server's own addresses, keys, devices and files. No code of a checkpoint's is run here, either.
# fmt: off
_LEFT_OUT = (
    *MODEL_FLAGS, "--host", "--port", "--dist-init-addr", "--nccl-init-addr", "--nccl-port", "--node-rank", "--api-key",
    "--admin-api-key", "--ssl-keyfile", "--ssl-certfile", "--ssl-ca-certs", "--ssl-keyfile-password",
    "--disaggregation-ib-device", "--disaggregation-bootstrap-port", "--tokenizer-path", "--chat-template",
    "--served-model-name", "--download-dir", "--revision", "--trust-remote-code", "--eplb-save-placement",
    "--watermark-config",
)
# fmt: on
_DRAFT_FLAGS = ("--speculative-draft-model-path", "--speculative-draft-model")


class Resolve(Protocol):
    def __call__(self, *launches: dict[str, Any]) -> list[dict[str, Any]]:
        """Each launch has `argv`, and may have `env`. `on_gpus.resolve` says what is returned for it."""


@contextmanager
def resolver(gpu: str, variables: Mapping[str, str], module: str = f"{__package__}.on_gpus") -> Iterator[Resolve]:
    """Start the process, which imports SGLang while the caller goes on.

    variables: are set from the start, since SGLang reads some as it is imported.
    """
    # A real GPU is left alone, and nothing is fetched.
    environment = os.environ | dict(variables) | {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command, pipe = [sys.executable, "-m", module, gpu], subprocess.PIPE
    with (
        TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, env=environment, bufsize=0) as process,
    ):

        def resolve(*launches: dict[str, Any]) -> list[dict[str, Any]]:
            assert process.stdin
            assert process.stdout
            with suppress(BrokenPipeError):
                process.stdin.write(json.dumps(launches).encode() + b"\n")
            if not (reply := process.stdout.readline()):
                log.seek(0)
                last = log.read().strip().rpartition("\n")[2]
                raise InputError(f"SGLang could not be run here, which `sglang-ep doctor` may explain: {last}")
            return json.loads(reply)

        try:
            yield resolve
        finally:
            process.kill()


def write_config(command: Command, model: str | None, folder: Path) -> list[str]:
    """Put the model's config in the folder. model: as `--model`. Returns a note, if it is not the launch's own."""
    if not (given := model or command.value(*MODEL_FLAGS)):
        raise InputError("the command has no --model-path: add it, or give --model")
    name, notes = given.lower() if model else CHECKPOINTS.get(Path(given).name.lower()), []
    if Path(given).exists():
        files = read_model_files(Path(given))
    elif name in CONFIGS:
        files = {CONFIG: CONFIGS[name]}
        notes = [] if model else [f"{given} is not on this host, so it is taken to be {name} as released (--model)."]
    else:
        require_known(given, "the model's path, for which --model can stand")
        files = read_model_files(_download(given, command.value("--revision")))
    files[CONFIG] = {key: value for key, value in files[CONFIG].items() if key != "auto_map"}
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    return notes


def _download(name: str, revision: str | None) -> Path:
    # It comes with SGLang.
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=[CONFIG, QUANTISATION]))
    except (errors.HFValidationError, errors.HfHubHTTPError, OSError):
        raise InputError(
            f"{name} is not on this host, and its config cannot be had from Hugging Face: "
            f"give --model, with that config.json or one of {', '.join(CONFIGS)}"
        ) from None


def lacks_location(command: Command) -> bool:
    """Whether `--init-expert-location` names a file that is not here."""
    given = command.value("--init-expert-location") or ""
    return given.endswith((".json", ".pt")) and not Path(given).exists()


def request_for(command: Command, folder: Path) -> dict[str, Any]:
    """Return what `Resolve` takes. folder: from `write_config`."""
    argv = ["--model-path", str(folder), "--skip-tokenizer-init", "--random-seed", "0"]
    if command.value("--nnodes") not in (None, "1"):
        argv += ["--dist-init-addr", "127.0.0.1:5757"]
    for flag in command.flags:
        name, values = flag.name, _known_values(flag)
        if name in _LEFT_OUT or (name == "--init-expert-location" and lacks_location(command)):
            continue
        if name in _DRAFT_FLAGS and not any(Path(value).exists() for value in values):
            values = [str(folder)]
        # SGLang's parser takes no further value after `--flag=value`.
        joined = flag.words and flag.words[0].text != name
        argv += [f"{name}={values[0]}", *values[1:]] if joined else [name, *values]
    return {"argv": argv}


def _known_values(flag: Flag) -> list[str]:
    """Refuse a value that is not certain, unless SGLang will not see it, or it is a part of a file's path."""
    name, values = flag.name, list(flag.values)
    require_known(name, "a flag's name")
    unseen = int(name in _LEFT_OUT and name != "--trust-remote-code")
    for index, value in enumerate(values[unseen:], unseen):
        if name not in _LEFT_OUT and re.fullmatch(r"[\w.:-]*/[\w./-]*", path := UNKNOWN.sub("unknown", value)):
            values[index] = path
        require_known(values[index], f"what follows {name}")
    if name in _LEFT_OUT and not values and unseen:
        raise InputError(f"{name} has no value. If a variable stood there, it is empty, or your shell has no such")
    if name in _LEFT_OUT and len(values) > unseen:
        raise InputError(f"{name} is followed by more words than it takes: a flag may lack its hyphens")
    return values
