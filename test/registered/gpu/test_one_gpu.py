"""The kernels and graph capture. With only pytest, torch, Triton and Numba installed:

PYTHONPATH=python pytest --noconftest test/registered/gpu/test_one_gpu.py
"""

import numpy as np
import pytest
import torch

from support import kernel_cases
from support.kernel_cases import CASES, Case

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")

FULL_SIZE = [Case(4096, 8, 256, 32, 32, rank=5, nodes=4, live=4000), Case(20000, 8, 384, 96, 96, rank=50, nodes=12)]


@pytest.mark.parametrize("split", [False, True], ids=["table", "split"])
@pytest.mark.parametrize("case", [*CASES.values(), *FULL_SIZE], ids=[*CASES, "V3", "Kimi-K2"])
def test_a_kernel_equals_its_numba_twin(case, split):
    torch.testing.assert_close(kernel_cases.run(case, split, "cuda"), kernel_cases.run(case, split), rtol=0, atol=0)


@pytest.mark.parametrize("split", [False, True], ids=["table", "split"])
def test_a_captured_rewrite_follows_the_batch_the_padding_and_the_placement(split):
    (balancer, ids, tokens), (twin, *_) = (kernel_cases.build(FULL_SIZE[0], device) for device in ("cuda", "cpu"))
    balancer.rewrite(1, ids, tokens, split=split)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        rows = balancer.rewrite(1, ids, tokens, split=split)

    ids.copy_(ids.flip(0))
    tokens.live.fill_(1234)
    for each in (balancer, twin):
        each.place(np.array([1]), twin.placements[:1])
        each.clear_counts()
    graph.replay()
    assert torch.equal(rows.cpu(), twin.rewrite(1, ids.cpu(), tokens._replace(live=tokens.live.cpu()), split=split))
    torch.testing.assert_close(balancer.step_counts(), twin.step_counts(), check_device=False)
