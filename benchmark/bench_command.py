"""The time and memory that `sglang-ep` takes on a small JSON file, and on a 5,000-step dump of 61 x 384.

    python -m benchmark.bench_command

Each command is a new process. Its CPU time and peak memory include Python's and every import's.
"""

import json
import multiprocessing
import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

STEPS, LAYERS, EXPERTS, UNUSED = 5000, 61, 384, slice(2000, 2100)
LAYOUT = ("--ranks", "8", "--redundant", "32")


def write_loads(folder: Path) -> None:
    import torch

    rng = np.random.default_rng(0)
    means, ring = rng.lognormal(6, 0.7, (LAYERS, EXPERTS)), np.empty((STEPS, LAYERS, EXPERTS), np.int32)
    for step in ring:
        step[:] = means * (0.5 + rng.random(means.shape, np.float32))
    ring[UNUSED] = 0
    torch.save({"rank": 0, "logical_count": torch.from_numpy(ring)}, folder / "dump.pt")
    (folder / "totals.json").write_text(json.dumps({"logical_count": ring.sum(axis=0).tolist()}))


def measure(*arguments: object) -> tuple[float, float, int]:
    """Seconds on the clock, seconds of CPU, and peak bytes."""
    command = [sys.executable, "-m", "sglang_ep.cli", *map(str, arguments)]
    silent, start = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)], time.perf_counter()
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ, file_actions=silent), 0)
    if status:
        sys.exit(f"{command} failed")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def main() -> None:
    with TemporaryDirectory() as name:
        folder = Path(name)
        # Apart, since a child's peak starts at its parent's.
        writer = multiprocessing.Process(target=write_loads, args=(folder,))
        writer.start()
        writer.join()
        outputs = {"plan": ("-o", folder / "out.json"), "report": ("-o", folder / "out.html"), "simulate": ()}
        for load in (folder / "totals.json", folder / "dump.pt"):
            print(f"{load.name}, {load.stat().st_size / 1e6:.1f} MB", flush=True)
            for command, output in outputs.items():
                seconds, cpu, peak = measure(command, load, *LAYOUT, *output)
                print(f"  {command}: {cpu:.1f} s of CPU, {seconds:.1f} s in all, {peak / 1e6:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
