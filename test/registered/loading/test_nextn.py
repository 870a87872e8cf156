"""V3's NextN layer: skipped by the target, and loaded for the draft."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import rms_norm

from devtools.runtime import load_model, on_ranks
from support import formats
from support.checkpoints import deepseek_v3_config, random_prompts, write_checkpoint
from support.draft import building_a_draft
from support.oracle import Oracle
from support.runner import model_runner, prefill_in_chunks

pytestmark = pytest.mark.slow

LAYERS, HIDDEN, WIDTH = 2, 160, 192
SIZES = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "n_routed_experts": 8}
DRAFT = f"model.layers.{LAYERS}"
OWN = {"enorm": (HIDDEN,), "hnorm": (HIDDEN,), "shared_head.norm": (HIDDEN,), "eh_proj": (HIDDEN, 2 * HIDDEN)}


def load_all(longer):
    from sglang.srt.environ import envs

    with building_a_draft():
        draft = load_model(is_draft_model=True).state_dict()
        with envs.SGLANG_NVFP4_CKPT_FP8_NEXTN_MOE.override(True):
            cast = load_model(is_draft_model=True).state_dict()
    return SimpleNamespace(
        target=load_model().state_dict(), longer=load_model(longer).state_dict(), draft=draft, cast=cast
    )


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """A model with a NextN layer, as DeepSeek stores one, and a model that has that layer as an ordinary one."""
    longer = write_checkpoint(deepseek_v3_config(**SIZES, num_hidden_layers=LAYERS + 1), tmp_path_factory.mktemp("a"))
    tensors, config = formats.read(longer)
    tensors |= {f"{DRAFT}.{name}.weight": torch.randn(shape).bfloat16() for name, shape in OWN.items()}
    tensors[f"{DRAFT}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors[f"{DRAFT}.shared_head.head.weight"] = tensors["lm_head.weight"].clone()
    config |= {"num_hidden_layers": LAYERS, "num_nextn_predict_layers": 1}
    return formats.write(tmp_path_factory.mktemp("b"), tensors, config), longer


@pytest.fixture(scope="module")
def ranks(checkpoints):
    return on_ranks(checkpoints[0], ("--tp", "2"), load_all, checkpoints[1], ranks=2)


def test_the_target_skips_it(ranks):
    for rank in ranks:
        expected = {name: tensor for name, tensor in rank.longer.items() if not name.startswith(DRAFT)}
        torch.testing.assert_close(dict(rank.target), expected, rtol=0, atol=0)


def test_the_draft_has_it_and_nothing_else(ranks, checkpoints):
    stored, _ = formats.read(checkpoints[0])
    for rank in ranks:
        expected = {
            name.replace(DRAFT, "draft"): value for name, value in rank.longer.items() if name.startswith(DRAFT)
        }
        expected |= {f"draft.{name.replace('.', '_')}.weight": stored[f"{DRAFT}.{name}.weight"] for name in OWN}
        torch.testing.assert_close(dict(rank.draft), expected, rtol=0, atol=0, check_dtype=False)


def test_the_drafts_experts_can_be_cast_to_fp8(ranks, checkpoints):
    weight = formats.read(checkpoints[0])[0][f"{DRAFT}.mlp.experts.5.down_proj.weight"].float()
    expected = torch.empty_like(weight)
    for rows, columns in ((r, c) for r in (slice(128), slice(128, None)) for c in (slice(128), slice(128, None))):
        scale = 2 ** (weight[rows, columns].abs().max() / 448).log2().ceil()
        expected[rows, columns] = (weight[rows, columns] / scale).to(torch.float8_e4m3fn).float() * scale
    loaded = torch.cat([rank.cast["draft.mlp.experts.w2_weight"][5] for rank in ranks], dim=1)
    assert torch.equal(loaded.float(), expected)
    changed = {name for name, tensor in ranks[0].cast.items() if not torch.equal(tensor, ranks[0].draft[name])}
    assert changed == {name for name in ranks[0].draft if "experts." in name}


def run_draft(prompt, target_states):
    """In the target's runner, whose first layer of cache it borrows. Returns its output and the recorder's total.

    The draft is its model's layer 0, so it would take the target's map for that layer if it took any.
    """
    from sglang.srt.eplb.expert_distribution import get_global_expert_distribution_recorder
    from sglang.srt.eplb.expert_location import get_global_expert_location_metadata

    from sglang_ep.cpu.tuning import tune_model
    from sglang_ep.runtime.sglang_eplb import switch_layer

    runner, recorder = model_runner(), get_global_expert_distribution_recorder()
    recorder.start_record()
    with building_a_draft():
        draft = load_model(is_draft_model=True)
    tune_model(draft)
    switch_layer(get_global_expert_location_metadata(), 0, np.arange(10) % 8, rank=0, nodes=1)
    draft.set_embed_and_head(*runner.model.get_embed_and_head())

    def forward(input_ids, positions, forward_batch, **_):
        forward_batch.spec_info = SimpleNamespace(hidden_states=target_states)
        return draft(input_ids, positions, forward_batch)

    runner.model.forward = forward
    output = prefill_in_chunks([[prompt]], [[(len(prompt),)]], runner)[0, 0]
    return output, recorder.dump_record("object")["logical_count"].sum()


def test_the_draft_is_one_layer_that_the_targets_placement_and_counts_do_not_touch(checkpoints):
    stored = {name: tensor.float() for name, tensor in formats.read(checkpoints[0])[0].items()}
    (prompt,), states = random_prompts([9]), torch.randn(9, HIDDEN, generator=torch.Generator().manual_seed(0))
    own = {name: stored[f"{DRAFT}.{name}.weight"] for name in OWN}
    parts = ((stored["model.embed_tokens.weight"][prompt], own["enorm"]), (states, own["hnorm"]))
    joined = torch.cat([rms_norm(values, [HIDDEN], weight, 1e-6) for values, weight in parts], dim=1)

    reference = Oracle(checkpoints[1]).model
    reference.model.layers = reference.model.layers[LAYERS:]
    reference.model.norm.weight.copy_(own["shared_head.norm"])
    logits = reference(inputs_embeds=(joined @ own["eh_proj"].T)[None], use_cache=False).logits[0, -1]
    permuted = json.dumps({"physical_to_logical_map": [[7, 6, 5, 4, 3, 2, 1, 0, 7, 6]] * LAYERS})
    flags = ("--tp", "2", "--ep-size", "2", "--ep-num-redundant-experts", "2", "--init-expert-location", permuted)
    flags += ("--max-total-tokens", "64", "--expert-distribution-recorder-mode", "stat")
    actual, recorded = on_ranks(checkpoints[0], flags, run_draft, prompt, states, ranks=2)[0]
    assert recorded == 0
    torch.testing.assert_close(actual, logits.log_softmax(dim=-1), atol=1e-3, rtol=0)
