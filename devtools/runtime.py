"""SGLang's runtime on a few ranks, with no server round it: for testing and timing models and their loader."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch.distributed as dist

from devtools.ports import free_port
from devtools.ranks import run_ranks

# More than two of our runtimes have, so that an older group has no collective under way.
_MOST_GROUPS = 24
# It stays open until the rank ends, since a model reads it while it runs too.
_MODEL_SCOPE = ExitStack()


def on_ranks(model: str | Path, flags: Sequence[str], function: Callable[..., Any], *args: Any, ranks: int = 1) -> list:
    """Each rank's result of function(*args), called where a scheduler would build its model runner."""
    return run_ranks(ranks, _call_in_runtime, model, flags, free_port(), function, args, group=False)


def _call_in_runtime(rank: int, model: str | Path, flags: Sequence[str], port: int, function: Any, args: tuple) -> Any:
    enter_runtime(model, flags, rank, rank, port)
    _end_old_groups()
    return function(*args)


def _end_old_groups() -> None:
    """A test may build dozens of runtimes, and each of their groups has a thread that keeps waking."""
    new_subgroups, groups = dist.new_subgroups, deque[dist.ProcessGroup]()

    def new_in_place_of_the_oldest(*args: Any, **options: Any) -> Any:
        if len(groups) == _MOST_GROUPS:
            dist.destroy_process_group(groups.popleft())
        own, every = new_subgroups(*args, **options)
        groups.append(own)
        return own, every

    dist.new_subgroups = new_in_place_of_the_oldest


def enter_runtime(model: str | Path, flags: Sequence[str], rank: int, local_rank: int, port: int) -> None:
    from sglang.srt.distributed import bootstrap
    from sglang.srt.layers.moe import initialize_moe_config
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import SpawnRanks, get_device, publish
    from sglang.srt.server_args import prepare_server_args

    load_plugins()
    server_args = prepare_server_args(
        ["--model-path", str(model), "--skip-tokenizer-init", "--log-level", "warning", *flags]
    )
    publish(server_args, role="scheduler", ranks=SpawnRanks(world_rank=rank, gpu_id=local_rank))
    initialize_moe_config()
    bootstrap.init_parallel_runtime(server_args=server_args, device=get_device().device, dist_port=port)
    bootstrap.init_layer_runtime(model_config=model_config())


def model_config(folder: str | Path | None = None, **options: Any) -> Any:
    """folder: another checkpoint than the launch's."""
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.runtime_context import get_server_args

    return ModelConfig.from_server_args(get_server_args(), model_path=folder and str(folder), **options)


def choose_shared_experts(config: Any) -> Any:
    """Do what SGLang 1.0 leaves to a runner, before a model is built. Returns the config."""
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.model_loader import loader
    from sglang.srt.runtime_context import get_model

    if resolve := getattr(loader, "resolve_model_shared_experts", None):
        _MODEL_SCOPE.enter_context(get_model().override(shared_experts=resolve(config, LoadConfig())))
    return config


def load_model(folder: str | Path | None = None, **options: Any) -> Any:
    """Built and loaded as a server's is."""
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.model_loader.loader import DefaultModelLoader

    config = choose_shared_experts(model_config(folder, **options))
    return DefaultModelLoader(LoadConfig()).load_model(model_config=config, device_config=DeviceConfig("cpu"))
