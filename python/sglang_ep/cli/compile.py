"""`sglang-ep compile`"""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from operator import call

from sglang_ep.balancing.warm_up import GROUPS
from sglang_ep.cli.terminal import CommandError, Lines, Result, progress
from sglang_ep.jit import cache_folder
from sglang_ep.planning.dispatch.local_split import share_out


def run() -> Result:
    started, folder = time.monotonic(), cache_folder(share_out)
    if not os.access(folder, os.W_OK):
        raise CommandError(f"{folder} cannot be written to: set NUMBA_CACHE_DIR to a folder that can")
    with progress("Compiling the planners"), ProcessPoolExecutor(len(GROUPS)) as pool:
        list(pool.map(call, GROUPS))
    return {"seconds": time.monotonic() - started}


def describe(result: Result) -> Lines:
    yield f"The planners are compiled for this kind of CPU ({result['seconds']:.0f} s)."
