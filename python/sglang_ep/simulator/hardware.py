"""The model and the GPU that `simulate` and `report` estimate for, and what fits in that GPU's memory."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from sglang_ep.formats.containers import read_content
from sglang_ep.formats.faults import naming
from sglang_ep.formats.trace import RecordedCosts, RecordedLaunch
from sglang_ep.planning.cost import timings
from sglang_ep.planning.cost.attention import SIZES, Attention, AttentionSizes, attention_of
from sglang_ep.planning.cost.model import CostModel, cpu_cost_model
from sglang_ep.planning.cost.model_shape import CARDS, MODELS, ModelShape, from_config
from sglang_ep.planning.cost.timings import GPUS, Timings
from sglang_ep.requests.cost import first_guess
from sglang_ep.simulator.errors import InputError
from sglang_ep.simulator.inputs import Load

CPU = "cpu"
# NVIDIA's checkpoints say how they are quantised in a file of their own.
CONFIG, QUANTISATION = "config.json", "hf_quant_config.json"
# Each is a model and a GPU.
PRESETS = {"v3-h100": "v3", "v4-pro-h100": "v4-pro", "v4-flash-h100": "v4-flash", "granite-cpu": "granite"}
# For a load of no known model, by its experts.
_STAND_INS = {384: "v4-pro"}
# No balancing is worth a cache so small that it cannot hold a batch.
LEAST_KV_TOKENS = 32768
# An estimate, of 2.6 GiB. A server measures its own, and `status` shows them.
_NCCL_BUFFERS_GB = 2.8


@dataclass(frozen=True)
class Hardware:
    """A model on a kind of GPU.

    gpu: None for the CPU platform. known: the model is the load's, and not only a stand-in for an expert's size.
    sizes: of the model's attention. recorded: the costs in the load's file, unless the user has named a GPU.
    launch: of the server that the load was recorded on.
    """

    model: ModelShape
    gpu: Timings | None
    known: bool
    mem_fraction: float
    sizes: AttentionSizes
    recorded: RecordedCosts | None = None
    launch: RecordedLaunch | None = None

    @classmethod
    def choose(
        cls, load: Load, model: str | None, gpu: str | None, preset: str | None, mem_fraction: float
    ) -> "Hardware":
        if preset and (model or gpu):
            raise InputError(f"--preset {preset} names a model and a GPU already: leave out it, or --model and --gpu")
        model = preset or model
        if model in PRESETS:
            model, gpu = PRESETS[model], gpu or model.rpartition("-")[2]
        launch, counted = load.trace.launch, (len(load.totals), int(load.is_moe.sum()), load.experts)
        fitting = [shape.name for shape in MODELS.values() if shape.fits_load(*counted)]
        fitting.sort(key=lambda name: MODELS[name].moe_layers != counted[1])
        if recorded := not model and launch and launch.config:
            with naming(load.path):
                shape, sizes = _configured(str(launch and launch.model), recorded)
        else:
            shape, sizes = _model(model or (fitting or [_STAND_INS.get(load.experts, "v3")])[0])
        times = None if gpu == CPU or (not gpu and launch and launch.on_cpu) else _gpu(gpu or "h100")
        known = bool(model or recorded or fitting)
        chosen = cls(shape, times, known, mem_fraction, sizes, None if gpu else load.trace.costs, launch)
        if known:
            chosen.require_fit(load)
        return chosen

    @classmethod
    def of(cls, model: str, gpu: str) -> "Hardware":
        shape, sizes = _model(model)
        return cls(shape, _gpu(gpu), True, 1.0, sizes)

    def is_moe(self, load: Load) -> np.ndarray:
        """Say which of a load's layers have experts, [layers]. One that the recorder has missed is not dense."""
        whole = self.known and len(load.totals) == self.model.layers and load.is_moe.sum() < self.model.moe_layers
        return load.is_moe | (whole & (np.arange(len(load.totals)) >= self.model.layers - self.model.moe_layers))

    def require_fit(self, load: Load) -> None:
        shape, layers = self.model, int(load.is_moe.sum())
        if not shape.fits_load(len(load.totals), layers, load.experts):
            raise InputError(
                f"{shape.name} has {shape.moe_layers} MoE layers of {shape.experts} experts, and {load.path} has "
                f"{layers} of {load.experts}: give that model's config.json with --model"
            )

    @property
    def gpu_name(self) -> str:
        return self.gpu.name.lower() if self.gpu else CPU

    @property
    def expert_mb(self) -> float:
        return self.costs("prefill", 1).expert_mb

    def costs(self, phase: str, nodes: int) -> CostModel:
        return CostModel.of(self.gpu, self.model, phase, nodes) if self.gpu else cpu_cost_model(self.model)

    def attention(self, phase: str) -> Attention:
        return attention_of(self.model, self.sizes, phase)

    def dense_us(self, phase: str, tokens: Any) -> Any:
        """Estimate the shared expert of DeepSeek's models, and the dense layers' MLPs, for each layer that there is."""
        model, costs = self.model, self.costs(phase, 1)
        # A dense MLP is about as wide as the experts of one token.
        dense = (model.layers - model.moe_layers) / model.layers * model.top_k
        return (dense + (model.runs_lplb or model.packed_cache)) * (costs.read_us + tokens * costs.route_us)

    def rest_us(self, phase: str, tokens: np.ndarray, context: int) -> np.ndarray:
        """Estimate a rank's own work for each MoE layer: on one prompt's tokens, or on as many requests that decode."""
        attention = self.attention(phase)
        work = (
            attention.of_request(context, tokens) if phase == "prefill" else tokens * attention.of_request(context, 1)
        )
        a_layer = attention.of_batch(work, context) + self.dense_us(phase, tokens)
        return np.asarray(a_layer * self.model.layers / self.model.moe_layers)

    @property
    def transport_gb(self) -> float:
        """What NCCL's point-to-point buffers take on a rank that sends experts."""
        return _NCCL_BUFFERS_GB if self.gpu else 0.0

    def weights_gb(self, ranks: int) -> float:
        """The weights on each rank, with no replicas."""
        return self.model.other_gb + self.model.moe_layers * self.model.experts / ranks * self.expert_mb / 1e3

    def kv_tokens(self, ranks: int, extra_gb: float) -> int | None:
        """What is left for each rank's cache. None if that is not known."""
        if not self.known or not self.gpu:
            return None
        free_gb = self.gpu.memory_gb * self.mem_fraction - self.weights_gb(ranks) - extra_gb
        return max(int(free_gb * 1e9 / self.model.kv_bytes), 0)

    @property
    def recorded_layout(self) -> tuple[int, int] | None:
        """The ranks and the nodes of the server that the load is from, if it spread its experts."""
        if self.launch and self.launch.ranks > 1:
            return self.launch.ranks, self.launch.nodes
        return (len(self.recorded.slowness), self.recorded.nodes) if self.recorded else None

    def usual_ranks(self) -> int:
        """Return the recorded server's, or else the fewest of 8, 16, 32 and 64 that hold the model and a cache."""
        if self.recorded_layout:
            return self.recorded_layout[0]
        caches = {ranks: self.kv_tokens(ranks, 0) for ranks in (8, 16, 32, 64)}
        return next((ranks for ranks, left in caches.items() if left is None or left >= LEAST_KV_TOKENS), 8)

    @property
    def warnings(self) -> list[str]:
        unknown = (
            f"The load is of no model that is known, so its experts are taken to be {self.model.name}'s, and "
            "nothing is checked against the GPU's memory. Give its config.json with --model."
        )
        warnings = [] if self.known else [unknown]
        if (card := CARDS.get(self.gpu_name)) and self.gpu_name not in GPUS:
            warnings.append(f"There are no times for the {self.gpu_name}, so the {card.timed_as}'s stand in.")
        return warnings

    def notes(self, nodes: int) -> list[str]:
        notes = []
        v3 = MODELS["v3"]
        if self.gpu and replace(self.model, name=v3.name, other_gb=v3.other_gb, kv_bytes=v3.kv_bytes) != v3:
            notes.append("The times were measured for DeepSeek-V3 in FP8, and are scaled by size. That is less sure.")
        if self.gpu and nodes > (most := min(max(links) for links in self.gpu.links.values())):
            notes.append(f"DeepEP was measured on at most {most} node(s), and more are taken to be no slower.")
        if not self.gpu and self.model != MODELS["granite"]:
            notes.append("The CPU's times were measured for Granite, and are scaled by size.")
        if self.gpu is GPUS["h200"] and nodes > 1:
            notes.append("Between nodes, the H200's times are the H100's, since none was measured.")
        return notes


def _model(name: str) -> tuple[ModelShape, AttentionSizes]:
    if name.lower() in MODELS:
        return MODELS[name.lower()], SIZES[name.lower()]
    if not (path := Path(name)).exists():
        raise InputError(f"--model {name} is no file, and none of {', '.join(MODELS)}")
    files = read_model_files(path)
    with naming(path / CONFIG if path.is_dir() else path):
        return _configured(name, {"quantization_config": files.get(QUANTISATION)} | files[CONFIG])


def read_model_files(path: Path) -> dict[str, dict[str, Any]]:
    """Return a model's config, and any file of its quantisation, by name. path: the config, or its folder."""
    paths, files = {CONFIG: path / CONFIG if path.is_dir() else path}, {}
    if (beside := paths[CONFIG].with_name(QUANTISATION)).exists():
        paths[QUANTISATION] = beside
    for name, file in paths.items():
        with naming(file):
            if not isinstance(content := read_content(file), dict):
                raise ValueError(f"it is not a model's {name}")
            files[name] = content
    return files


def _configured(name: str, config: dict[str, Any]) -> tuple[ModelShape, AttentionSizes]:
    shape = from_config(name, config)
    try:
        guess = first_guess(config.get("text_config") or config)
    except (KeyError, TypeError) as error:
        raise ValueError(f"the size of its attention cannot be read: {error}") from None
    return shape, AttentionSizes(guess.token / shape.layers, guess.pair / shape.layers)


def _gpu(name: str) -> Timings:
    if name.lower() in GPUS:
        return GPUS[name.lower()]
    if card := CARDS.get(name.lower()):
        return replace(GPUS[card.timed_as], name=name, memory_gb=card.memory_gb)
    if not (path := Path(name)).exists():
        raise InputError(f"--gpu {name} is no file, and none of {', '.join(CARDS)}, {CPU}")
    with naming(path):
        return timings.from_json(read_content(path))
