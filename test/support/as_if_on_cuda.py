"""Resolve launches in a process where eight GPUs are reported present. Nothing runs on them."""

import importlib.abc
import importlib.util
import json
import multiprocessing
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch

GPUS = {"hopper": ("NVIDIA H100", 9, 132, 80), "blackwell": ("NVIDIA B200", 10, 148, 180)}


class NeedsADriver(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """These packages load libcuda as they are imported."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("sgl_kernel", "deep_ep", "deep_gemm"):
            return importlib.util.spec_from_loader(name, self, is_package=True)

    def create_module(self, spec):
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec, __file__=spec.name)

    def exec_module(self, module):
        pass


def report_gpus(name, major, processors, gigabytes):
    gpu = SimpleNamespace(
        major=major, minor=0, total_memory=gigabytes << 30, multi_processor_count=processors, name=name
    )
    for function, answer in {
        "is_available": True,
        "device_count": 8,
        "current_device": 0,
        "get_device_capability": (major, 0),
        "get_device_name": gpu.name,
        "get_device_properties": gpu,
        "mem_get_info": (gpu.total_memory,) * 2,
    }.items():
        setattr(torch.cuda, function, lambda *_, answer=answer, **__: answer)
    sys.meta_path.insert(0, NeedsADriver())


def resolve(launch):
    from sglang.srt.eplb.expert_distribution import ExpertDistributionRecorder
    from sglang.srt.layers.moe import initialize_moe_config
    from sglang.srt.layers.moe.fused_moe_triton import layer
    from sglang.srt.layers.moe.token_dispatcher import deepep
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.models import deepseek_v2
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import prepare_server_args

    from sglang_ep.config import EpConfig
    from sglang_ep.patches import series

    deepep.use_deepep = launch.get("deepep", True)
    os.environ.update(launch.get("env", {}))
    if not launch.get("plugin", True):
        os.environ["SGLANG_PLUGINS"] = "none"
    before = [layer.create_moe_dispatcher, ModelRunner.forward, ExpertDistributionRecorder.init_new]
    load_plugins()
    try:
        args = prepare_server_args(launch["argv"])
        args.resolve_once()
        args.check_server_args()
    except (ValueError, AssertionError) as error:
        return {"refused": str(error)}
    publish(args, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    initialize_moe_config()
    moe = deepseek_v2.get_moe_impl_class(None)
    return {
        "arguments": json.loads(json.dumps(args.resolved_dict(), default=repr)),
        "plan": asdict(EpConfig.of(args).plan),
        "layer": moe.__name__,
        "patched": before != [layer.create_moe_dispatcher, ModelRunner.forward, ExpertDistributionRecorder.init_new],
        "plugin loaded": "core.resolve_launch" in series._applied,
    }


def resolve_all(launches, gpu="hopper"):
    """launches: {name: {"argv"}}, with "env", and false for "plugin" or "deepep" to leave one out."""
    with TemporaryDirectory() as folder:
        file = Path(folder, "launches.json")
        file.write_text(json.dumps(launches))
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        subprocess.run([sys.executable, "-m", __name__, file, gpu], env=environment, check=True)
        return json.loads(file.read_text())


if __name__ == "__main__":
    report_gpus(*GPUS[sys.argv[2]])
    import devtools.warm  # noqa: F401

    file = Path(sys.argv[1])
    launches = json.loads(file.read_text())
    # A new process for each, since a patch cannot be taken back.
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        file.write_text(json.dumps(dict(zip(launches, pool.map(resolve, launches.values(), 1), strict=True))))
