"""A checkpoint that does not fit stops the load, with the tensor's name and the file's."""

import json

import pytest
import torch

from devtools.runtime import load_model, on_ranks
from support import formats
from support.checkpoints import DEEPSEEK_CONFIGS, granite_config, write_checkpoint

pytestmark = pytest.mark.slow

ATTENTION, EXPERT = "model.layers.2.self_attn", "model.layers.3.mlp.experts.15.up_proj"
TABLE = "layers.1.ffn.gate.tid2eid"


def drop(_):
    return None


# The checkpoint, the tensor to change, how, and the cause. The tensor named is the changed one, unless one is given.
FAULTS = {
    "a missing norm": ("v3", "model.norm.weight", drop, "is missing"),
    "a missing part of a fused layer": ("v3", f"{ATTENTION}.q_a_proj.weight", drop, "is missing"),
    "a missing expert": ("v3", f"{EXPERT}.weight", drop, "is missing"),
    "a missing router bias": ("v3", "model.layers.1.mlp.gate.e_score_correction_bias", drop, "is missing"),
    "a missing bias": ("v2", f"{ATTENTION}.o_proj.bias", drop, "is missing"),
    "a missing V4 tensor": ("v4", "layers.3.attn.indexer.compressor.wgate.weight", drop, "is missing"),
    "a missing V4 expert": ("v4", "layers.0.ffn.experts.3.w1.weight", drop, "is missing"),
    "a missing Granite key": ("granite", f"{ATTENTION}.k_proj.weight", drop, "is missing"),
    "an extra tensor": ("v3", f"{ATTENTION}.q_proj.weight", lambda _: torch.ones(2, 2), "is unexpected"),
    "an extra expert": ("v3", "model.layers.3.mlp.experts.16.up_proj.weight", lambda _: torch.ones(2), "is unexpected"),
    "a layer past NextN's": ("v3", "model.layers.5.enorm.weight", lambda _: torch.ones(2), "is unexpected"),
    "one name twice": ("v4", "model.layers.0.self_attn.sinks", lambda _: torch.ones(4), "repeats"),
    "too many rows": ("v3", f"{ATTENTION}.q_b_proj.weight", lambda old: old.repeat(2, 1), "has shape [192, 48]"),
    "a transposed kv_b_proj": ("v3", f"{ATTENTION}.kv_b_proj.weight", lambda old: old.T, "has shape [32, 160]"),
    "a short vocabulary": ("v3", "lm_head.weight", lambda old: old[1:], "has shape [300, 64]"),
    "a short stack": (
        "granite",
        "model.layers.0.block_sparse_moe.input_linear.weight",
        lambda old: old[1:],
        "8 experts",
    ),
    "a table of floats": ("v4", TABLE, lambda old: old.float(), "needs torch.int32"),
    "an expert out of range": ("v4", TABLE, lambda old: old + 1, "there are 16 experts"),
    "no scale": ("fp8", f"{EXPERT}.weight_scale_inv", drop, "its scale is missing", f"{EXPERT}.weight"),
    "no weight": ("fp8", f"{EXPERT}.weight", drop, "a weight that the checkpoint", f"{EXPERT}.weight_scale_inv"),
    "a misshapen scale": ("fp8", f"{EXPERT}.weight_scale_inv", lambda old: old.repeat(2, 1), "has shape [2, 1]"),
    "a stray scale": ("v3", f"{EXPERT}.weight_scale_inv", lambda _: torch.ones(1, 1), "is unexpected beside"),
    "no zero points": ("awq", f"{EXPERT}.qzeros", drop, "its qzeros is missing", f"{EXPERT}.qweight"),
}


def try_each(folders):
    messages = {}
    for name, folder in folders.items():
        try:
            load_model(folder)
            messages[name] = "loaded"
        except ValueError as error:
            messages[name] = str(error)
    return messages


@pytest.fixture(scope="module")
def refusals(tmp_path_factory):
    new = tmp_path_factory.mktemp
    configs = DEEPSEEK_CONFIGS | {"granite": granite_config}
    sources = {name: write_checkpoint(config(), new(name)) for name, config in configs.items()}
    formats.as_deepseek_releases_v4(sources["v4"])
    wider = write_checkpoint(configs["v3"](q_lora_rank=64), new("wider"))
    sources |= {name: formats.quantise(wider, name, new(name))[0] for name in ("fp8", "awq")}

    folders = {}
    for fault, (source, name, change, *_) in FAULTS.items():
        tensors, config = formats.read(sources[source])
        tensors[name] = change(tensors.get(name))
        folders[fault] = formats.write(new("fault"), {k: v for k, v in tensors.items() if v is not None}, config)

    for fault in ("truncated", "stale index"):
        folders[fault] = write_checkpoint(configs["v3"](), new("sharded"), max_shard_size="400KB")
    shard = max(folders["truncated"].glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1])
    index = folders["stale index"] / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": json.loads(index.read_text())["weight_map"] | {"gone": shard.name}}))

    # The expert in question is on the second rank, and the first must refuse it too.
    first, second = on_ranks(sources["v3"], ("--tp", "2", "--ep-size", "2"), try_each, folders, ranks=2)
    assert first == second
    return {fault: (folder, first[fault]) for fault, folder in folders.items()}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_tensor_that_does_not_fit_is_named_with_its_file(refusals, fault):
    (folder, message), (_, name, _, cause, *other) = refusals[fault], FAULTS[fault]
    assert cause in message
    assert (other or [name])[0] in message
    assert f"{folder}/model.safetensors" in message


def test_a_truncated_shard_is_named_with_the_tensor_that_it_cuts(refusals):
    folder, message = refusals["truncated"]
    shard = max(folder.glob("*.safetensors"))
    weight_map = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert message.startswith(f"{shard} is truncated")
    assert weight_map[message.split()[-1]] == shard.name


def test_a_tensor_that_only_the_index_has_is_named_with_its_shard(refusals):
    folder, message = refusals["stale index"]
    assert message.startswith(f"gone is missing from {max(folder.glob('*.safetensors'))}")
