"""Scripts for working on sglang-ep. They are not part of the package."""

import os

# SGLang's server keeps to torch's older NCCL backend, and so must the ranks that tests and benchmarks start.
os.environ.setdefault("TORCH_DIST_USE_NCCL2", "0")
