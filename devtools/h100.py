"""Compile Triton kernels for an H100 on a host that has no GPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import driver


@contextmanager
def compiling_only() -> Iterator[list[Any]]:
    """Have launches compile for sm_90, specialised for their arguments, and not run. Yields each launch's binary."""
    h100 = SimpleNamespace(
        get_current_device=lambda: "h100",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    binaries, launch = [], triton.JITFunction.run

    def compile_only(kernel: Any, *args: Any, warmup: bool, **options: Any) -> None:
        binaries.append(launch(kernel, *args, warmup=True, **options))

    with mock.patch.object(driver, "_active", h100), mock.patch.object(triton.JITFunction, "run", compile_only):
        yield binaries
