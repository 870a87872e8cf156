"""The attention backends of the passes in which a draft adds one token to each chain."""

from typing import TYPE_CHECKING

from sglang.srt.model_executor.forward_batch_info import ForwardBatch

from sglang_ep.cpu.attention import CpuAttention

if TYPE_CHECKING:
    from sglang.srt.model_executor.model_runner import ModelRunner


class DraftStepAttention(CpuAttention):
    """Decodes with the extend kernel, the only one that allows for the padding that SGLang adds after planning."""

    forward_decode = CpuAttention.forward_extend

    def __init__(self, model_runner: "ModelRunner", step: int) -> None:
        super().__init__(model_runner)
        self._step = step

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        self._plan_runs(forward_batch, forward_batch.seq_lens + self._step, 1)


class DraftAttention:
    """One backend for each draft pass. The first token comes from the pass before, so there are `steps` - 1."""

    def __init__(self, model_runner: "ModelRunner", steps: int) -> None:
        self.attn_backends = [DraftStepAttention(model_runner, step) for step in range(steps - 1)]

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata(forward_batch)
