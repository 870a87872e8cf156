"""Let our loader keep a float32 model's matrices in the checkpoint's precision, from the first byte that it writes."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding

from sglang_ep.kernels.cpu.storage import SUPPORTED_DTYPES
from sglang_ep.layers.linear import GroupedLinear
from sglang_ep.layers.moe.cpu_method import runs_on_cpu

logger = logging.getLogger(__name__)

Store = Callable[[torch.dtype, bool], None]  # (dtype, whether to keep the values)


class Precision:
    """The one dtype of some parameters. Once they have values it can only widen, so nothing is ever rounded."""

    def __init__(self, name: str, stores: Sequence[Store]) -> None:
        self._name, self._stores = name, stores
        self._dtype: torch.dtype | None = None

    def hold(self, dtypes: set[torch.dtype]) -> None:
        """Make room for values of these dtypes."""
        first, *others = dtypes | {self._dtype} if self._dtype else dtypes
        dtype = first if not others and first in SUPPORTED_DTYPES else torch.float32
        if dtype == self._dtype:
            return
        if self._dtype:
            logger.info("%s now takes float32, since %s would round its new values", self._name, self._dtype)
        for store in self._stores:
            store(dtype, self._dtype is not None)
        self._dtype = dtype


def follow_checkpoint_precision(model: torch.nn.Module) -> None:
    module: Any
    for name, module in model.named_modules():
        if isinstance(module, LinearBase | VocabParallelEmbedding | GroupedLinear) and module.weight is not None:
            weight: Any = module.weight
            weight.precision = Precision(name, [partial(_store, weight)])
    # One dtype for all layers, since EPLB moves every layer's experts through the same buffers.
    weights = [weight for module in filter(runs_on_cpu, model.modules()) for weight in module.parameters()]
    experts = Precision("Every expert", [partial(_store, weight) for weight in weights])
    for weight in weights:
        weight.precision = experts


def _store(parameter: torch.Tensor, dtype: torch.dtype, keep_values: bool) -> None:
    parameter.data = parameter.data.to(dtype) if keep_values else torch.empty_like(parameter, dtype=dtype)
