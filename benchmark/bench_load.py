"""Load time and peak memory of our DeepSeek-V3 file, beside SGLang's own file and loader.

    python -m benchmark.bench_load

The checkpoint is random, with V3's 256 experts and its names, in BF16. Every load has a process of its own, and the
files are in the page cache.
"""

import argparse
import json
import re
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, DeepseekV3Config
from transformers.core_model_loading import revert_weight_conversion

from devtools import forks
from devtools.runtime import choose_shared_experts, load_model, model_config, on_ranks

SHARD_BYTES = 2**30
LAYOUTS = {"1 rank": (1, ()), "TP 2": (2, ("--tp", "2")), "EP 2": (2, ("--tp", "2", "--ep-size", "2"))}


class Load(NamedTuple):
    """In bytes: the rank's parameters; how far its resident memory rose; and what it asked `read` for."""

    seconds: float
    weights: int
    peak: int
    read: int


def write_v3(folder: Path, *, layers: int, hidden: int, width: int, vocabulary: int) -> None:
    config = DeepseekV3Config(
        architectures=["DeepseekV3ForCausalLM"],
        dtype=torch.bfloat16,
        vocab_size=vocabulary,
        num_hidden_layers=layers,
        first_k_dense_replace=1,
        hidden_size=hidden,
        intermediate_size=9 * width,
        moe_intermediate_size=width,
        num_attention_heads=hidden // 64,
        num_key_value_heads=hidden // 64,
        q_lora_rank=hidden // 4,
        moe_layer_freq=1,
        topk_method="noaux_tc",
        scoring_func="sigmoid",
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    shapes = revert_weight_conversion(model, model.state_dict())
    noise = torch.randn(max(tensor.numel() for tensor in shapes.values()), dtype=torch.bfloat16)
    weight_map, written = {}, 0
    for name, tensor in shapes.items():
        weight_map[name] = f"model-{written // SHARD_BYTES:05}.safetensors"
        written += tensor.numel() * noise.itemsize
    for file in set(weight_map.values()):
        names = (name for name in shapes if weight_map[name] == file)
        save_file(
            {name: noise[: shapes[name].numel()].view(shapes[name].shape).clone() for name in names}, folder / file
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def _counter(file: str, name: str) -> int:
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self", file).read_text())[1])


def measure_load() -> Load:
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.model_loader.loader import _initialize_model

    # Once with no memory behind it, so that the imports and first calls are not counted.
    with torch.device("meta"):
        _initialize_model(choose_shared_experts(model_config()), LoadConfig())
    Path("/proc/self/clear_refs").write_text("5")
    resident, read, start = _counter("status", "VmRSS"), _counter("io", "rchar"), time.perf_counter()
    model = load_model()
    return Load(
        time.perf_counter() - start,
        sum(parameter.nbytes for parameter in model.parameters()),
        (_counter("status", "VmHWM") - resident) * 1024,
        _counter("io", "rchar") - read,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, default=5, help="each MoE layer takes 0.8 GB")
    parser.add_argument("--repeats", type=int, default=6)
    args = parser.parse_args()

    forks.preload_sglang()
    with TemporaryDirectory() as name:
        folder = Path(name)
        write_v3(folder, layers=args.layers, hidden=2048, width=256, vocabulary=32000)
        print(f"{sum(file.stat().st_size for file in folder.iterdir()) / 1e9:.2f} GB")
        for layout, (ranks, flags) in LAYOUTS.items():
            runs = {"plugin": [], "sglang": []}
            # Neither always goes first.
            for files in (
                sorted(runs, reverse=bool(repeat % 2))[turn] for repeat in range(args.repeats) for turn in (0, 1)
            ):
                launch = (*flags, "--dtype", "bfloat16", "--ep-model-files", files)
                runs[files].append(max(on_ranks(folder, launch, measure_load, ranks=ranks)))
            seconds = {files: statistics.median(load.seconds for load in loads) for files, loads in runs.items()}
            for files, loads in runs.items():
                peak = max(load.peak / load.weights for load in loads)
                print(
                    f"{layout}, {files}: {seconds[files]:.2f} s; peak {peak:.2f}x its {loads[0].weights / 1e9:.2f} GB"
                )
            print(f"{layout}: {seconds['sglang'] / seconds['plugin']:.2f}x as fast as SGLang's")


if __name__ == "__main__":
    main()
