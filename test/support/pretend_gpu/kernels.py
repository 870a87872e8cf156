"""Decide what runs in place of each GPU kernel. One that has nothing in its place raises."""

import functools
import pkgutil
import sys
from importlib.util import find_spec
from types import ModuleType

from sglang_ep.kernels import choice
from sglang_ep.kernels.cpu import audit as cpu_audit
from sglang_ep.kernels.cpu import balance as cpu_balance
from sglang_ep.kernels.triton import audit, balance
from sglang_ep.kernels.triton import clock as gpu_clock
from support import (
    fake_deepep,
    fake_flashinfer,
    fake_gemms,
    fake_humming,
    fake_marlin,
    fake_permutes,
    fake_routers,
    installed,
)
from support.pretend_gpu import dense, drafts, interpreter
from support.pretend_gpu.card import Unloaded
from support.pretend_gpu.tensors import launch

_OURS = ((balance, cpu_balance, ("look_up", "split", "choose")), (audit, cpu_audit, ("add_checksums", "check_routes")))
_LOAD_JIT = "sglang.kernels.jit.utils.compile.loader.load_jit"
# Each of these says whether a kernel has taken some work. If not, SGLang does it in torch. 0.5.23 has only the first.
_OPTIONAL = (
    "sglang.kernels.ops.memory.small_copy.try_small_copy",
    "sglang.kernels.ops.memory.small_field_copy.small_field_copy_available",
    "sglang.kernels.ops.sampling.argmax_jit.can_argmax",
)


def _replace_everywhere(stand_ins):
    """Also in each module that has imported the function by name."""
    new = {id(pkgutil.resolve_name(name)): stand_in for name, stand_in in stand_ins.items()}
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang.") and isinstance(module, ModuleType):
            vars(module).update({key: new[id(value)] for key, value in vars(module).items() if id(value) in new})


def install():
    installed.launch = launch
    declined = {name: lambda *_: False for name in _OPTIONAL if find_spec(name.rpartition(".")[0])}
    _replace_everywhere(dense.STAND_INS | declined | {_LOAD_JIT: lambda name, *_, **__: Unloaded(name=name)})
    for kernels in (fake_gemms, fake_permutes, fake_deepep, fake_routers, fake_flashinfer, fake_humming, fake_marlin):
        kernels.install()
    drafts.install()
    interpreter.install()
    # The interpreter takes seconds for our own. Their twins give the same answers, as the kernels' tests show.
    for module, twins, names in _OURS:
        for name in names:
            setattr(module, name, functools.partial(launch, getattr(twins, name)))
    gpu_clock.stamp = functools.partial(launch, choice._stamp_on_cpu)
