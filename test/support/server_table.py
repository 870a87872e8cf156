"""The servers of `test_servers.py`. Rather than add a server for a new setting, give the setting to a row or two."""

from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import torch

from devtools.server import DP_ATTENTION
from support import formats, journal
from support.checkpoints import DEEPSEEK_CONFIGS, RELEASED_V3_KEYS, write_checkpoint
from support.nextn import write_nextn_checkpoint
from support.oracle import COPY_EAGERLY, EXACT, INCREMENTAL, KEEP_MOVING, REBALANCE_OFTEN, SHARED, SMALL_MODEL
from support.overlap import log_overlapped_steps
from support.slot_faults import delay_copies

# As DeepSeek's released configs have them. SGLang's file has no bias in attention.
_STOCK_KEYS = {"v2": {"moe_layer_freq": 1, "scoring_func": "softmax", "attention_bias": False}, "v3": RELEASED_V3_KEYS}
# A chunk is whole pages, and V4's page is 256 tokens. V2's rows have an all-to-all beside attention TP. SGLang pads
# their batches to an even size, and its buffer for the returned routes takes one chunk.
_CHUNK = {"v2": 202, "v3": 101, "v4": 256}


class Checkpoint(NamedTuple):
    """reference: the same values, in a form that transformers reads."""

    served: Path
    reference: Path


@dataclass(frozen=True)
class Setup:
    """One server.

    config: changes to the family's. form: a key of `FORMATS`. dense: a draft's checkpoint has so many dense layers.
    late_copies: each copy into a prefetch slot is held up. forked: False starts it as a user does.
    """

    family: str
    own_flags: tuple[str, ...]
    config: dict = field(default_factory=dict)
    form: str | None = None
    dense: int = 1
    late_copies: bool = False
    forked: bool = True
    each_release: bool = False

    def has(self, word):
        return word in self.own_flags

    def value(self, flag, default=None):
        return dict(pairwise(self.own_flags)).get(flag, default)

    @property
    def stock(self):
        return self.has("--ep-model-files")

    @property
    def guesses(self):
        """The draft's in a step, or 0 with no draft."""
        return int(self.value("--speculative-num-steps", 0))

    @property
    def pipeline(self):
        return self.has("--pp-size")

    @property
    def two_batches(self):
        return self.has("--enable-two-batch-overlap")

    @property
    def sglangs_eplb(self):
        return self.has("--enable-eplb") and not self.has("incremental")

    @property
    def keeps_moving(self):
        """It plans for the counts alone, and so is nearly always in the middle of a migration."""
        return self.has("--ep-crossing-cost")

    @property
    def by_time(self):
        """It plans from its sampled tokens, and any rank may compute the shared expert."""
        return self.has("--enable-waterfill")

    @property
    def keeps_journal(self):
        return self.keeps_moving and self.forked

    @property
    def returns_routes(self):
        return not (self.two_batches or self.pipeline or self.guesses)

    @property
    def flags(self):
        flags = (*self.own_flags, *SMALL_MODEL, "--enable-metrics")
        if self.by_time:
            # SGLang takes embeddings only without the cache.
            flags += ("--disable-radix-cache",)
        else:
            # SGLang divides the size among the replicas.
            flags += ("--chunked-prefill-size", str(_CHUNK[self.family] * int(self.value("--attn-dp-size", 1))))
        if self.keeps_moving:
            flags += ("--enable-expert-distribution-metrics", "--eplb-save-placement", "placement.json")
        if not self.pipeline and not self.has("--enable-eplb"):
            flags += ("--expert-distribution-recorder-mode", "stat")
        return flags + ("--enable-return-routed-experts",) * self.returns_routes

    def prepare(self):
        """Called in a forked server's launcher."""
        log_overlapped_steps()
        if self.late_copies:
            delay_copies()
        if self.keeps_journal:
            journal.keep_journal()

    def write(self, folder, seed=0, dtype=torch.bfloat16, **options):
        """dtype, options: `write_checkpoint`'s, which a draft's checkpoint does not take."""
        if self.guesses:
            return Checkpoint(*[write_nextn_checkpoint(folder, seed, self.dense)] * 2)
        config = DEEPSEEK_CONFIGS[self.family](**(_STOCK_KEYS[self.family] if self.stock else {}) | self.config)
        source = write_checkpoint(config, folder / "source", seed, dtype, **options)
        if not self.form:
            return Checkpoint(source, source)
        served, reference = formats.quantise(source, self.form, folder)
        return Checkpoint(formats.as_deepseek_releases_v4(served) if self.family == "v4" else served, reference)


def _draft(guesses):
    return ("--speculative-algorithm", "NEXTN", "--speculative-num-steps", str(guesses))


_TP, _EP, _PIPELINE = ("--tp", "2"), ("--ep-size", "2"), ("--pp-size", "2")
_DENSE_ALONE = ("--moe-dense-tp-size", "1")
_THREE_RANKS = ("--tp", "3", "--attn-dp-size", "3", *_DENSE_ALONE, "--enable-dp-lm-head")
_DEEPEP = ("--moe-a2a-backend", "deepep")
_BALANCED, _STATIC = ((*_DEEPEP, "--ep-dispatch-algorithm", name) for name in ("balanced", "static"))
_STOCK, _FUSED, _TWO_BATCHES = (
    ("--ep-model-files", "sglang"),
    "--enforce-shared-experts-fusion",
    "--enable-two-batch-overlap",
)
_BY_COUNTS, _BY_TIME = (*INCREMENTAL, *KEEP_MOVING), (*INCREMENTAL, "--enable-waterfill")
# With the replicas alone, two ranks would seldom need slots.
_NO_REPLICAS = ("--ep-num-redundant-experts", "0")
# Each layer differs, and has an expert three times on one rank.
_PLACEMENT = [[layer, layer, layer, *range(15, -1, -1), 9] for layer in range(4)]
_PLACED = ("--init-expert-location", f'{{"physical_to_logical_map": {_PLACEMENT}}}')
_GREEDY_V2 = {"topk_method": "greedy", "n_group": None, "topk_group": None, "q_lora_rank": 24}
_GREEDY_V2["rope_parameters"] = {"rope_type": "default", "rope_theta": 500.0}
# Blocks of scales need this width.
_WHOLE_BLOCKS = {"q_lora_rank": 64}

# fmt: off
SETUPS = {
    # With no EPLB.
    "v3, int8, one rank": Setup("v3", ("--quantization", "w8a8_int8"), _WHOLE_BLOCKS, "int8 channel"),
    "v2, tp": Setup("v2", _TP),
    "v4, pipeline": Setup("v4", _PIPELINE, {"sliding_window": 128}),
    "v3, awq, head tied, pipeline, moonep": Setup(
        "v3", (*_PIPELINE, *_TP, *COPY_EAGERLY), _WHOLE_BLOCKS | {"tie_word_embeddings": True}, "awq"),

    # Under SGLang's EPLB.
    "v2, moonep": Setup("v2", (*DP_ATTENTION, *COPY_EAGERLY, *REBALANCE_OFTEN)),
    "v2 greedy, tp, deepep": Setup("v2", (*_TP, *_DEEPEP, *_DENSE_ALONE, *REBALANCE_OFTEN), _GREEDY_V2),
    "v4, fused, tp, moonep exact": Setup(
        "v4", (*_TP, *COPY_EAGERLY, *EXACT, *REBALANCE_OFTEN, _FUSED), late_copies=True),
    "SGLang's v3, placed, moonep": Setup("v3", (*_STOCK, *DP_ATTENTION, *COPY_EAGERLY, *REBALANCE_OFTEN, *_PLACED)),
    "v3, draft, tp, no all-to-all": Setup("v3", (*_draft(2), *_TP, *_EP, *REBALANCE_OFTEN)),

    # Incremental, by counts. The static one counts its routes in the recorder, and the rest in the balancer.
    "v4 as released, started as a user does": Setup(
        "v4", (*DP_ATTENTION, *_BALANCED, "--deepep-mode", "normal", *_BY_COUNTS), form="fp4", forked=False),
    "v4, sigmoid, fused, no all-to-all": Setup(
        "v4", (*DP_ATTENTION, *_EP, *_BY_COUNTS, _FUSED),
        {"compress_ratios": [128, 4, 4, 0], "scoring_func": "sigmoid"}),
    "v2, four ranks, static": Setup("v2", ("--tp", "4", "--attn-dp-size", "2", *_STATIC, *_BY_COUNTS)),
    "v3, fp8, fused, moonep": Setup(
        "v3", (*DP_ATTENTION, *COPY_EAGERLY, *_BY_COUNTS, _FUSED),
        _WHOLE_BLOCKS | {"rope_interleave": False, "norm_topk_prob": False}, "fp8"),
    "SGLang's v3, no all-to-all": Setup("v3", (*_STOCK, *DP_ATTENTION, *_EP, *_BY_COUNTS)),

    # Incremental, by time.
    "v4, moonep shared": Setup(
        "v4", (*DP_ATTENTION, *COPY_EAGERLY, *SHARED, *_BY_TIME), late_copies=True, each_release=True),
    "v2, three ranks": Setup(
        "v2", (*_THREE_RANKS, *_BY_TIME, "--ep-num-redundant-experts", "5"), _STOCK_KEYS["v2"], each_release=True),
    "SGLang's v2, tp": Setup("v2", (*_STOCK, *_TP, *_DENSE_ALONE, *_BY_TIME), each_release=True),
    "SGLang's v3, two batches": Setup("v3", (*_STOCK, *DP_ATTENTION, _TWO_BATCHES, *_BY_TIME), each_release=True),

    # Incremental, with a draft. Chains of three tokens over two attention ranks need padding.
    "v3, draft, moonep": Setup(
        "v3", (*_draft(3), *DP_ATTENTION, *COPY_EAGERLY, *INCREMENTAL, *_NO_REPLICAS),
        dense=0, late_copies=True, each_release=True),
    "v3, draft, padded, moonep exact and shared": Setup(
        "v3", (*_draft(2), *_TP, *COPY_EAGERLY, *EXACT, *SHARED, *INCREMENTAL), late_copies=True),
    "SGLang's v3, draft, two batches": Setup(
        "v3", (*_STOCK, *_draft(2), *DP_ATTENTION, *_BALANCED, _TWO_BATCHES, "--ep-transport", "torch", *INCREMENTAL),
        each_release=True),
}
# fmt: on
