"""Make a launch's flags ones that resolve on this host, which has neither its weights, its files nor its network."""

import json
import re
from pathlib import Path
from typing import Any

from sglang_ep.check.command import MODEL_FLAGS, Command, Flag
from sglang_ep.check.released import CHECKPOINTS, CONFIGS
from sglang_ep.check.shell import UNKNOWN, require_known
from sglang_ep.formats.containers import read_content
from sglang_ep.formats.faults import naming
from sglang_ep.simulator.errors import InputError

_CONFIG, _QUANTISATION = "config.json", "hf_quant_config.json"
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


def write_config(command: Command, model: str | None, folder: Path) -> list[str]:
    """Put the model's config in the folder. model: as `--model`. Returns a note, if it is not the launch's own."""
    if not (given := model or command.value(*MODEL_FLAGS)):
        raise InputError("the command has no --model-path: add it, or give --model")
    name, notes = given.lower() if model else CHECKPOINTS.get(Path(given).name.lower()), []
    if Path(given).exists():
        config = Path(given, _CONFIG) if Path(given).is_dir() else Path(given)
        files = _read({_CONFIG: config, _QUANTISATION: config.with_name(_QUANTISATION)})
    elif name in CONFIGS:
        files = {_CONFIG: CONFIGS[name]}
        notes = [] if model else [f"{given} is not on this host, so it is taken to be {name} as released (--model)."]
    else:
        require_known(given, "the model's path, for which --model can stand")
        files = _read(_download(given, command.value("--revision")))
    files[_CONFIG] = {key: value for key, value in files[_CONFIG].items() if key != "auto_map"}
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    return notes


def _read(paths: dict[str, Path]) -> dict[str, Any]:
    files = {}
    for file, path in paths.items():
        with naming(path):
            if file == _CONFIG or path.exists():
                if not isinstance(content := read_content(path), dict):
                    raise ValueError(f"it is not a model's {file}")
                files[file] = content
    return files


def _download(name: str, revision: str | None) -> dict[str, Path]:
    # It comes with SGLang.
    from huggingface_hub import errors, snapshot_download

    try:
        folder = Path(snapshot_download(name, revision=revision, allow_patterns=[_CONFIG, _QUANTISATION]))
    except (errors.HFValidationError, errors.HfHubHTTPError, OSError):
        raise InputError(
            f"{name} is not on this host, and its config cannot be had from Hugging Face: "
            f"give --model, with that config.json or one of {', '.join(CONFIGS)}"
        ) from None
    return {file: folder / file for file in (_CONFIG, _QUANTISATION)}


def lacks_location(command: Command) -> bool:
    """Whether `--init-expert-location` names a file that is not here."""
    given = command.value("--init-expert-location") or ""
    return given.endswith((".json", ".pt")) and not Path(given).exists()


def request_for(command: Command, folder: Path) -> dict[str, Any]:
    """Return what `Resolver` takes. folder: from `write_config`."""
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
