"""The real models on TP 4 with DP 2, with no server, in chunks that end off every block and page."""

import pytest
import torch

from devtools.runtime import on_ranks
from support.checkpoints import DEEPSEEK_CONFIGS, random_prompts, write_checkpoint
from support.oracle import COPY_EAGERLY, Oracle
from support.runner import prefill_in_chunks

pytestmark = pytest.mark.slow

MIXED = ("--tp", "4", "--attn-dp-size", "2", "--max-total-tokens", "4096")
# For each replica and chunk, where each of its prompts is cut.
ENDS = (
    [(1, 3), (2, 126), (7, 129), (131, 258), (133, 391)],
    [(5,), (6,), (255,), (257,), (330,)],
)


@pytest.mark.parametrize(
    ("family", "flags"),
    [("v3", ("--ep-size", "2")), ("v3", (*COPY_EAGERLY, "--moe-dense-tp-size", "1")), ("v4", ()), ("v4", COPY_EAGERLY)],
)
def test_mixed_layouts_equal_one_process(family, flags, tmp_path):
    oracle = Oracle(write_checkpoint(DEEPSEEK_CONFIGS[family](), tmp_path))
    prompts = [random_prompts(ends[-1], seed=replica) for replica, ends in enumerate(ENDS)]
    for rank, outputs in enumerate(on_ranks(tmp_path, (*MIXED, *flags), prefill_in_chunks, prompts, ENDS, ranks=4)):
        for index, prompt in enumerate(prompts[rank // 2]):
            expected = oracle.model(torch.tensor([prompt])).logits[0].log_softmax(dim=-1)
            last_tokens = [ends[index] - 1 for ends in ENDS[rank // 2]]
            torch.testing.assert_close(outputs[:, index], expected[last_tokens], atol=1e-3, rtol=0)
