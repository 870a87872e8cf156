"""Report an H100 to torch, and let the libraries that need a driver import. Do this before SGLang is imported."""

import importlib.abc
import importlib.util
import sys
from unittest.mock import MagicMock

import torch
from torch.utils._pytree import tree_leaves

from sglang_ep.check import on_gpus

SHARED_MEMORY = 227 * 2**10
_NEED_A_DRIVER = ("sgl_kernel", "sgl_fa3", "deep_ep", "deep_gemm", "flash_mla")


class Unloaded(MagicMock):
    """A CUDA library, or any part of one. A kernel of it that has no stand-in raises, and so is never just skipped."""

    def __call__(self, *args, **options):
        if any(map(torch.is_tensor, tree_leaves((args, options)))):
            raise NotImplementedError(f"The pretended GPU has no stand-in for {self._extract_mock_name()}")
        return super().__call__(*args, **options)


class _Libraries(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in _NEED_A_DRIVER:
            return importlib.util.spec_from_loader(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Unloaded(name=spec.name, __name__=spec.name, __path__=[], __spec__=spec, __file__=spec.name)

    def exec_module(self, module):
        pass


def install():
    on_gpus._report_gpus("h100")
    sys.meta_path.insert(0, _Libraries())
    vars(torch.cuda.get_device_properties()).update(
        dict.fromkeys(("shared_memory_per_block", "shared_memory_per_block_optin"), SHARED_MEMORY),
        shared_memory_per_multiprocessor=SHARED_MEMORY + 2**10,
        L2_cache_size=50 * 2**20,
        warp_size=32,
        max_threads_per_block=1024,
        is_integrated=False,
        gcnArchName="",
        uuid="pretended",
    )
