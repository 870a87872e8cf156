"""Find and read the files that SGLang's recorder writes for one dump."""

import time
from contextlib import suppress
from pathlib import Path

from sglang_ep.formats.faults import FileError, naming
from sglang_ep.formats.load import read_rank_files, read_trace
from sglang_ep.formats.trace import Trace

PATTERN = "expert_distribution_recorder_*.pt"
BY_RANK_MODES = ("per_pass", "per_token")
# The reply to a dump waits for one rank only, and a shared file system lags.
_WAIT_SECONDS = 10.0
_POLL = 0.2


class DumpError(Exception):
    """The message is the cause, as a sentence about the server."""


class MissingDumpError(DumpError):
    """The files are not all in the folder."""


class Dumps:
    """Make this before the dump is asked for."""

    def __init__(self, folder: Path, mode: str, ranks: int, engines: int) -> None:
        """mode: the recorder's. ranks: in each engine."""
        self._folder, self._by_rank, self._earlier = folder, mode in BY_RANK_MODES, set(folder.glob(PATTERN))
        self._files = engines * (ranks if self._by_rank else 1)

    def read(self) -> tuple[Trace, list[Path]]:
        dumps = self._wait()
        if len(dumps) < self._files:
            raise MissingDumpError(f"its dump is not {'all ' * bool(dumps)}in {self._folder} on this host")
        if len(dumps) > (self._files if self._by_rank else 1):
            raise DumpError(f"several engines dumped, and each file is a load of its own: {', '.join(map(str, dumps))}")
        try:
            with naming(self._folder):
                return read_rank_files(dumps) if self._by_rank else read_trace(dumps[0]), dumps
        except FileError as error:
            raise DumpError(f"no load was recorded. {error}") from None

    def tidy(self, dumps: list[Path]) -> list[Path]:
        """Delete those that have been read, unless they hold more than their counts. Returns those that stay."""
        for dump in () if self._by_rank else dumps:
            # Another user's stay, and the caller says so.
            with suppress(OSError):
                dump.unlink()
        return [dump for dump in dumps if dump.exists()]

    def _wait(self) -> list[Path]:
        deadline, sizes = time.monotonic() + _WAIT_SECONDS, None
        while True:
            dumps = sorted(set(self._folder.glob(PATTERN)) - self._earlier)
            sizes, last = [dump.stat().st_size for dump in dumps], sizes
            growing = bool(dumps) and sizes != last
            if not growing and (len(dumps) >= self._files or time.monotonic() > deadline):
                return dumps
            time.sleep(_POLL)
