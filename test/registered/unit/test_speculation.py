"""What a NextN launch may ask for, and how a chain of guesses is sampled."""

import pytest
import torch
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args

from sglang_ep.config import LaunchError
from sglang_ep.cpu.draft_chain import accept_samples, keep_top_k, keep_top_p
from support.checkpoints import deepseek_v2_config, deepseek_v3_config, deepseek_v4_config, granite_config


def resolve(folder, flags="", config=None):
    load_plugins()
    (config or deepseek_v3_config(num_nextn_predict_layers=1)).save_pretrained(folder)
    args = prepare_server_args(["--model-path", str(folder), "--speculative-algorithm", "NEXTN", *flags.split()])
    args.resolve_once()
    return args.resolved_dict()


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ("", 3),
        ("--speculative-algorithm EAGLE --speculative-eagle-topk 1", 3),
        ("--speculative-num-steps 1", 1),
        ("--speculative-num-draft-tokens 3", 2),
    ],
)
def test_any_one_size_gives_the_others(tmp_path, flags, steps):
    resolved = resolve(tmp_path, flags)
    sizes = [resolved[f"speculative_{name}"] for name in ("num_steps", "eagle_topk", "num_draft_tokens")]
    assert sizes == [steps, 1, steps + 1]


@pytest.mark.parametrize(
    "flag",
    [
        "--speculative-algorithm NGRAM",
        "--speculative-algorithm EAGLE3",
        "--speculative-eagle-topk 2",
        "--speculative-num-steps 0",
        "--speculative-adaptive",
        "--speculative-use-rejection-sampling",
        "--speculative-accept-threshold-acc 0.5",
        "--speculative-moe-a2a-backend deepep",
        "--attention-backend torch_native",
        "--pp-size 2",
    ],
)
def test_a_flag_is_refused_by_name(tmp_path, flag):
    with pytest.raises(LaunchError, match=flag.split()[0]):
        resolve(tmp_path, flag)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (deepseek_v4_config(), "DeepSeek-V4 file cannot run with --speculative-algorithm"),
        (deepseek_v2_config(), "not DeepseekV2ForCausalLM"),
        (granite_config(), "not GraniteMoeForCausalLM"),
        (deepseek_v3_config(num_nextn_predict_layers=0), "num_nextn_predict_layers"),
    ],
)
def test_a_model_with_no_draft_that_we_serve_is_refused(tmp_path, config, named):
    with pytest.raises(LaunchError, match=named):
        resolve(tmp_path, config=config)


def test_a_separate_draft_must_be_a_nextn_layer(tmp_path):
    granite_config().save_pretrained(tmp_path / "draft")
    with pytest.raises(LaunchError, match="--speculative-draft-model-path, which holds Granite"):
        resolve(tmp_path, f"--speculative-draft-model-path {tmp_path / 'draft'}")


def test_top_k_and_top_p_keep_the_likeliest_tokens():
    probabilities = torch.tensor([[0.1, 0.5, 0.3, 0.1]] * 2)
    expected = torch.tensor([[0, 1, 0, 0], [0, 0.625, 0.375, 0]])
    torch.testing.assert_close(keep_top_k(probabilities, torch.tensor([1, 2])), expected)
    torch.testing.assert_close(keep_top_p(probabilities, torch.tensor([0.4, 0.7])), expected)


def test_guesses_do_not_bias_what_is_sampled():
    requests, target = 20000, torch.tensor([[0.2, 0.0, 0.8], [0.5, 0.4, 0.1]])
    tokens, rows, accepted = (torch.empty(shape).int() for shape in (2 * requests, (requests, 2), requests))
    accept_samples(
        uniform_samples=torch.rand(requests, 2, generator=torch.Generator().manual_seed(0)),
        target_probs=target.expand(requests, 2, 3),
        candidates=torch.tensor([1, 2]).expand(requests, 2),
        predicts=tokens,
        accept_index=rows,
        accept_token_num=accepted,
    )
    first, second = tokens[rows[:, 0]], tokens[rows[accepted == 1, 1]]
    assert torch.equal(accepted == 1, first == 2)
    assert torch.equal(accepted == 0, rows[:, 1] == -1)
    shares = torch.stack([drawn.bincount(minlength=3) / len(drawn) for drawn in (first, second)])
    torch.testing.assert_close(shares, target, atol=0.015, rtol=0)
