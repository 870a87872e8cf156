"""Start-up of the two-rank server on a small model: from the command to the end of its warm-up request.

    python -m benchmark.bench_start

The baseline is the same launch with its processes spawned. The two take turns, and the order alternates.
"""

import argparse
import os
import signal
import statistics
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from tempfile import TemporaryDirectory

import psutil
import torch
from transformers import AutoModelForCausalLM, DeepseekV3Config

from devtools.ports import free_port
from devtools.server import LOOPBACK, MOONEP_WITH_EPLB

WITHOUT_THE_PATCH = """
import runpy
from sglang_ep.cpu import processes
processes.is_launcher = lambda: False
runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)
"""
ENTRIES = {"spawned": ("-c", WITHOUT_THE_PATCH), "forked": ("-m", "sglang.launch_server")}
ROLES = {"sglang::scheduler": "ranks", "sglang::data_par": "DP controller", "sglang::detok": "detokenizer"}


@dataclass(frozen=True)
class Start:
    seconds: float
    cpu_seconds: Counter[str]  # by role
    gib: float  # each shared page counted once


def write_small_model(folder: str) -> None:
    config = DeepseekV3Config(
        vocab_size=512,
        hidden_size=64,
        intermediate_size=128,
        moe_intermediate_size=64,
        num_hidden_layers=4,
        first_k_dense_replace=1,
        num_attention_heads=4,
        num_key_value_heads=4,
        n_routed_experts=32,
    )
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def start(entry: tuple[str, ...], model: str) -> Start:
    flags = ["--model-path", model, "--skip-tokenizer-init", "--max-total-tokens", "4096", *MOONEP_WITH_EPLB]
    command = [sys.executable, *entry, *flags, "--host", "127.0.0.1", "--port", str(free_port())]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    began, log = time.perf_counter(), []
    with subprocess.Popen(command, env=os.environ | LOOPBACK, start_new_session=True, **output) as server:
        try:
            for line in server.stdout:
                if "The server is fired up" in line:
                    return measure(psutil.Process(server.pid), time.perf_counter() - began)
                log.append(line)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
    raise RuntimeError(f"The server did not start. Its log ends:\n{''.join(log[-40:])}")


def measure(launcher: psutil.Process, seconds: float) -> Start:
    processes, cpu_seconds = [launcher, *launcher.children(recursive=True)], Counter()
    for process in processes:
        title, times = " ".join(process.cmdline()), process.cpu_times()
        role = next((role for prefix, role in ROLES.items() if title.startswith(prefix)), "launcher")
        cpu_seconds[role] += times.user + times.system + times.children_user + times.children_system
    return Start(seconds, cpu_seconds, sum(process.memory_full_info().pss for process in processes) / 2**30)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    starts: dict[str, list[Start]] = {name: [] for name in ENTRIES}
    with TemporaryDirectory() as model:
        write_small_model(model)
        start(ENTRIES["forked"], model)  # fills Numba's cache and the page cache
        for turn in range(args.rounds):
            for name in sorted(ENTRIES, reverse=turn % 2 == 1):
                starts[name].append(run := start(ENTRIES[name], model))
                roles = ", ".join(f"{role} {seconds:.1f}" for role, seconds in sorted(run.cpu_seconds.items()))
                print(
                    f"{name:8} {run.seconds:5.1f} s, CPU {run.cpu_seconds.total():5.1f} s ({roles}), "
                    f"{run.gib:.2f} GiB, load {os.getloadavg()[0]:.1f}",
                    flush=True,
                )
    pairs = list(zip(starts["forked"], starts["spawned"], strict=True))
    for name, of in (("Wall time", lambda run: run.seconds), ("CPU time", lambda run: run.cpu_seconds.total())):
        ratios = [of(forked) / of(spawned) for forked, spawned in pairs]
        print(f"{name}, forked over spawned: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
