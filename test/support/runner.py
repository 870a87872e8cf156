"""Step SGLang's model runner by hand, where a test must choose the chunks and the scheduler would not let it."""

import itertools
from array import array

import torch

from devtools.runtime import model_config


def model_runner():
    from sglang.srt.model_executor.model_runner import ModelRunner
    from sglang.srt.runtime_context import get_device, get_server_args

    runner = ModelRunner(
        model_config=model_config(),
        mem_fraction_static=0.5,
        gpu_id=get_device().gpu_id,
        nccl_port=0,
        server_args=get_server_args(),
    )
    runner.alloc_memory_pool()
    runner.init_attention_backends()
    runner.init_cuda_graphs()
    return runner


def prefill_in_chunks(prompts_by_replica, ends_by_replica, runner=None):
    """Returns [chunks, prompts, vocabulary], the log-probabilities after each chunk of this replica's prompts.

    ends_by_replica: [replicas][chunks][prompts] where each chunk ends.
    """
    from sglang.benchmark.one_batch import extend
    from sglang.srt.managers.schedule_batch import Req
    from sglang.srt.runtime_context import get_parallel
    from sglang.srt.sampling.sampling_params import SamplingParams

    runner, replica = runner or model_runner(), get_parallel().attn_dp_rank
    sampling = SamplingParams(temperature=0, max_new_tokens=1)
    requests = [Req(str(n), "", array("q", prompt), sampling) for n, prompt in enumerate(prompts_by_replica[replica])]
    outputs = []
    for starts, ends in itertools.pairwise([[0] * len(requests), *ends_by_replica[replica]]):
        for request, start, end in zip(requests, starts, ends, strict=True):
            request.full_untruncated_fill_ids = request.origin_input_ids[:end]
            request.prefix_len, request.extend_end, request.logprob_start_len = start, end, -1
        outputs.append(extend(requests, runner)[1].log_softmax(dim=-1))
    return torch.stack(outputs)
