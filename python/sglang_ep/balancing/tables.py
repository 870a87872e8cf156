"""Write to tables on the device, between two steps and without waiting."""

import numpy as np
import torch


def to_device(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """Upload without waiting. That takes pinned memory: any other copy would wait for the step that is running."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def write_layers(target: torch.Tensor, layers: np.ndarray, values: np.ndarray) -> None:
    target.index_copy_(0, to_device(layers, target.device), to_device(values, target.device).to(target.dtype))
