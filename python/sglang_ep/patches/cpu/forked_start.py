"""Has `sglang.launch_server` and `sglang serve` fork the ranks, the DP controller and the detokenizer.

Why: SGLang spawns them, as CUDA requires, and each then repeats the launcher's imports. That is most of start-up.

Drop when: SGLang asks the platform how to start its processes.
"""

import multiprocessing
from types import SimpleNamespace

from sglang_ep.cpu.processes import ForkedIfSafe, is_launcher
from sglang_ep.patches import hooks


def apply() -> None:
    if is_launcher():
        forking = SimpleNamespace(**vars(multiprocessing) | {"Process": ForkedIfSafe})
        hooks.assign("sglang.srt.entrypoints.engine.mp", forking)
