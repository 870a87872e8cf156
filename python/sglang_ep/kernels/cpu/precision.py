"""Store weights in the checkpoint's precision under a float32 model: half the memory traffic, the same values."""

import torch

from sglang_ep.kernels.cpu.storage import SUPPORTED_DTYPES


def storage_dtype(model_dtype: torch.dtype, checkpoint_dtype: object) -> torch.dtype:
    """Return the dtype to keep weights in.

    checkpoint_dtype: as the model's config gives it, which may be a name, a dtype or None.
    """
    declared = getattr(torch, str(checkpoint_dtype).removeprefix("torch."), None)
    return declared if model_dtype == torch.float32 and declared in SUPPORTED_DTYPES else model_dtype


def fits(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether `dtype` holds every value exactly."""
    return tensor.dtype == dtype or dtype == torch.float32 or torch.equal(tensor.to(dtype).float(), tensor.float())


def require_fit(tensor: torch.Tensor, dtype: torch.dtype, name: str) -> None:
    if not fits(tensor, dtype):
        raise ValueError(
            f"{name} is {tensor.dtype} and would be rounded, because the config's `dtype` says that the weights are "
            f'{dtype}. Correct the config, or pass --json-model-override-args \'{{"dtype": "float32"}}\'.'
        )
