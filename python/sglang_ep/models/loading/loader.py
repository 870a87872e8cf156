"""The mixin that loads a model: match every tensor, settle the precision, copy, and finish."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding

from sglang_ep.models.loading.formats import Weight
from sglang_ep.models.loading.matching import Match, Matcher
from sglang_ep.models.loading.names import FUSED, Naming
from sglang_ep.models.loading.stored import HeldTensor, StoredTensor

Tensors = Iterable[tuple[str, torch.Tensor | StoredTensor]]

_MOST_READERS = 8


class WeightLoaderMixin:
    """The first load must bring every weight. A later one is an update, and may bring any subset."""

    # SGLang's quantisation configs read this, to see through a fused layer's name.
    packed_modules_mapping = {name: list(parts) for name, parts in FUSED.items()}  # noqa: RUF012

    checkpoint_naming: Naming
    # Their weights are another model's, which loads them.
    borrowed_modules: tuple[str, ...] = ()
    _filled = False

    def convert_weight(self, name: str, weight: Weight) -> Weight:
        """A chance to load a weight in another format than it is stored in."""
        return weight

    def check_checkpoint(self, tensors: Tensors) -> None:
        """Raise the error that loading these tensors as a whole checkpoint would, and change nothing."""
        for _ in self._matches(tensors, require_all=True):
            pass

    def load_checkpoint(self, tensors: Tensors) -> None:
        readers = min(len(os.sched_getaffinity(0)), _MOST_READERS)
        with ThreadPoolExecutor(readers) as pool:
            for matches in self._matches(tensors, require_all=not self._filled):
                _settle_precision(matches)
                copies = [copy for weight, share in matches for copy in share.copies(weight)]
                # In turn, so that together the readers go through the files in order.
                list(pool.map(_run, [copies[first::readers] for first in range(min(readers, len(copies)))]))
        self.post_load_weights()

    def _matches(self, tensors: Tensors, *, require_all: bool) -> Iterator[list[Match]]:
        """Tensors that are still on disk, or in a list, come as one batch, checked before any is written.

        A stream of tensors in memory cannot wait for that, and each weight comes as soon as it is whole.
        """
        matcher = Matcher(self, self.checkpoint_naming)
        for name, tensor in tensors:
            matcher.add(tensor if isinstance(tensor, StoredTensor) else HeldTensor.of(name, tensor))
            if isinstance(tensor, torch.Tensor) and not isinstance(tensors, Sequence):
                yield list(matcher.take(unfinished_too=False))
                matcher.copy_waiting(name)
        matches = list(matcher.take(unfinished_too=True))
        if require_all:
            matcher.require_all()
        yield matches

    def post_load_weights(self) -> None:
        """SGLang's loaders that fill the parameters themselves, such as `--load-format dummy`, call this too."""
        model: Any = self
        _zero_vocabulary_padding(model)
        self._filled = True


def _settle_precision(matches: list[Match]) -> None:
    """Where the platform lets a parameter keep the checkpoint's precision, it is told what that is."""
    needed: dict[Any, set[torch.dtype]] = {}
    for weight, share in matches:
        for parameter in share.parameters:
            if precision := getattr(parameter, "precision", None):
                needed.setdefault(precision, set()).add(weight.exact_dtype)
    for precision, dtypes in needed.items():
        precision.hold(dtypes)


def _run(copies: list[Callable[[], None]]) -> None:
    for copy in copies:
        copy()


def _zero_vocabulary_padding(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, VocabParallelEmbedding) and module.weight is not None:
            module.weight.data[module.shard_indices.num_org_elements :] = 0
