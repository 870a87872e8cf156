"""The kernels and graph capture. With only pytest, torch, Triton and Numba installed:

PYTHONPATH=python pytest --noconftest test/registered/gpu/test_one_gpu.py
"""

import time

import numpy as np
import pytest
import torch
import torch.distributed as dist

from sglang_ep.eplb.decode_tables import DecodeTables
from sglang_ep.planning.replica_table import warm_up_table
from support import kernel_cases

pytestmark = pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a GPU")


@pytest.fixture(scope="module")
def results():
    return kernel_cases.run_all("cuda")


@pytest.mark.parametrize("shape", kernel_cases.SHAPES)
@pytest.mark.parametrize("kernel", kernel_cases.KERNELS)
def test_a_kernel_equals_its_reference(results, kernel, shape):
    torch.testing.assert_close(*results[kernel, shape], check_device=False)


def test_the_combine_adds_in_float32():
    assert kernel_cases.long_sum("cuda") == 264


@pytest.fixture
def group(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_a_captured_look_up_follows_the_table_and_the_placement(group):
    warm_up_table()
    placements = np.array([[0, 1, 0, 2]])
    tables = DecodeTables(group, lambda: placements, 150, torch.device("cuda"))
    layer, slots = tables.layer(0), torch.tensor([[2, 1], [-1, -1]], dtype=torch.int32, device="cuda")
    layer.look_up(slots)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replicas = layer.look_up(slots)

    def step():
        tables.before_step()
        graph.replay()
        tables.after_decode_step()
        time.sleep(0.01)
        return replicas.tolist()

    assert step() == [[2, 1], [-1, -1]]
    assert layer.counts.tolist() == [1, 1, 0]
    # Once it is planned, expert 0 wakes only its first slot.
    assert [step() for _ in range(40)][-1] == [[0, 1], [-1, -1]]
    placements[0] = [1, 0, 2, 0]
    assert step() == [[2, 1], [-1, -1]]
