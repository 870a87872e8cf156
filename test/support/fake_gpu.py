"""Make a rank of the CPU platform build and run SGLang's MoE block as a GPU's would."""

import contextlib
import functools
import inspect
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.batch_overlap import single_batch_overlap
from sglang.srt.environ import envs
from sglang.srt.layers.moe import mega_gate, mega_moe, mega_moe_sm90, topk
from sglang.srt.layers.moe.moe_runner import deep_gemm
from sglang.srt.layers.moe.token_dispatcher import deepep
from sglang.srt.layers.moe.utils import DeepEPMode, MoeA2ABackend, MoeRunnerBackend
from sglang.srt.models import deepseek_v2
from sglang.srt.runtime_context import get_flags, get_resources, get_server_args, override_platform

from sglang_ep.config import EpConfig
from sglang_ep.patches.core import moe_layer
from support import fake_deepep, fake_flashinfer, fake_gemms, fake_humming, fake_megamoe, fake_permutes, fake_routers


def install():
    """For good: the CPU's experts cannot be built afterwards."""
    for kernels in (fake_gemms, fake_permutes, fake_deepep, fake_routers, fake_flashinfer, fake_humming, fake_megamoe):
        kernels.install()
    torch.cuda.device = contextlib.nullcontext
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(multi_processor_count=132)
    # The runner's other way to the device is through pinned memory.
    deep_gemm.get_offloader = lambda: SimpleNamespace(forbid_copy_engine_usage=True)
    deep_gemm.copy_list_to_gpu_no_ce = lambda counts: torch.tensor(counts, dtype=torch.int32)
    envs.SGLANG_OPT_DEEPGEMM_MEGA_GATE.set(True)
    topk._is_cuda, topk._is_cpu, topk.TopK.forward = True, False, topk.TopK.forward_cuda
    # V3's router has a torch form in SGLang itself.
    topk.biased_grouped_topk = topk.biased_grouped_topk_impl
    sglangs = inspect.unwrap(deepseek_v2.get_moe_impl_class)
    deepseek_v2.get_moe_impl_class, deepseek_v2._is_cuda = functools.partial(moe_layer._layer_class, sglangs), True
    # For single-batch overlap. Here all work is done at once, in the order given.
    for name in ("Event", "stream", "current_stream"):
        setattr(torch.cuda, name, mock.MagicMock())
    torch.compiler.set_stance("force_eager")
    torch.nn.functional.linear = functools.partial(_in_float32, torch.nn.functional.linear)


def _in_float32(linear, hidden, weight, bias=None):
    """A GPU adds up in float32 too, and many CPUs take several times as long in bfloat16."""
    assert hidden.dtype == weight.dtype
    return linear(hidden.float(), weight.float(), None if bias is None else bias.float()).to(hidden.dtype)


@dataclass(frozen=True)
class Backend:
    """What the CPU platform's launcher would refuse to set. overlap: `single` or `two`."""

    runner: str
    a2a: str = "deepep"
    mode: str = "normal"
    torch_dispatcher: bool = False
    sm: int = 90
    overlap: str | None = None

    @contextlib.contextmanager
    def scope(self):
        config, blackwell = EpConfig.of(get_server_args()), self.sm == 100
        replace(config, plan=replace(config.plan, torch_dispatcher=self.torch_dispatcher)).attach_to(get_server_args())
        mega_moe._device_sm = mega_moe_sm90._device_sm = mega_gate._device_sm = self.sm
        single_batch_overlap.is_blackwell = deepep.is_blackwell = lambda: blackwell
        get_resources().buffers.pop("deepep_ep_state", None)
        fake_deepep.Buffer.calls, fake_routers.mega_gate_batches[:] = [], []
        with (
            override_platform(is_sm90=not blackwell, is_sm100=blackwell, is_blackwell=blackwell),
            get_flags().moe.override(
                runner_backend=MoeRunnerBackend(self.runner),
                a2a_backend=MoeA2ABackend(self.a2a),
                deepep_mode=DeepEPMode(self.mode),
                tbo_enabled=self.overlap == "two",
                sbo_enabled=self.overlap == "single",
            ),
        ):
            yield
