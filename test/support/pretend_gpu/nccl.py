"""NCCL's collectives, over gloo: those that torch makes, and those of SGLang's own binding."""

import contextlib
import functools

import torch.distributed as dist
from sglang.srt.distributed.device_communicators import pynccl

from sglang_ep.cpu.cores import calm_gloo_threads
from support.pretend_gpu.streams import nothing


class _Communicator:
    available, disabled = True, False
    group_start = group_end = nothing

    def __init__(self, group, **_):
        self.all_reduce = functools.partial(dist.all_reduce, group=group)
        self.all_to_all_single = functools.partial(dist.all_to_all_single, group=group)
        self._group = group

    def all_gather(self, output, input, sizes=None):
        """sizes: each rank's rows, where they differ."""
        for source, part in enumerate(self._parts(output, sizes)):
            if source == self._group.rank():
                part.copy_(input.view(part.shape))
            dist.broadcast(part, group=self._group, group_src=source)

    def reduce_scatter(self, output, input, sizes=None):
        output.copy_(self._parts(self.outplace_all_reduce(input), sizes)[self._group.rank()].view(output.shape))

    def outplace_all_reduce(self, tensor):
        self.all_reduce(total := tensor.clone())
        return total

    def change_state(self, enable):
        return contextlib.nullcontext()

    def _parts(self, tensor, sizes):
        return tensor.split(sizes) if sizes else tensor.view(self._group.size(), -1).unbind()


def _over_gloo(make_group):
    @functools.wraps(make_group)
    def make(*args, backend=None, pg_options=None, device_id=None, **options):
        with calm_gloo_threads():
            return make_group(*args, backend="gloo", **options)

    return make


def install():
    dist.init_process_group, dist.new_group = _over_gloo(dist.init_process_group), _over_gloo(dist.new_group)
    pynccl.PyNcclCommunicator = _Communicator
