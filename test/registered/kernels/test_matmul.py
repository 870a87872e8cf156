import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from sglang_ep.kernels.cpu.matmul import LANES, grouped_matmul, linear
from sglang_ep.kernels.cpu.storage import fits, require_fit, storage_dtype
from sglang_ep.kernels.cpu.threads import use_threads

# Only the tile is misled. LLVM still compiles for this host, and splits any vector that is too wide for it.
WITH_FEATURES = """
import sys
from unittest import mock
import pytest
features, lanes, test = sys.argv[1:]
with mock.patch("numba.core.config.CPU_FEATURES", features):
    from sglang_ep.kernels.cpu.tile import LANES
assert LANES == int(lanes)
sys.exit(pytest.main(["--noconftest", "-p", "no:cacheprovider", test]))
"""


@pytest.fixture(params=[1, 2, 5])
def threads(request):
    before = torch.get_num_threads()
    use_threads(request.param)
    yield
    use_threads(before)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("height", "depth"), [(1, 1), (2, 15), (7, 16), (5, 32), (64, 37), (200, 512)])
def test_grouped_matmul_equals_float64(dtype, height, depth):
    torch.manual_seed(0)
    sizes = np.array([0, 1, 2, 3, 4, 5, 6, 0, 9, 13, 131, 0])
    x, weight = torch.randn(40, depth), torch.randn(len(sizes), height, depth).to(dtype)
    source = torch.randint(40, (sizes.sum(),)).numpy()
    parts = x[source].double().split(sizes.tolist())
    expected = torch.cat([part @ rows.double().T for part, rows in zip(parts, weight, strict=True)])
    actual = grouped_matmul(x, weight, sizes.cumsum(), source)
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual.double(), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.slow
def test_the_tile_that_this_host_does_not_choose_equals_float64_too(tmp_path):
    features, lanes = ("+avx2,-avx512f", "8") if LANES == 16 else ("+avx2,+avx512f", "16")
    command = [sys.executable, "-c", WITH_FEATURES, features, lanes, f"{__file__}::test_grouped_matmul_equals_float64"]
    subprocess.run(command, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, check=True)


def test_linear_keeps_the_leading_shape_and_dtype():
    torch.manual_seed(0)
    x, weight = torch.randn(2, 3, 32).bfloat16(), torch.randn(5, 32).bfloat16()
    torch.testing.assert_close(linear(x, weight), (x.float() @ weight.float().T).bfloat16())
    assert linear(x[:0], weight).shape == (0, 3, 5)


@pytest.mark.parametrize(
    ("ends", "source", "message"),
    [([1], [0], "1 groups"), ([2, 1], [0], "must rise"), ([1, 2], [0], "must rise"), ([0, 1], [3], "token")],
)
def test_a_layout_that_would_read_out_of_bounds_is_refused(ends, source, message):
    with pytest.raises(ValueError, match=message):
        grouped_matmul(torch.ones(3, 16), torch.ones(2, 4, 16), np.array(ends), np.array(source))


def test_weights_that_the_kernel_cannot_read_are_refused():
    with pytest.raises(ValueError, match="contiguous"):
        linear(torch.ones(1, 16), torch.ones(16, 4).T)
    with pytest.raises(TypeError, match="int8"):
        linear(torch.ones(1, 16), torch.ones(4, 16, dtype=torch.int8))


def test_weights_are_stored_narrow_only_where_nothing_is_lost():
    assert storage_dtype(torch.float32, "bfloat16") == storage_dtype(torch.float32, torch.bfloat16) == torch.bfloat16
    assert storage_dtype(torch.float32, None) == torch.float32
    assert storage_dtype(torch.bfloat16, torch.float32) == torch.bfloat16
    assert fits(torch.tensor([0.5, 3.0]), torch.bfloat16)
    with pytest.raises(ValueError, match=r"gate\.weight .* would be rounded"):
        require_fit(torch.tensor([0.1]), torch.bfloat16, "gate.weight")
