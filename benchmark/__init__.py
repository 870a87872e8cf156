"""Benchmarks: `python -m benchmark.NAME`."""

# For its choice of NCCL backend, which torch reads when it is imported.
import devtools  # noqa: F401
