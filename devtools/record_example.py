"""Record examples/granite.npz with `sglang-ep record`: `python -m devtools.record_example`."""

import itertools
import subprocess
import sys
import time
from pathlib import Path

from devtools.server import GRANITE, Server, serve

EXAMPLE = Path(__file__).parent.parent / "examples" / "granite.npz"
FLAGS = ("--expert-distribution-recorder-mode", "stat", "--max-total-tokens", "2048")
SECONDS = 150

# A coding assistant's traffic: each round is one batch. A slow host gets through fewer.
LANGUAGES = ("Python", "Rust", "Go", "JavaScript")
ROUNDS = (
    ("merges two sorted lists", "counts the words in a file", "parses a date", "flattens a nested list"),
    ("retries a request with back-off", "finds a cycle in a graph", "formats a byte size", "removes duplicates"),
    ("transposes a matrix", "checks that brackets match", "reads a CSV header", "keeps a running median"),
    ("splits a path into parts", "caches its last result", "compares two versions", "wraps text at a width"),
)
NEW_TOKENS = 24


def record(server: Server, output: Path) -> None:
    command = ["record", server.url, "--seconds", str(SECONDS), "-o", str(output)]
    resets = server.log.count("Resetting ExpertDistributionRecorder")
    with subprocess.Popen([sys.executable, "-m", "sglang_ep.cli", *command]) as recording:
        while recording.poll() is None and server.log.count("Resetting ExpertDistributionRecorder") == resets:
            time.sleep(0.2)
        for tasks in itertools.takewhile(lambda _: recording.poll() is None, ROUNDS):
            prompts = [
                f"Write a {name} function that {task}.\n\n```{name.lower()}\n" for name in LANGUAGES for task in tasks
            ]
            sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
            server.post("/generate", text=prompts, sampling_params=sampling)
    if recording.returncode:
        sys.exit(recording.returncode)


if __name__ == "__main__":
    with serve(GRANITE, FLAGS) as running:
        record(running, EXAMPLE)
