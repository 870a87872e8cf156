"""The other layouts, architectures and checkpoint formats, each served once."""

import pytest

from devtools.server import DP_ATTENTION, serve
from support import formats
from support.checkpoints import DEEPSEEK_CONFIGS, random_prompts, write_checkpoint
from support.oracle import COPY_EAGERLY, REBALANCE_OFTEN, SMALL_MODEL, Oracle, rebalances

pytestmark = pytest.mark.slow

NO_ALL_TO_ALL = (*DP_ATTENTION, "--ep-size", "2", *REBALANCE_OFTEN)
DEEPEP = ("--tp", "2", "--moe-a2a-backend", "deepep", *REBALANCE_OFTEN)
FUSED = "--enforce-shared-experts-fusion"
PLAIN_ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 500.0}}

VARIANTS = {
    "v2 greedy, with a query LoRA": (
        "v2",
        {"topk_method": "greedy", "n_group": None, "topk_group": None, "q_lora_rank": 24} | PLAIN_ROPE,
        (*DEEPEP, "--moe-dense-tp-size", "1"),
    ),
    "v3 in a pipeline, head tied": (
        "v3",
        {"tie_word_embeddings": True},
        ("--pp-size", "2", "--tp", "2", *COPY_EAGERLY),
    ),
    "v3 fused, with no all-to-all": (
        "v3",
        {"rope_interleave": False, "norm_topk_prob": False},
        (*NO_ALL_TO_ALL, FUSED),
    ),
    "v4 in a pipeline": ("v4", {"sliding_window": 128}, ("--pp-size", "2")),
    "v4 with no all-to-all": ("v4", {"compress_ratios": [128, 4, 4, 0], "scoring_func": "sigmoid"}, NO_ALL_TO_ALL),
    "v4 fused, under MoonEP": ("v4", {}, ("--tp", "2", *COPY_EAGERLY, *REBALANCE_OFTEN, FUSED)),
}


def check(checkpoint, reference, flags, **options):
    with serve(checkpoint, (*flags, *SMALL_MODEL), **{"forked": True} | options) as server:
        (oracle := Oracle(reference)).check(server, random_prompts([1, 33, 301]), 12)
        if "--pp-size" in flags and oracle.model.config.model_type == "deepseek_v3":
            oracle.check_override(server)
        assert (rebalances(server) > 0) == ("--enable-eplb" in flags)


@pytest.mark.parametrize("variant", VARIANTS)
def test_greedy_tokens_equal_transformers(variant, tmp_path):
    family, changes, flags = VARIANTS[variant]
    checkpoint = write_checkpoint(DEEPSEEK_CONFIGS[family](**changes), tmp_path)
    check(checkpoint, checkpoint, flags)


@pytest.mark.parametrize(
    ("name", "flags"),
    [("fp8", (*DP_ATTENTION, *COPY_EAGERLY)), ("int8 channel", ("--quantization", "w8a8_int8")), ("awq", ())],
)
def test_a_quantised_v3_gives_the_tokens_of_its_dequantised_values(name, flags, tmp_path):
    source = write_checkpoint(DEEPSEEK_CONFIGS["v3"](q_lora_rank=64), tmp_path / "source")
    check(*formats.quantise(source, name, tmp_path), flags)


def test_v4_as_deepseek_releases_it_started_as_a_user_would(tmp_path):
    source = write_checkpoint(DEEPSEEK_CONFIGS["v4"](), tmp_path / "source")
    quantised, reference = formats.quantise(source, "fp4", tmp_path)
    flags = (*DP_ATTENTION, *COPY_EAGERLY, *REBALANCE_OFTEN)
    check(formats.as_deepseek_releases_v4(quantised), reference, flags, forked=False)
