"""The command with which operators start a prefill server for DeepSeek-V4-Pro on eight GPUs."""

import shlex

COMMAND = shlex.split("""
    --trust-remote-code --model-path DeepSeek-V4-Pro --disable-decode-cuda-graph --disable-prefill-cuda-graph
    --tp 8 --attn-dp-size 8 --enable-dp-lm-head --moe-a2a-backend deepep
    --chunked-prefill-size 32768 --enable-prefill-delayer
    --swa-full-tokens-ratio 0.1 --mem-fraction-static 0.87 --max-running-requests 512 --deepep-mode normal
    --disaggregation-mode prefill --disaggregation-transfer-backend mooncake --disaggregation-ib-device mlx5_4
    --dist-init-addr HOST:5757 --nnodes 1 --node-rank 0 --port 9091 --enable-expert-distribution-metrics --enable-eplb
    --eplb-min-rebalancing-utilization-threshold 0.6 --eplb-rebalance-num-iterations 5000
    --ep-num-redundant-experts 32 --ep-dispatch-algorithm dynamic --eplb-algorithm deepseek
    --init-expert-location ./expert_distribution_recorder.pt
""")

_GIVEN_BY_THE_PAIR = ("--model-path", "--disaggregation-mode", "--dist-init-addr", "--port")
_SMALLER = {
    "--tp": 2,
    "--attn-dp-size": 2,
    "--chunked-prefill-size": 512,
    "--max-running-requests": 16,
    "--eplb-rebalance-num-iterations": 7,
    "--ep-num-redundant-experts": 4,
    # Two ranks are seldom as uneven as 0.6.
    "--eplb-min-rebalancing-utilization-threshold": 0.99,
}


def two_rank_flags(load):
    """For `serve_pair`, with sizes to match a small model. load: the recorder's dump to start from."""
    flags = list(COMMAND)
    for name, value in (_SMALLER | {"--init-expert-location": load}).items():
        flags[flags.index(name) + 1] = str(value)
    for name in _GIVEN_BY_THE_PAIR:
        del flags[flags.index(name) : flags.index(name) + 2]
    return (*flags, "--skip-tokenizer-init", "--max-total-tokens", "65536")
