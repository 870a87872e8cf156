"""One MoE layer in prefill: plain DeepEP and SGLang's `lp`, beside `balanced` and `moonep`, as the skew grows.

    torchrun --standalone --nproc-per-node 8 -m benchmark.bench_dispatch

On GPUs the layer is DeepSeek-V3's, in FP8. With none it is a small one on the CPU platform, and has no `lp`.
Plain dispatch is SGLang's `dynamic`. Ours are timed with a step's counting, which a server's layers share.

Expert popularity is lognormal, and maxvio is the hottest expert's load over the mean, less one. The placement
is fitted to the same popularity with `--drift` of it redrawn. The contenders take turns on each step's routes.
"""

import argparse
import os
import time
from collections.abc import Callable
from dataclasses import replace
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torch.distributed as dist
from scipy.optimize import brentq
from transformers import DeepseekV3Config

from devtools.runtime import enter_runtime, model_config
from sglang_ep import plan_placement
from sglang_ep.config import EpConfig

MAXVIOS, WARM_UP = (0.2, 1, 10, 20), 6
ON_GPU = torch.cuda.is_available()
# experts, redundant, top_k, hidden, width, and a rank's tokens
EXPERTS, REDUNDANT, TOP_K, HIDDEN, WIDTH, TOKENS = (
    (256, 32, 8, 7168, 2048, 4096) if ON_GPU else (64, 4, 2, 512, 256, 1024)
)


def popularity(draws: np.ndarray, maxvio: float) -> np.ndarray:
    """draws: [experts] standard normal. Returns each expert's chance of being among a token's."""

    def shares(sigma: float) -> np.ndarray:
        weights = np.exp(sigma * (draws - draws.max()))
        return weights / weights.mean()

    return shares(brentq(lambda sigma: shares(sigma).max() - 1 - maxvio, 0, 100)) * TOP_K / len(draws)


def draw_routes(rng: np.random.Generator, chances: np.ndarray, tokens: int) -> np.ndarray:
    """[tokens, top_k] by systematic sampling, which gives distinct experts with exactly these chances."""
    order = rng.random((tokens, len(chances))).argsort(axis=1)
    points = rng.random((tokens, 1)) + np.arange(TOP_K)
    picks = (chances[order].cumsum(axis=1)[:, None, :-1] <= points[..., None]).sum(axis=2)
    return np.take_along_axis(order, picks, axis=1)


def build_layer(placement: np.ndarray, device: torch.device) -> torch.nn.Module:
    """An expert has the same random weights in every slot, so that outputs can be compared."""
    from sglang.srt.layers.moe.ep_moe.layer import get_moe_impl_class
    from sglang.srt.layers.quantization.fp8 import Fp8Config

    from sglang_ep.layers.moe.layout import loaded_experts

    with device:
        layer = get_moe_impl_class(None)(
            **{"num_experts": len(placement), "top_k": TOP_K, "hidden_size": HIDDEN, "intermediate_size": WIDTH},
            layer_id=0,
            params_dtype=torch.bfloat16 if ON_GPU else torch.float32,
            quant_config=Fp8Config(True, weight_block_size=[128, 128]) if ON_GPU else None,
        )
    for row, expert in enumerate(loaded_experts(layer)[dist.get_rank()]):
        torch.manual_seed(expert)
        for name, parameter in layer.named_parameters():
            parameter.data[row] = 1 if "scale" in name else torch.randn(parameter.shape[1:], device=device) / 32
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def contenders(placement: np.ndarray, slots: int, nodes: int, device: torch.device) -> dict[str, Callable]:
    """Each takes tokens, their experts and their weights, and gives the layer's output."""
    from sglang.srt.eplb import expert_location_dispatch as dispatch
    from sglang.srt.eplb.expert_location import get_global_expert_location_metadata
    from sglang.srt.eplb.lplb_solver import LPLBSolver
    from sglang.srt.layers.moe.topk import StandardTopKOutput, TopK
    from sglang.srt.runtime_context import get_parallel, get_server_args

    from sglang_ep.kernels.balance import Tokens
    from sglang_ep.runtime import EpRuntime
    from sglang_ep.runtime.sglang_eplb import switch_layer

    metadata, config = get_global_expert_location_metadata(), EpConfig.of(get_server_args())
    switch_layer(metadata, 0, placement, rank=dist.get_rank(), nodes=nodes)
    info = dispatch.ExpertLocationDispatchInfo.init_new(0)

    def run(layer: torch.nn.Module, place: Callable) -> Callable:
        return lambda hidden, ids, weights: layer(hidden, StandardTopKOutput(weights, place(ids), None))

    def sglangs(algorithm: str, solve: Callable = lambda _: None) -> Callable:
        chosen = replace(info, ep_dispatch_algorithm=algorithm)
        return run(plain, lambda ids: dispatch.topk_ids_logical_to_physical(ids, chosen, solve(ids)))

    def ours(plan: str | None) -> tuple[torch.nn.Module, Callable]:
        """plan: MoonEP's, if it runs."""
        options = {"moonep_prefetch_slots": slots, "moonep_plan": plan or config.moonep_plan}
        replace(config, **options, plan=replace(config.plan, moonep=bool(plan))).attach_to(get_server_args())
        # The contender before has left its slots there.
        metadata.prefetched_experts = None
        layer = build_layer(placement, device)
        runtime = EpRuntime(torch.nn.ModuleList([layer, TopK(TOP_K, layer_id=0)]), model_config())
        balanced = run(
            layer,
            lambda ids: runtime.balancer.rewrite(0, ids, Tokens(), prefill=runtime.rank.balances_batch(True)).rows,
        )

        def step(hidden: torch.Tensor, *routes: torch.Tensor) -> torch.Tensor:
            runtime.before_step(len(hidden), prefill=True)
            output = balanced(hidden, *routes)
            runtime.after_step()
            return output

        return layer, step

    plain, balanced = ours(None)
    entries = {"plain": sglangs("dynamic")}
    if ON_GPU:
        maps = metadata.physical_to_logical_map, metadata.logical_to_all_physical_map
        replicas = metadata.logical_to_all_physical_map_num_valid[0]
        solver = LPLBSolver(maps[0][0], maps[1][0], metadata.ep_size, get_parallel().moe_ep_group, replicas)
        entries["lp"] = sglangs("lp", solver.solve)
    return entries | {"balanced": balanced} | {plan: ours(plan)[1] for plan in ("ahead", "exact")}


def measure(maxvio: float, args: argparse.Namespace, nodes: int, device: torch.device) -> str:
    earlier, noise = np.random.default_rng(0).standard_normal((2, EXPERTS))
    chances = popularity((1 - args.drift) ** 0.5 * earlier + args.drift**0.5 * noise, maxvio)
    (placement,) = plan_placement(popularity(earlier, maxvio)[None], ranks=dist.get_world_size(), redundant=REDUNDANT)
    entries, rng = contenders(placement, args.slots, nodes, device), np.random.default_rng(dist.get_rank())
    seconds = dict.fromkeys(entries, 0.0)

    def now() -> float:
        torch.get_device_module(device).synchronize()
        dist.barrier()
        return time.perf_counter()

    for step in range(-WARM_UP, args.steps):
        ids = torch.from_numpy(draw_routes(rng, chances, args.tokens)).int().to(device)
        hidden = torch.randn(args.tokens, HIDDEN, dtype=torch.bfloat16 if ON_GPU else torch.float32, device=device)
        weights, outputs = torch.rand(ids.shape, device=device), {}
        for name in np.roll(list(entries), step):
            tokens, started = hidden.clone(), now()
            outputs[name] = entries[name](tokens, ids, weights).float()
            seconds[name] += (now() - started) * (step >= 0)
        for name, output in outputs.items():
            if not (output - outputs["plain"]).norm() < 0.02 * output.norm():
                raise RuntimeError(f"{name} and plain dispatch give different results")

    ratios = (f"{name} {seconds['plain'] / seconds[name]:.2f}x" for name in list(entries)[1:])
    return f"maxvio {maxvio:4}: plain {seconds['plain'] / args.steps * 1e3:.2f} ms; {'; '.join(ratios)}"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tokens", type=int, default=TOKENS, help="a step, on each rank")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--slots", type=int, default=EpConfig.moonep_prefetch_slots)
    parser.add_argument("--drift", type=float, default=0.5, help="from 0, a perfect placement, to 1, a blind one")
    args = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this with torchrun")
    rank, local_rank, ranks, local_ranks = (
        int(os.environ[name]) for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    )
    flags = (
        f"--tp {ranks} --moe-a2a-backend moonep --deepep-mode normal --ep-dispatch-algorithm dynamic "
        f"--ep-num-redundant-experts {REDUNDANT} --nnodes {ranks // local_ranks} --node-rank {rank // local_ranks} "
        f"--dist-init-addr {os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    )
    with TemporaryDirectory() as folder:
        shape = {"n_routed_experts": EXPERTS, "num_hidden_layers": 1, "first_k_dense_replace": 0}
        DeepseekV3Config(**shape, dtype="bfloat16", architectures=["DeepseekV3ForCausalLM"]).save_pretrained(folder)
        enter_runtime(folder, flags.split(), rank, local_rank, int(os.environ["MASTER_PORT"]))

        from sglang.srt.eplb import expert_location
        from sglang.srt.layers.dp_attention import set_is_extend_in_batch

        metadata = expert_location.compute_initial_expert_location_metadata(model_config(), rank)
        expert_location.set_global_expert_location_metadata(metadata)
        set_is_extend_in_batch(True)
        for maxvio in MAXVIOS:
            line = measure(
                maxvio, args, ranks // local_ranks, torch.device("cuda", local_rank) if ON_GPU else torch.device("cpu")
            )
            if rank == 0:
                print(line, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
