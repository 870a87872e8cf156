"""Compute kernels on torch tensors. Nothing here imports SGLang."""
