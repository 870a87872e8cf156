"""Tensors that report `cuda:0` and keep their values on the host. Torch's operations on them keep to CUDA's rules."""

import functools
import threading

import torch
import torch.distributed as dist
from torch.utils import _device
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from support.pretend_gpu import graphs

CUDA = torch.device("cuda", 0)
_aten = torch.ops.aten
_COPIES = (_aten.copy_.default, _aten._to_copy.default)
# CUDA lets these take tensors of both devices.
_MIXED = (*_COPIES, _aten.index.Tensor, _aten.index_put_.default, _aten._has_compatible_shallow_copy_type.default)
_ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")
_FACTORIES = ("tensor", "empty", "zeros", "ones", "full", "arange", "empty_like", "zeros_like")
_thread = threading.local()


class OnGpu(torch.Tensor):
    """host: has the values."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, host.shape, host.stride(), host.storage_offset(), dtype=host.dtype, device=CUDA
        )
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), options=None):
        return _dispatch(operation, args, options or {})

    def __repr__(self):
        return f"OnGpu({tuple(self.shape)}, {self.dtype})"

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.host = other.host

    def data_ptr(self):
        return self.host.data_ptr()

    def untyped_storage(self):
        return self.host.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    def record_stream(self, stream):
        pass


def _mapped(function, value):
    """Apply a function to each tensor in nested tuples, lists and dicts."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) is dict:
        return {key: _mapped(function, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_mapped(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    return value


class _Call:
    """A call's arguments on the host. on_gpu, on_host: its tensors, by where the caller had them."""

    def __init__(self, args, options):
        self.on_gpu, self.on_host, self._given = [], [], {}
        self.args, self.options = _mapped(self._unwrap, (args, options))

    def _unwrap(self, tensor):
        (self.on_gpu if isinstance(tensor, OnGpu) else self.on_host).append(tensor)
        values = tensor.host if isinstance(tensor, OnGpu) else tensor
        self._given[id(values)] = tensor
        return values

    def run(self, function, *, recorded, to_gpu):
        call = functools.partial(function, *self.args, **self.options)
        result = graphs.launch(call, [tensor.host for tensor in self.on_gpu]) if recorded else call()
        return _mapped(lambda each: self._wrap(each, to_gpu), result)

    def _wrap(self, values, to_gpu):
        if id(values) in self._given:
            return self._given[id(values)]
        return OnGpu(values) if to_gpu else values


def launch(kernel, *args, **options):
    """Run a function of host tensors as one kernel of the device, which a graph can record."""
    if getattr(_thread, "in_kernel", False):
        return kernel(*args, **options)

    def on_host(*args, **options):
        _thread.in_kernel = True
        try:
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                return kernel(*args, **options)
        finally:
            _thread.in_kernel = False

    call = _Call(args, options)
    if call.on_host:
        raise RuntimeError(f"The kernel {getattr(kernel, '__name__', kernel)} was given a tensor of the host")
    return call.run(on_host, recorded=True, to_gpu=True)


def _dispatch(operation, args, options):
    if operation.namespace not in ("aten", "c10d", "prim", "profiler"):
        # A library's own operation is Python that launches kernels.
        with _Device():
            return operation.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA), *args, **options)
    call, name = _Call(args, options), operation.overloadpacket.__name__
    to_gpu = bool(call.on_gpu)
    if (device := options.get("device")) is not None and (to_gpu := device.type == "cuda"):
        call.options["device"] = torch.device("cpu")
    call.options.pop("pin_memory", None)
    if not to_gpu and not call.on_gpu:
        return call.run(operation, recorded=False, to_gpu=False)

    if operation not in _MIXED and any(tensor.ndim for tensor in call.on_host):
        raise RuntimeError(f"Expected all tensors to be on the same device, in {operation}")
    if graphs.capturing() and _waits_for_the_host(operation, call, to_gpu):
        raise graphs.CaptureError(f"{operation} makes the host wait, which is not permitted during a capture")
    if name in _ALLOCATIONS:
        return call.run(functools.partial(_uninitialised, operation), recorded=False, to_gpu=to_gpu)
    if operation.namespace == "c10d" and name not in ("send", "recv_"):
        return call.run(functools.partial(_in_stream_order, operation), recorded=True, to_gpu=True)

    reshapes = torch.Tag.inplace_view in operation.tags
    result = call.run(_CUDA_ONLY.get(operation, operation), recorded=not (operation.is_view or reshapes), to_gpu=to_gpu)
    if reshapes or "out" in options:
        for tensor in call.on_gpu:
            if (tensor.shape, tensor.stride()) != (tensor.host.shape, tensor.host.stride()):
                tensor.data = OnGpu(tensor.host)
    return result


def _waits_for_the_host(operation, call, to_gpu):
    if operation in _COPIES:
        return not to_gpu or any(not tensor.is_pinned() for tensor in call.on_host)
    if operation in (_aten.index.Tensor, _aten.index_put_.default):
        # A mask's size has to be read, unless all that it selects is filled with one number.
        masked = any(index is not None and index.dtype == torch.bool for index in call.args[1])
        fills = operation is _aten.index_put_.default and call.args[2].numel() == 1
        return (masked and not fills) or any(tensor.ndim for tensor in call.on_host)
    if operation is _aten.repeat_interleave.Tensor:
        return call.options.get("output_size") is None
    return bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags))


def _uninitialised(allocate, *args, **options):
    """Floats start as NaN, so that a row that nothing has loaded or written spoils the result."""
    tensor = allocate(*args, **options)
    tensor.untyped_storage().fill_(255 if tensor.is_floating_point() else 0)
    return tensor


def _in_stream_order(collective, *args, **options):
    """NCCL's result is there for the stream's next kernel, whether or not the host waits."""
    result = collective(*args, **options)
    dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()
    return result


_CUDA_ONLY = {_aten.mm.dtype: lambda left, right, dtype: (left.float() @ right.float()).to(dtype)}


class _Device(TorchDispatchMode):
    """Sees the operations that make a tensor on the device from none."""

    def __torch_dispatch__(self, operation, types, args=(), options=None):
        return _dispatch(operation, args, options or {})


@functools.cache
def _also_on_gpu(kind):
    return type(kind.__name__, (kind, OnGpu), {})


def _keeping_its_class(new):
    """Torch would make a parameter a plain `OnGpu`, without the methods of SGLang's own kinds."""

    def make(kind, data=None, requires_grad=True):
        if isinstance(data, OnGpu):
            return OnGpu.__new__(kind if issubclass(kind, OnGpu) else _also_on_gpu(kind), data.host)
        return new(kind, data, requires_grad)

    return make


def _pin(tensor):
    tensor.untyped_storage().pinned = True
    return tensor


def _pinning(factory):
    @functools.wraps(factory)
    def make(*args, pin_memory=False, **options):
        return _pin(factory(*args, **options)) if pin_memory else factory(*args, **options)

    return make


def install():
    """For good, on this thread. Any other thread can use the device's tensors, but make none."""
    torch.cuda._lazy_init = lambda: None
    torch._C._ensureCUDADeviceGuardSet()
    # `torch.tensor` then makes its tensor on the host and copies it, where the mode sees that.
    torch._C._set_only_lift_cpu_tensors(True)
    torch.Tensor.pin_memory = lambda tensor: _pin(tensor.clone())
    torch.Tensor.is_pinned = lambda tensor: getattr(tensor.untyped_storage(), "pinned", False)
    torch.nn.Parameter.__new__ = _keeping_its_class(torch.nn.Parameter.__new__)
    # This caches torch's own factories, to which `with torch.device(...)` applies, so it goes first.
    _device._device_constructors()
    for name in _FACTORIES:
        setattr(torch, name, _pinning(getattr(torch, name)))
    _Device().__enter__()
