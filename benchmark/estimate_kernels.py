"""Estimate the balancer's kernels' time on an H100 from their instructions, with no GPU.

    python -m benchmark.estimate_kernels

It follows one warp through the compiled code. An instruction takes its stall count, or as many cycles as the warps
that share its scheduler, and waits for the loads that it needs. The longest loop runs once for each round, and all
other code once. Instruction caches and contention for atomics are left out.
"""

import argparse
import re
from typing import Any

from benchmark.bench_kernels import contenders
from devtools.h100 import compiling_only
from sglang_ep.kernels.triton import balance
from sglang_ep.planning.dispatch import joint_choice, local_split

CYCLES_A_MICROSECOND, LAUNCH_MICROSECONDS, SCHEDULERS = 1755, 1.5, 4
# Cycles. Within the rounds, only the first load after a barrier goes as far as the L2 cache.
L2, NEAR, BARRIER = 270, 33, 25
_INSTRUCTION = re.compile(r"(\w\w|--):(.):(.):.:(\w)\t(?:@!?\w+ )?(\w+)(.*)")


def microseconds(binary: Any, rounds: int, ends: bool = True) -> float:
    """ends: the code after the longest loop runs too."""
    lines = [line.strip() for line in binary.asm["sass"].splitlines()]
    # What follows is the slow path of a division.
    lines = lines[: max(index for index, line in enumerate(lines) if "EXIT" in line)]
    labels = {line[:-1]: index for index, line in enumerate(lines) if re.fullmatch(r"LBB\d+:", line)}
    jumps = ((labels[found[1]], at) for at, line in enumerate(lines) if (found := re.search(r"BRA.* (LBB\d+)", line)))
    start, end = max(jumps, key=lambda jump: jump[1] - jump[0], default=(0, 0))
    before, loop, after = lines[:start], lines[start : end + 1], lines[end + 1 :]
    warps = -(-binary.metadata.num_warps // SCHEDULERS)
    cycles = _cycles(before + after * ends, warps, False) + rounds * _cycles(loop, warps, rounds > 1)
    return LAUNCH_MICROSECONDS + cycles / CYCLES_A_MICROSECOND


def _cycles(lines: list[str], warps: int, cached: bool) -> int:
    now, ready, missed = 0, [0] * 6, False
    for waits, _, writes, stall, name, _ in (found.groups() for found in map(_INSTRUCTION.match, lines) if found):
        mask = 0 if waits == "--" else int(waits)
        now = max([now, *(ready[barrier] for barrier in range(6) if mask >> barrier & 1)])
        if writes != "-":
            far = name in ("LDG", "ATOMG") and not (cached and missed)
            ready[int(writes)], missed = max(ready[int(writes)], now + (L2 if far else NEAR)), missed or far
        missed &= name != "BAR"
        now += max(int(stall, 16), warps) + BARRIER * (name == "BAR")
    return now


def estimate(kernel: str, tokens: int, ranks: int) -> float:
    with compiling_only() as launches:
        contenders(tokens, ranks, "cpu", balance)[2][kernel]()
    if kernel == "split":
        return microseconds(launches[0], 1) + microseconds(launches[1], local_split.ROUNDS + 1)
    if len(launches) > 1:
        return microseconds(launches[0], 1, ends=False) + microseconds(launches[1], joint_choice.ROUNDS)
    return microseconds(launches[0], 1 if kernel == "table" else joint_choice.ROUNDS + 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 32])
    for ranks in parser.parse_args().ranks:
        for kernel in ("joint", "joint with Waterfill", "split", "table"):
            small, large = (estimate(kernel, tokens, ranks) for tokens in (64, 4096))
            print(f"{ranks} ranks, {kernel}: an estimated {small:.1f} us at 64 tokens, and {large:.1f} at 4,096")


if __name__ == "__main__":
    main()
