"""`sglang-ep record`"""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sglang_ep.cli.client import Client
from sglang_ep.cli.inputs import Load, describe_load
from sglang_ep.cli.terminal import CommandError, Lines, Result, notes, progress
from sglang_ep.config import INCREMENTAL_ALGORITHMS
from sglang_ep.traces.containers import import_torch
from sglang_ep.traces.faults import FileError, naming
from sglang_ep.traces.load import read_rank_files, read_trace
from sglang_ep.traces.trace import Trace
from sglang_ep.traces.writing import LOAD_SUFFIXES, check_output, write_load

_DUMPS = "expert_distribution_recorder_*.pt"
_FOLDER_VARIABLE = "SGLANG_EXPERT_DISTRIBUTION_RECORDER_DIR"
# The reply to a dump waits for one rank only, and a shared file system lags.
_WAIT_FOR_FILES = 10.0
_POLL = 0.2


@dataclass(frozen=True)
class _Recorder:
    """The server's expert distribution recorder, as `/server_info` describes it.

    shared: EPLB reads the same counts, as in unpatched SGLang. stays_on: the server needs it, so do not stop it.
    """

    folder: Path
    by_rank: bool
    files: int
    ring: int
    shared: bool
    stays_on: bool

    @classmethod
    def of(cls, info: dict[str, Any], url: str) -> "_Recorder":
        # Starting a recording without a recorder would crash the server's schedulers.
        if not (mode := info.get("expert_distribution_recorder_mode")):
            raise CommandError(f"{url}: its recorder is off; restart it with --expert-distribution-recorder-mode stat")
        folder = (info.get("internal_states") or [{}])[0].get("expert_distribution_recorder_dir")
        eplb, by_rank = bool(info.get("enable_eplb")), mode in ("per_pass", "per_token")
        apart = eplb and folder is not None and info.get("eplb_algorithm") not in INCREMENTAL_ALGORITHMS
        engines = 1 if info.get("enable_dp_attention") else info.get("dp_size") or 1
        ring = info.get("expert_distribution_recorder_buffer_size") or -1
        return cls(
            folder=Path(folder or os.environ.get(_FOLDER_VARIABLE, "/tmp")),
            by_rank=by_rank,
            files=engines * (info.get("tp_size", 1) if by_rank else 1),
            ring=-1 if by_rank or ring < 0 else max(ring, 1000 * apart),
            shared=eplb and folder is None,
            stays_on=not apart and (eplb or info.get("expert_balancedness_report_mode", "off") != "off"),
        )


def run(
    *, url: str, seconds: float, output: Path, dump_dir: Path | None, allow_reset: bool, api_key: str | None
) -> Result:
    check_output(output, LOAD_SUFFIXES)
    client = Client(url, api_key)
    recorder = _Recorder.of(client.server_info(), client.url)
    if recorder.shared and not allow_reset:
        raise CommandError(
            f"{client.url}: it runs SGLang's own recorder, where recording discards the counts that EPLB has gathered. "
            "Give --allow-reset, which shortens one rebalance's window, or launch with --eplb-algorithm incremental"
        )
    if dump_dir and not dump_dir.is_dir():
        raise CommandError(f"--dump-dir {dump_dir} is not a folder")
    try:
        import_torch()
    except ValueError:
        raise CommandError("the server's dump is a .pt file, which needs PyTorch: `pip install torch`") from None

    folder = dump_dir or recorder.folder
    client.post("/start_expert_distribution_record")
    try:
        _wait(seconds)
    finally:
        if not recorder.stays_on:
            client.post("/stop_expert_distribution_record")
    with progress("Dumping"):
        earlier = set(folder.glob(_DUMPS))
        client.post("/dump_expert_distribution_record")
        trace, dumps = _collect(client.url, recorder, folder, earlier)
        write_load(output, trace.counts)

    remarks = [f"The server's own dump stays in {', '.join(map(str, dumps))}."]
    if len(trace.steps) == recorder.ring:
        remarks.append(
            f"The recorder's ring is full, so these are the last {recorder.ring} steps, in an order that may wrap. "
            "Record for less time, or raise --expert-distribution-recorder-buffer-size."
        )
    if recorder.shared:
        remarks.append("EPLB's counts were reset, and its recorder is still on. Steps before a rebalance are missing.")
    return {"load": Load(output, trace).summary(), "url": client.url, "seconds": seconds, "notes": remarks}


def _wait(seconds: float) -> None:
    with progress(f"Recording for {seconds:g} s", seconds) as advance:
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            time.sleep(min(left, _POLL))
            advance(_POLL)


def _collect(url: str, recorder: _Recorder, folder: Path, earlier: set[Path]) -> tuple[Trace, list[Path]]:
    deadline, sizes = time.monotonic() + _WAIT_FOR_FILES, None
    while True:
        dumps = sorted(set(folder.glob(_DUMPS)) - earlier)
        sizes, last = [dump.stat().st_size for dump in dumps], sizes
        growing = bool(dumps) and sizes != last
        if not growing and (len(dumps) >= recorder.files or time.monotonic() > deadline):
            break
        time.sleep(_POLL)
    if len(dumps) < recorder.files:
        raise CommandError(
            f"{url}: its dump is not {'all ' * bool(dumps)}in {folder} on this host. It is the newest {_DUMPS} "
            f"in the server's {_FOLDER_VARIABLE} ({recorder.folder}): copy it here, and use it as it is. "
            "Next time, record on that host, or give a shared folder with --dump-dir"
        )
    if len(dumps) > (recorder.files if recorder.by_rank else 1):
        raise CommandError(
            f"{url}: several engines dumped, and each file is a load of its own: {', '.join(map(str, dumps))}"
        )
    try:
        with naming(folder):
            return read_rank_files(dumps) if recorder.by_rank else read_trace(dumps[0]), dumps
    except FileError as error:
        raise CommandError(f"{url}: no load was recorded. {error}") from None


def describe(result: Result) -> Lines:
    yield from notes(result)
    yield f"Wrote {describe_load(result['load'])}"
