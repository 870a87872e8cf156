"""What prefetch slots add to the memory of a Granite server's ranks, under each `--moonep-slot-memory`.

    python -m benchmark.bench_slot_memory

Memory is a rank's proportional set size, less mapped files, after some prefills that use the slots.
"""

import argparse

import numpy as np

from devtools.server import DP_ATTENTION, GRANITE, serve

FLAGS = (*DP_ATTENTION, "--moe-a2a-backend", "moonep", "--moonep-copy-cost", "0", "--max-total-tokens", "1024")


def measure(model: str, flags: tuple[str, ...]) -> tuple[float, list]:
    """A rank's mean MiB, and the answers."""
    prompts = np.random.default_rng(0).integers(100, 400, (10, 48)).tolist()
    with serve(model, (*FLAGS, *flags)) as server:
        sampling = {"temperature": 0, "max_new_tokens": 1}
        answers = [server.post("/generate", input_ids=ids, sampling_params=sampling)["output_ids"] for ids in prompts]
        ranks = [process for process in server.processes() if "scheduler" in " ".join(process.cmdline())]
        parts = [part for rank in ranks for part in rank.memory_maps() if "memfd" in part.path or part.path[0] != "/"]
        print(f"{' '.join(flags)}: {server.moonep_totals()['prefetched_routes']} routes in slots")
        return sum(part.pss for part in parts) / len(ranks) / 2**20, answers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--slots", default="2")
    args = parser.parse_args()
    without, expected = measure(args.model, ("--moonep-prefetch-slots", "0"))
    for memory in ("per-layer", "shared"):
        size, answers = measure(args.model, ("--moonep-prefetch-slots", args.slots, "--moonep-slot-memory", memory))
        print(
            f"{memory}: {size - without:+.0f} MiB a rank, over {without:.0f}; the same answers: {answers == expected}"
        )


if __name__ == "__main__":
    main()
