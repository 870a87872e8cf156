"""The mixin that loads a model: match every tensor, settle the precision, copy, and finish."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.utils import PPMissingLayer
from sglang.srt.layers.vocab_parallel_embedding import VocabParallelEmbedding

from sglang_ep.models.loading.formats import Weight, is_complete, recognise
from sglang_ep.models.loading.names import FUSED, ROLES, Naming, unstack
from sglang_ep.models.loading.sharding import WeightShare, shares_of
from sglang_ep.models.loading.stored import CheckpointError, HeldTensor, StoredTensor

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_MOST_READERS = 8

Tensors = Iterable[tuple[str, torch.Tensor | StoredTensor]]


class Match(NamedTuple):
    weight: Weight
    share: WeightShare


class Matcher:
    """Matches a checkpoint's tensors to the model's weights, and refuses what does not fit.

    Use a new one for each load, since the experts' placement may have changed by the next.
    """

    def __init__(self, model: Any, naming: Naming) -> None:
        self._model, self._naming = model, naming
        self._tied = bool(model.config.tie_word_embeddings)
        self._experts = model.get_model_config_for_expert_location(model.config).num_logical_experts
        self._quantization = getattr(model.config, "quantization_config", None) or {}
        self._other_stages = tuple(
            f"{path}." for path, module in model.named_modules() if isinstance(module, PPMissingLayer)
        )
        self._shares: dict[str, list[WeightShare]] = defaultdict(list)
        for name, share in shares_of(model):
            if not name.startswith(model.borrowed_modules):
                self._shares[self._untied(name)].append(share)
        self._pending: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        # Holds descriptions, not tensors, so that a streamed tensor can be freed once it is written.
        self._claimed: dict[tuple[str, str], str] = {}
        self._origins: dict[str, None] = {}

    def add(self, tensor: StoredTensor) -> None:
        self._origins[tensor.origin] = None
        if (renamed := self._naming.ours(tensor.name)) is None:
            return
        for name, part in unstack(renamed, tensor, self._experts):
            key, role = self._key_and_role(name)
            if key not in self._shares:
                if name.startswith(self._other_stages):
                    continue
                raise CheckpointError(f"{tensor} is unexpected: a model of this config has no such tensor")
            if (earlier := self._claimed.get((key, role))) is None:
                self._pending[key][role], self._claimed[key, role] = part, str(part)
            elif not (self._tied and key == _EMBEDDING):
                raise CheckpointError(f"{part} repeats {earlier}")

    def take(self, *, unfinished_too: bool) -> Iterator[Match]:
        """The weights added since the last call, checked. An unfinished one still lacks its scale, or the like."""
        for key in [key for key, parts in self._pending.items() if unfinished_too or is_complete(parts)]:
            parts = self._pending.pop(key)
            shares = self._shares[key]
            weight = self._model.convert_weight(key, recognise(parts, shares[0].shape, self._quantization))
            for share in shares:
                share.check(weight)
                yield Match(weight, share)

    def copy_waiting(self, name: str) -> None:
        """If the named tensor waits for the rest of its weight, copy it: some of SGLang's readers reuse a buffer."""
        for parts in self._pending.values():
            parts |= {role: HeldTensor.of(name, t.whole().clone()) for role, t in parts.items() if t.name == name}

    def require_all(self) -> None:
        claimed = {key for key, _ in self._claimed}
        if missing := [key for key in self._shares if key not in claimed]:
            name, released = missing[0], self._naming.as_released(missing[0])
            spelled = name if released == name else f"{name} ({released} as released)"
            origins = list(self._origins) or ["an empty checkpoint"]
            files = ", ".join(origins) if len(origins) <= 8 else f"{origins[0]} to {origins[-1]}"
            more = f"; so are {len(missing) - 1} more" if len(missing) > 1 else ""
            raise CheckpointError(f"{spelled} is missing from {files}{more}")

    def _untied(self, name: str) -> str:
        return _EMBEDDING if self._tied and name == _HEAD else name

    def _key_and_role(self, name: str) -> tuple[str, str]:
        layer, _, ending = name.rpartition(".")
        if name in self._shares or ending not in ROLES:
            return name, "weight"
        return self._untied(f"{layer}.weight"), ROLES[ending]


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

    def load_weights(self, tensors: Tensors) -> None:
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
        for module in model.modules():
            if isinstance(module, VocabParallelEmbedding) and module.weight is not None:
                # The rows that pad the vocabulary.
                module.weight.data[module.shard_indices.num_org_elements :] = 0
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
