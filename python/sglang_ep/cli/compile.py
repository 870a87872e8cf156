"""`sglang-ep compile`, and what the other commands do if they have to compile the planners first."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from operator import call

from numba.core import event

from sglang_ep.balancing.warm_up import GROUPS, NEEDED_LATE
from sglang_ep.cli.terminal import CommandError, Lines, Result, progress
from sglang_ep.jit import cache_folder
from sglang_ep.planning.dispatch.local_split import share_out

_HELPER = "from sglang_ep.balancing.warm_up import NEEDED_LATE\nfor warm_up in NEEDED_LATE[{}::{}]: warm_up()"


def run() -> Result:
    started, folder = time.monotonic(), cache_folder(share_out)
    if not os.access(folder, os.W_OK):
        raise CommandError(f"{folder} cannot be written to: set NUMBA_CACHE_DIR to a folder that can")
    with progress("Compiling the planners"), ProcessPoolExecutor(len(GROUPS)) as pool:
        list(pool.map(call, GROUPS))
    return {"seconds": time.monotonic() - started}


def describe(result: Result) -> Lines:
    yield f"The planners are compiled for this kind of CPU ({result['seconds']:.0f} s)."


@contextmanager
def announcing_compilation(helped: bool = False) -> Iterator[None]:
    """Tell the user about the wait if Numba starts compiling within the block. helped: by the other cores."""

    class Announcer(event.Listener):
        announced = False

        def on_start(self, _: event.Event) -> None:
            if self.announced:
                return
            self.announced = True
            message = "Compiling the planners for this host. That may take a minute, once: Numba keeps them on disk."
            print(message, file=sys.stderr, flush=True)
            # They fill Numba's cache. Whatever is not there in time is compiled here, so their faults do not matter.
            count = min((os.cpu_count() or 1) - 1, len(NEEDED_LATE)) if helped else 0
            for index in range(count):
                command, silent = [sys.executable, "-c", _HELPER.format(index, count)], subprocess.DEVNULL
                helpers.callback(helpers.enter_context(subprocess.Popen(command, stdin=silent, stderr=silent)).kill)

        def on_end(self, _: event.Event) -> None:
            pass

    with ExitStack() as helpers, event.install_listener("numba:compile", Announcer()):
        yield
