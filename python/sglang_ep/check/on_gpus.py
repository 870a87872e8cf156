"""The process that resolves launches with eight GPUs reported present. Nothing runs on them.

It takes a list of launches on each line of its input, and answers each line with one.
"""

import contextlib
import importlib
import importlib.abc
import importlib.util
import io
import json
import multiprocessing
import os
import re
import sys
from collections.abc import Callable
from dataclasses import asdict
from importlib.machinery import ModuleSpec
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch

from sglang_ep.config import EpConfig
from sglang_ep.patches import series
from sglang_ep.planning.cost.model_shape import CARDS


class _NeedsADriver(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Stands in for the packages that load libcuda as they are imported."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        stands_in = name.partition(".")[0] in ("sgl_kernel", "deep_ep", "deep_gemm")
        return importlib.util.spec_from_loader(name, self, is_package=True) if stands_in else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return MagicMock(__name__=spec.name, __path__=[], __spec__=spec, __file__=spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


def _report_gpus(name: str) -> None:
    (major, minor), processors, memory_gb, _ = CARDS[name]
    gpu = SimpleNamespace(name=f"NVIDIA {name.upper()}", major=major, minor=minor, multi_processor_count=processors)
    gpu.total_memory = int(memory_gb * 1e9)
    for function, answer in {
        "is_available": True,
        "device_count": 8,
        "current_device": 0,
        "get_device_capability": (major, minor),
        "get_device_name": gpu.name,
        "get_device_properties": gpu,
        "mem_get_info": (gpu.total_memory,) * 2,
    }.items():
        setattr(torch.cuda, function, lambda *_, answer=answer, **__: answer)
    sys.meta_path.insert(0, _NeedsADriver())
    # Otherwise SGLang would ask this host's nvidia-smi for the memory.
    os.environ["PATH"] = os.pathsep.join(
        folder for folder in os.get_exec_path() if not os.path.exists(os.path.join(folder, "nvidia-smi"))
    )


def _import_once() -> None:
    from sglang.srt.environ import envs

    # As the model_registry patch has it, or every stock model would be imported.
    with envs.SGLANG_EXTERNAL_MODEL_PACKAGE.override("sglang_ep.models.common"):
        from sglang.srt.models.registry import ModelRegistry
    # Importing a patch does not apply it.
    patches = (f"sglang_ep.patches.{name}" for name in (*series.ENTRY, *series.ANY_HOST, *series.BALANCER))
    for name in ("sglang.srt.entrypoints.http_server", "sglang_ep.launch.resolve", *patches):
        importlib.import_module(name)
    from sglang.srt.models import deepseek_v2, deepseek_v4

    # To find a class that it lacks, the registry imports every stock model, and would do so for each launch.
    ModelRegistry.models |= {each.__name__: each for each in (*deepseek_v2.EntryClass, *deepseek_v4.EntryClass)}


def resolve_arguments(launch: dict[str, Any]) -> Any:
    """Return SGLang's resolved `ServerArgs`, or why the launch is refused."""
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import prepare_server_args

    os.environ.update(launch.get("env", {}))
    # SGLang's parser prints its refusal, and exits.
    with contextlib.redirect_stderr(printed := io.StringIO()):
        try:
            load_plugins()
            args = prepare_server_args(launch["argv"])
            args.resolve_once()
            args.check_server_args()
        except SystemExit as stop:
            return stop.code if isinstance(stop.code, str) else _parsers_refusal(printed.getvalue())
        # SGLang refuses with exceptions of many kinds.
        except Exception as error:
            return " ".join(str(error).split()) or repr(error)
    return args


def _parsers_refusal(printed: str) -> str:
    """Leave out the value of a flag that is not known, since it may be a key."""
    refusal = printed.rpartition("error: ")[2].strip()
    return re.sub(r"( --[^\s=]+)(?:[ =](?!--)\S*)*", r"\1", refusal) if "unrecognized" in refusal else refusal


def describe(args: Any) -> dict[str, Any]:
    if isinstance(args, str):
        return {"refused": args}
    from sglang_ep.launch.gpu import runner_fault
    from sglang_ep.launch.rule import Launch

    launch = Launch(args, EpConfig.of(args))
    # Our rules refuse such a launch of ours. One of plain SGLang's fails only later.
    fault = None if series.needs_us(args) else runner_fault(launch, ours=False)
    arguments = json.loads(json.dumps(args.resolved_dict(), default=repr))
    return {"arguments": arguments, "runner_fault": fault, "late_fault": _late_fault(launch), **asdict(launch.config)}


def _late_fault(launch: Any) -> str | None:
    """Find what else SGLang would refuse only in a rank, as it loads the model."""
    from sglang_ep.launch.checks import slots_divide

    if launch.args.ep_num_redundant_experts and launch.layout and (why := slots_divide(launch)):
        return f"SGLang {why}"
    try:
        if launch.args.ep_dispatch_algorithm == "lp":
            importlib.import_module("sglang.srt.eplb.lplb_solver").assert_lplb_supported_model(launch.architecture)
    except NotImplementedError:
        return f"SGLang's LPLB (--ep-dispatch-algorithm lp) does not take {launch.architecture}"
    return None


def resolve(launch: dict[str, Any]) -> dict[str, Any]:
    """Return SGLang's `arguments`, `runner_fault`, `late_fault` and our `EpConfig`'s fields; or why it is `refused`."""
    return describe(resolve_arguments(launch))


def serve(answer: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    # Libraries print as they are imported.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    _report_gpus(sys.argv[1])
    _import_once()
    for line in sys.stdin:
        # A new process for each, since a patch cannot be taken back.
        with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
            print(json.dumps(pool.map(answer, json.loads(line), 1)), file=replies, flush=True)


if __name__ == "__main__":
    serve(resolve)
