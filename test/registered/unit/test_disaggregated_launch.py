"""The arguments of prefill and decode servers, through SGLang's parser and our checks, with no server."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import prepare_server_args
from transformers import DeepseekV4Config

from sglang_ep.config import LaunchError
from sglang_ep.launch import disaggregation
from support.operators import COMMAND

LAYERS, EXPERTS = 61, 384
V4_PRO = {"hidden_size": 7168, "num_attention_heads": 128, "o_groups": 16, "moe_intermediate_size": 3072}


pytestmark = pytest.mark.each_release


@pytest.fixture
def resolve(tmp_path, monkeypatch):
    """The operators' command, and any flags after it, in a folder that has the files that it names."""
    load_plugins()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(disaggregation, "_RDMA_DEVICES", tmp_path / "infiniband")
    config = DeepseekV4Config(
        **V4_PRO, num_hidden_layers=LAYERS, n_routed_experts=EXPERTS, architectures=["DeepseekV4ForCausalLM"]
    )
    config.save_pretrained("DeepSeek-V4-Pro")
    torch.save({"rank": 0, "logical_count": torch.ones(2, LAYERS, EXPERTS).int()}, "expert_distribution_recorder.pt")

    def resolved(flags=""):
        args = prepare_server_args([*COMMAND, *flags.split()])
        args.resolve_once()
        args.check_server_args()
        return args.resolved_dict()

    with mock.patch.dict(os.environ, SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK="128"):
        yield resolved


def test_the_operators_command_is_accepted_as_it_stands(resolve, capsys):
    expected = {
        "ep_size": 8,
        "attn_dp_size": 8,
        "chunked_prefill_size": 32768 // 8,
        "swa_full_tokens_ratio": 0.1,
        "enable_prefill_delayer": True,
        "ep_dispatch_algorithm": "dynamic",
        "eplb_algorithm": "deepseek",
        "expert_balancedness_report_mode": "server_log",
        "disaggregation_transfer_backend": "mooncake",
    }
    resolved = resolve()
    assert {name: resolved[name] for name in expected} == expected
    assert os.environ["MC_FORCE_TCP"] == "1"
    assert "no RDMA device, so Mooncake runs over TCP, and --disaggregation-ib-device is" in capsys.readouterr().err


def test_a_host_with_an_rdma_device_keeps_it_unless_tcp_is_asked_for(tmp_path, monkeypatch):
    (tmp_path / "mlx5_4").mkdir()
    monkeypatch.setattr(disaggregation, "_RDMA_DEVICES", tmp_path)
    args = SimpleNamespace(
        disaggregation_mode="decode",
        disaggregation_transfer_backend="mooncake",
        disaggregation_ib_device="mlx5_4",
    )
    assert disaggregation.resolve_transfer(args) == {}
    monkeypatch.setenv("MOONCAKE_PROTOCOL", "tcp")
    assert disaggregation.resolve_transfer(args) == {"disaggregation_transfer_backend": "mooncake_tcp"}


@pytest.mark.parametrize(
    "flags",
    [
        "--disaggregation-transfer-backend nixl",
        "--disaggregation-enable-kv-checksum",
        "--disaggregation-decode-retraction-backup host_pool",
        "--enable-hierarchical-cache",
    ],
)
def test_what_needs_a_gpu_is_refused_by_name(resolve, flags):
    with pytest.raises(LaunchError, match=flags):
        resolve(flags)


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        ("libibverbs.so.1: cannot open shared object file", "the system package libibverbs1"),
        ("No module named 'mooncake'", "`disaggregation` extra"),
    ],
)
def test_what_mooncake_lacks_is_named(monkeypatch, error, remedy):
    monkeypatch.setattr(disaggregation, "importlib", mock.Mock(**{"import_module.side_effect": ImportError(error)}))
    with pytest.raises(LaunchError, match=remedy):
        disaggregation.require_mooncake()


def test_caches_of_two_precisions_have_two_layouts(resolve):
    resolve()
    from sglang.srt.disaggregation.prefill import get_pd_kv_layout

    from sglang_ep.patches.core.model_files import PlainRowsPool

    def v4_pool(dtype):
        pool = object.__new__(PlainRowsPool)
        vars(pool).update(dtype=dtype, qk_nope_head_dim=24, qk_rope_head_dim=8, indexer_head_dim=16)
        return pool

    for pool in (v4_pool, SimpleNamespace):
        assert get_pd_kv_layout(pool(dtype=torch.float32)) != get_pd_kv_layout(pool(dtype=torch.bfloat16))
