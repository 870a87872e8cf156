"""Match a checkpoint's tensors with the weights that a model takes, and refuse what does not fit."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from sglang.srt.layers.utils import PPMissingLayer

from sglang_ep.models.loading.formats import Weight, is_complete, recognise
from sglang_ep.models.loading.names import ROLES, Naming, unstack
from sglang_ep.models.loading.sharding import shares_of
from sglang_ep.models.loading.shares import WeightShare
from sglang_ep.models.loading.stored import CheckpointError, HeldTensor, StoredTensor

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class Match(NamedTuple):
    weight: Weight
    share: WeightShare


class Matcher:
    """Matches a checkpoint's tensors to the model's weights.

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
