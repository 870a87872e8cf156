"""CUDA graphs. A replay repeats the recorded kernels on the same memory, and none of the Python round them."""

import contextlib
import threading

import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

_thread = threading.local()


class CaptureError(RuntimeError):
    pass


def capturing():
    """Return the graph that this thread is capturing, if any."""
    return getattr(_thread, "graph", None)


def launch(kernel, tensors):
    """Run a kernel, and record it during a capture. tensors: the host's values of all those that it is given."""
    graph = capturing()
    return graph.record(kernel, tensors) if graph else kernel()


class Graph:
    """replays: of all graphs together."""

    replays = 0

    def __init__(self, keep_graph=False):
        self._kernels, self._before = [], {}

    def capture_begin(self, pool=None, capture_error_mode=None):
        assert not capturing()
        _thread.graph = self

    def record(self, kernel, tensors):
        with _disable_current_modes():
            for storage in (tensor.untyped_storage() for tensor in tensors):
                if storage.data_ptr() not in self._before:
                    self._before[storage.data_ptr()] = storage, storage.clone()
        result = kernel()
        self._kernels.append((kernel, _tensors_in(result)))
        return result

    def capture_end(self):
        """A real capture runs nothing. Here the kernels have run, to give their results' shapes, and are undone."""
        _thread.graph = None
        with _disable_current_modes():
            for storage, values in self._before.values():
                storage.copy_(values)
        self._before.clear()

    def replay(self):
        Graph.replays += 1
        with _disable_current_modes(), torch.inference_mode():
            for kernel, results in self._kernels:
                for result, new in zip(results, _tensors_in(kernel()), strict=True):
                    assert new.shape == result.shape, f"The shape that {kernel} gives depends on its input's values"
                    if new is not result:
                        result.copy_(new)

    def reset(self):
        self._kernels.clear()


def _tensors_in(result):
    return [result] if torch.is_tensor(result) else [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)]


@contextlib.contextmanager
def capture(cuda_graph, pool=None, stream=None, capture_error_mode=None):
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()


def wait_on_host(*_, **__):
    if capturing():
        raise CaptureError("The host may not wait for the device during a capture")
