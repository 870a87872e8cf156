"""`sglang-ep record`"""

import io
import json
import os
import re
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from sglang_ep.balancing.deployment import Arguments, Deployment
from sglang_ep.balancing.windows import PHASES, PREFILL
from sglang_ep.check.released import CHECKPOINTS, CONFIGS
from sglang_ep.cli.client import Client, Fleet, one_by_one
from sglang_ep.cli.simulate import describe_load
from sglang_ep.cli.terminal import CommandError, Lines, Result, notes, progress
from sglang_ep.config import INCREMENTAL_ALGORITHMS, LOAD_ROUTE, EpConfig
from sglang_ep.formats.faults import naming
from sglang_ep.formats.load import BY_RANK_MODES, LOAD_KEY, PATTERN, SAMPLE_KEY, DumpError, Dumps, MissingDumpError
from sglang_ep.formats.trace import FIGURES, RecordedCosts, RecordedLaunch, Trace, checked
from sglang_ep.formats.writing import LOAD_SUFFIXES, check_output, write_load
from sglang_ep.simulator.inputs import Load

_FOLDER_VARIABLE = "SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR"
_POLL = 0.2


@dataclass(frozen=True)
class _Recorder:
    """The server's expert distribution recorder, as `/server_info` describes it.

    shared: EPLB reads the same counts, as in unpatched SGLang. stays_on: the server needs it, so do not stop it.
    sends_dump: it has our route for that. prefills: the prefill steps so far, if it counts those of all its ranks.
    """

    folder: Path
    mode: str
    ranks: int
    engines: int
    sends_dump: bool
    ring: int
    shared: bool
    stays_on: bool
    prefills: int | None

    @classmethod
    def of(cls, info: dict[str, Any], url: str) -> "_Recorder":
        # Starting a recording without a recorder would crash the server's schedulers.
        if not (mode := info.get("expert_distribution_recorder_mode")):
            raise CommandError(f"{url}: its recorder is off; restart it with --expert-distribution-recorder-mode stat")
        state = (info.get("internal_states") or [{}])[0]
        folder = state.get("expert_distribution_recorder_dir")
        eplb, by_rank = bool(info.get("enable_eplb")), mode in BY_RANK_MODES
        apart = eplb and folder is not None and info.get("eplb_algorithm") not in INCREMENTAL_ALGORITHMS
        engines = 1 if info.get("enable_dp_attention") else info.get("dp_size") or 1
        ring = info.get("expert_distribution_recorder_buffer_size") or -1
        return cls(
            folder=Path(folder or os.environ.get(_FOLDER_VARIABLE, "/tmp")),
            mode=mode,
            ranks=info.get("tp_size", 1),
            engines=engines,
            sends_dump="sglang_ep" in info,
            ring=-1 if by_rank or ring < 0 else max(ring, 1000 * apart),
            shared=eplb and folder is None,
            stays_on=not apart and (eplb or info.get("expert_balancedness_report_mode", "off") != "off"),
            prefills=state["balance"][PREFILL]["steps"] if "balance" in state and engines == 1 else None,
        )


def run(
    *,
    urls: Sequence[str],
    seconds: float,
    output: Path | None,
    dump_dir: Path | None,
    allow_reset: bool,
    api_key: str | None,
    admin_api_key: str | None,
) -> Result:
    output = output or Path("load.pt" if find_spec("torch") else "load.npz")
    check_output(output, LOAD_SUFFIXES)
    if dump_dir and not dump_dir.is_dir():
        raise CommandError(f"--dump-dir {dump_dir} is not a folder")
    fleet = Fleet(urls, api_key, admin_api_key)
    outputs = {url: output if fleet.alone else _named_for(output, url) for url in fleet.urls}
    if len(set(outputs.values())) < len(outputs):
        raise CommandError("two of the URLs are so alike that their files would have one name; record them apart")
    recorders = fleet.each(lambda client: _prepare(client, outputs[client.url], dump_dir, allow_reset))
    fleet.each(lambda client: client.post("/start_expert_distribution_record"))
    try:
        _wait(seconds)
    finally:
        fleet.each(lambda client: recorders[client.url].stays_on or client.post("/stop_expert_distribution_record"))

    # Servers may dump to one folder, where only the time tells their files apart.
    one_at_a_time = threading.Lock()

    def save(client: Client) -> Result:
        with one_at_a_time:
            return _save(client, recorders[client.url], outputs[client.url], dump_dir) | {"seconds": seconds}

    with progress("Dumping"):
        return fleet.result(fleet.each(save))


def _named_for(output: Path, url: str) -> Path:
    return output.with_stem(f"{output.stem}.{re.sub(r'[^A-Za-z0-9.-]+', '_', url.partition('://')[2])}")


def _prepare(client: Client, output: Path, dump_dir: Path | None, allow_reset: bool) -> _Recorder:
    check_output(output, LOAD_SUFFIXES)
    recorder = _Recorder.of(client.server_info(), client.url)
    if recorder.shared and not allow_reset:
        raise CommandError(
            f"{client.url}: it runs SGLang's own recorder, where recording discards the counts that EPLB has gathered. "
            "Give --allow-reset, which shortens one rebalance's window, or launch with --eplb-algorithm incremental"
        )
    if (dump_dir or not recorder.sends_dump) and not find_spec("torch"):
        raise CommandError(
            "the server's dump is a .pt file, which needs PyTorch: `pip install torch`. A server that is launched with "
            "one of our flags, such as --enable-expert-distribution-metrics, sends it over HTTP instead"
        )
    return recorder


def _launch(info: dict[str, Any]) -> RecordedLaunch:
    """SGLang does not send its model's config, so that is known only for a released checkpoint or one on this host."""
    path, ranks, phase = Path(info["model_path"]), info.get("ep_size") or 1, info.get("disaggregation_mode")
    config = CONFIGS.get(CHECKPOINTS.get(path.name.lower(), ""))
    if os.access(file := path / "config.json", os.R_OK):
        with naming(file):
            config = json.loads(file.read_bytes())
    arguments = Arguments(ranks, nnodes=info.get("nnodes") or 1, pp_size=info.get("pp_size") or 1)
    nodes, on_cpu = Deployment.of(arguments, EpConfig()).nodes, info.get("device") == "cpu"
    return RecordedLaunch(path.name, config, phase if phase in PHASES else None, on_cpu, ranks, nodes)


def _costs(info: dict[str, Any]) -> RecordedCosts | None:
    status = info.get("sglang_ep", {})
    if not (costs := status.get("costs")):
        return None
    if not any(figures := [costs[name] for name in FIGURES]) and set(costs["slowness"]) == {1}:
        return None
    return RecordedCosts(np.array(figures, np.float64), np.array(costs["slowness"], np.float64), status["nodes"])


def _save(client: Client, recorder: _Recorder, output: Path, dump_dir: Path | None) -> Result:
    over_http = recorder.sends_dump and not dump_dir
    dumps = None if over_http else Dumps(dump_dir or recorder.folder, recorder.mode, recorder.ranks, recorder.engines)
    trace, files = _read(client, recorder, dumps) if dumps else _fetch(client)
    info = client.server_info()
    launch, prefills = _launch(info), _Recorder.of(info, client.url).prefills
    # A full ring has lost steps of either phase.
    if prefills is not None and recorder.prefills is not None and len(trace.steps) != recorder.ring:
        launch = launch._replace(prefills=prefills - recorder.prefills)
    write_load(output, trace.counts, trace.sample, costs := _costs(info), launch)
    left = dumps.tidy(files) if dumps else files
    remarks = [f"The server's own dump stays in {', '.join(map(str, left))}."] if left else []
    if trace.sample is not None:
        remarks.append(
            f"It has a sample of {len(trace.sample):,} tokens' routes in each layer. Routes can give away words of "
            "the prompts, so only you can read the file."
        )
    else:
        remarks.append(
            "It has no sample of tokens, so the token transfers between ranks will be a guess. A server sends one "
            "under balanced or moonep, if it has an --admin-api-key."
        )
    if not launch.config:
        remarks.append(f"The config.json of {launch.model} is not on this host. Give it to `simulate` with --model.")
    if costs:
        remarks.append("It has the costs that the server has measured, which `simulate` and `report` use.")
    if len(trace.steps) == recorder.ring:
        remarks.append(
            f"The recorder's ring is full, so these are the last {recorder.ring} steps, in an order that may wrap. "
            "Record for less time, or raise --expert-distribution-recorder-buffer-size."
        )
    if recorder.shared:
        remarks.append("EPLB's counts were reset, and its recorder is still on. Steps before a rebalance are missing.")
    return {"load": Load(output, trace).summary(), "url": client.url, "notes": remarks}


def _wait(seconds: float) -> None:
    with progress(f"Recording for {seconds:g} s", seconds) as advance:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, _POLL))
            advance(_POLL)


def _fetch(client: Client) -> tuple[Trace, list[Path]]:
    content = client.post(LOAD_ROUTE)
    with naming(client.url), np.load(io.BytesIO(content)) as sent:
        trace = checked(Trace(sent[LOAD_KEY], numbered=True, sample=sent.get(SAMPLE_KEY)))
        return trace, list(map(Path, sent["files"].tolist()))


def _read(client: Client, recorder: _Recorder, dumps: Dumps) -> tuple[Trace, list[Path]]:
    client.post("/dump_expert_distribution_record")
    try:
        return dumps.read()
    except MissingDumpError as error:
        raise CommandError(
            f"{client.url}: {error}. It is the newest {PATTERN} in the server's {_FOLDER_VARIABLE} "
            f"({recorder.folder}): copy it here, and use it as it is. "
            "Next time, record on that host, or give a shared folder with --dump-dir"
        ) from None
    except DumpError as error:
        raise CommandError(f"{client.url}: {error}") from None


def describe(result: Result) -> Lines:
    return one_by_one(result, _describe)


def _describe(result: Result) -> Lines:
    yield from notes(result)
    yield f"Wrote {describe_load(result['load'])}"
