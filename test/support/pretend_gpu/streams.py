"""The rest of `torch.cuda`. All work is done at once and in the order given, so no race can show."""

import contextlib
import itertools
import time
from unittest.mock import MagicMock

import torch

from support.pretend_gpu import graphs
from support.pretend_gpu.tensors import CUDA


def nothing(*_, **__):
    pass


class Event:
    cuda_event, wait, synchronize = 0, nothing, graphs.wait_on_host

    def __init__(self, *_, **__):
        self.record()

    def record(self, stream=None):
        self._at = time.perf_counter()

    def query(self):
        return True

    def elapsed_time(self, end):
        return 1000 * (end._at - self._at)


class Stream(contextlib.nullcontext):
    device, wait_stream, wait_event, synchronize = CUDA, nothing, nothing, graphs.wait_on_host
    _numbers = itertools.count()

    def __init__(self, *_, **__):
        super().__init__(self)
        self.cuda_stream = self.stream_id = next(self._numbers)

    def record_event(self, event=None):
        return event or Event()


class _Scope(contextlib.nullcontext):
    def __init__(self, *_, **__):
        super().__init__()


def install():
    stream = Stream()
    vars(torch.cuda).update(
        dict.fromkeys(("stream", "StreamContext", "device", "use_mem_pool"), _Scope),
        **dict.fromkeys(("current_stream", "default_stream"), lambda *_, **__: stream),
        **dict.fromkeys(("set_device", "set_stream", "empty_cache", "manual_seed_all", "ipc_collect"), nothing),
        **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda *_: 0),
        Event=Event,
        Stream=Stream,
        MemPool=MagicMock,
        synchronize=graphs.wait_on_host,
        CUDAGraph=graphs.Graph,
        graph=graphs.capture,
        graph_pool_handle=lambda: (0, 1),
        is_current_stream_capturing=lambda: bool(graphs.capturing()),
    )
    # What `torch.compile` would fuse runs as it is written.
    torch.compiler.set_stance("force_eager")
    torch.compile = lambda function=None, **_: function or (lambda function: function)
