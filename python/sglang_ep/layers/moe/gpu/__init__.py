"""MoonEP and balanced dispatch with every per-token step on the device, round SGLang's own runners.

Nothing here calls CUDA by name, so all of it also runs on host tensors over gloo.
"""
