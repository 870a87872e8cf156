"""`check`'s resolver, which here also says which layer SGLang would build, and whether anything was patched."""

import functools
import gc
import os

from devtools.forks import skip_libraries_in_hooks
from sglang_ep.check import on_gpus
from sglang_ep.check.resolver import resolver


def resolve_all(launches, gpu="h100"):
    """launches: {name: {"argv"}}, with "env", and false for "deepep" to leave that out."""
    with resolver(gpu, {}, __name__) as resolve:
        return dict(zip(launches, resolve(*launches.values()), strict=True))


def _resolve(launch):
    from sglang.srt import server_args
    from sglang.srt.eplb.expert_distribution import ExpertDistributionRecorder
    from sglang.srt.layers.moe import initialize_moe_config
    from sglang.srt.layers.moe.fused_moe_triton import layer
    from sglang.srt.layers.moe.token_dispatcher import deepep
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.models import deepseek_v2
    from sglang.srt.runtime_context import SpawnRanks, publish

    from sglang_ep.patches import series

    def patched():
        return [layer.create_moe_dispatcher, ModelRunner.forward, ExpertDistributionRecorder.init_new]

    deepep.use_deepep, before = launch.get("deepep", True), patched()
    if "refused" in (reply := on_gpus.describe(args := on_gpus.resolve_arguments(launch))):
        return reply
    publish(args, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    initialize_moe_config()
    return reply | {
        "layer": deepseek_v2.get_moe_impl_class(None).__name__,
        "patched": before != patched(),
        "plugin loaded": "core.launch" in series._applied,
        # As /server_info and the log have them. SGLang 1.0 hides the keys on the way there.
        "shown": repr(
            (getattr(server_args, "redact_server_args_secrets", dict)(reply["arguments"]), args.launch_command)
        ),
    }


@functools.cache
def _keep_forks_from_copying():
    """Another plugin's hooks, and the collector, would touch every page in each launch's fork."""
    skip_libraries_in_hooks()
    gc.freeze()


if __name__ == "__main__":
    os.register_at_fork(before=_keep_forks_from_copying)
    on_gpus.serve(_resolve)
