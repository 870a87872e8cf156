import pytest
import torch

from sglang_ep.kernels.cpu.pointwise import rms_norm, rotate


@pytest.mark.parametrize("tokens", [0, 5])
def test_rms_norm_equals_torch(tokens):
    torch.manual_seed(0)
    x, weight = torch.randn(tokens, 37) * 0.1, torch.randn(37)
    torch.testing.assert_close(rms_norm(x, weight, 1e-2), torch.rms_norm(x, [37], weight, 1e-2))


def test_rotate_is_complex_multiplication():
    torch.manual_seed(0)
    angles, positions = torch.randn(50, 6), torch.tensor([49, 0, 7])
    x = torch.randn(3, 40)[:, :24]
    halves = x.reshape(3, 2, 2, 6)
    turned = torch.complex(halves[:, :, 0], halves[:, :, 1]) * torch.exp(1j * angles[positions, None])
    expected = torch.stack([turned.real, turned.imag], dim=2).flatten(1)
    table = torch.cat([angles.cos(), angles.sin()], dim=1)
    torch.testing.assert_close(rotate(x, positions, table), expected)
    with pytest.raises(ValueError, match="outside"):
        rotate(x, positions + 1, table)
