"""Each Triton kernel on one GPU, beside its torch reference and the GPU's copy bandwidth.

    python -m benchmark.bench_kernels

It needs only torch and Triton. The shapes are those of DeepSeek-V3 on 8 ranks. Kernels are timed inside a CUDA graph,
so their launches are not; the references, which wait for the GPU, are timed as they are called.
"""

import argparse
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import torch
from triton.testing import do_bench, do_bench_cudagraph

from sglang_ep.kernels import reference
from sglang_ep.kernels import triton as triton_kernels

RANKS, SLOTS, ROWS, TOP_K, TURNS = 8, 288, 38, 8, 16


class Case(NamedTuple):
    """nbytes: what it must read and write, where that is what bounds it."""

    name: str
    run: Callable[[ModuleType], Any]
    nbytes: int = 0


def cases(tokens: int, decode_tokens: int, hidden: int, device: str) -> Iterator[Case]:
    def draw(count: int) -> torch.Tensor:
        return torch.rand(count, SLOTS, device=device).topk(TOP_K).indices.int()

    slots = draw(tokens)
    counted, every_slot = reference.count_routes(slots, SLOTS), torch.arange(SLOTS, dtype=torch.int32, device=device)
    ends = counted.totals[:-1].cumsum(0, dtype=torch.int32)
    starts = ends - counted.totals[:-1]
    yield Case("count_routes", lambda kernels: kernels.count_routes(slots, SLOTS).running)
    yield Case("assign_routes", lambda kernels: kernels.assign_routes(counted, starts, ends, every_slot))
    yield Case("first_visits", lambda kernels: kernels.first_visits(slots, ROWS))

    # What one rank receives: the tokens of all ranks that have any route there.
    rows = draw(tokens * RANKS)
    rows = rows.masked_fill(rows >= ROWS, -1)[(rows < ROWS).any(dim=1)]
    arrived, routes = reference.count_routes(rows, ROWS), int((rows >= 0).sum())
    firsts = arrived.totals.cumsum(0, dtype=torch.int32) - arrived.totals
    states = torch.randn(len(rows), hidden, device=device)
    for name, dtype, scale_columns in (("BF16", torch.bfloat16, 0), ("FP8", torch.float8_e4m3fn, hidden // 128)):
        tensors = [states.to(dtype), torch.empty(routes, hidden, dtype=dtype, device=device)]
        if scale_columns:
            tensors += [torch.rand(size, scale_columns, device=device) for size in (len(rows), routes)]
        nbytes = sum(tensor.nbytes for tensor in tensors)
        yield Case(f"gather_rows, {name}", lambda kernels, t=tensors: kernels.gather_rows(arrived, firsts, *t), nbytes)

    outputs = torch.randn(routes, hidden, device=device).bfloat16()
    places = reference.gather_rows(arrived, firsts, states.bfloat16(), torch.empty_like(outputs))
    weights, nbytes = torch.rand(rows.shape, device=device), (routes + len(rows)) * hidden * outputs.itemsize
    yield Case("weighted_sum", lambda kernels: kernels.weighted_sum(outputs, places, weights), nbytes)

    table, decoded = every_slot[:, None].repeat(1, TURNS + 1), draw(decode_tokens)
    yield Case("look_up", lambda kernels: kernels.look_up(decoded, table, ends, 0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, default=4096, help="in prefill, on each rank")
    parser.add_argument("--decode-tokens", type=int, default=128)
    parser.add_argument("--hidden", type=int, default=7168)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")

    source, target = (torch.empty(1 << 29, dtype=torch.uint8, device="cuda") for _ in range(2))
    copy_rate = 2 * source.nbytes / do_bench_cudagraph(lambda: target.copy_(source))
    print(f"{torch.cuda.get_device_name()}: a copy reads and writes {copy_rate / 1e6:.0f} GB/s")
    print("Goals on an H100: gather_rows and weighted_sum at 80% of that, and look_up under 5 us")
    for name, run, nbytes in cases(args.tokens, args.decode_tokens, args.hidden, "cuda"):
        torch.testing.assert_close(run(triton_kernels), run(reference))
        ours, torchs = do_bench_cudagraph(lambda run=run: run(triton_kernels)), do_bench(lambda run=run: run(reference))
        rate = f", {nbytes / ours / copy_rate:.0%} of copy bandwidth" if nbytes else ""
        print(f"{name:18} {ours * 1e3:8.1f} us, {torchs / ours:5.1f}x the reference{rate}")


if __name__ == "__main__":
    main()
