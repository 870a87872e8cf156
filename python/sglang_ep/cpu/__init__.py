"""The CPU platform: SGLang on any CPU, with gloo between ranks and our kernels."""
