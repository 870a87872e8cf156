"""Dispatchers that give SGLang's runners their standard input under `deepep`, where SGLang has none that does."""

import torch
from sglang.srt.layers.moe.token_dispatcher.base import BaseDispatcher
from sglang.srt.layers.moe.token_dispatcher.deepep import DeepEPNormalCombineInput
from sglang.srt.layers.moe.token_dispatcher.standard import StandardCombineInput, StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput

from sglang_ep.config import LaunchError
from sglang_ep.distributed.transport import Transport
from sglang_ep.layers.moe import all_to_all
from sglang_ep.layers.moe.all_to_all import Handle, Routes


class StandardInputDispatcher(BaseDispatcher):
    """The base of our dispatchers, whose output any of SGLang's standard runners can read.

    Two-batch overlap calls each operation in two halves, with the batch's index. The first half does the work.
    """

    def __init__(self) -> None:
        super().__init__()
        self._arrived: dict[int, Routes] = {}
        self._combined: dict[int, torch.Tensor] = {}

    def send(self, routes: Routes, batch: int) -> Routes:
        raise NotImplementedError

    def send_back(self, results: torch.Tensor, arrived: Routes, batch: int) -> torch.Tensor:
        raise NotImplementedError

    def dispatch(self, hidden_states: torch.Tensor, topk_output: StandardTopKOutput) -> StandardDispatchOutput:
        self.dispatch_a(hidden_states, topk_output)
        return self.dispatch_b()

    def combine(self, combine_input: StandardCombineInput) -> torch.Tensor:
        self.combine_a(combine_input)
        return self.combine_b()

    def dispatch_a(
        self, hidden_states: torch.Tensor, topk_output: StandardTopKOutput, tbo_subbatch_index: int | None = None
    ) -> None:
        batch = tbo_subbatch_index or 0
        self._arrived[batch] = self.send(Routes(hidden_states, topk_output.topk_ids, topk_output.topk_weights), batch)

    def dispatch_b(self, tbo_subbatch_index: int | None = None) -> StandardDispatchOutput:
        hidden, ids, weights = self._arrived[tbo_subbatch_index or 0]
        if not len(hidden):
            # Not every runner takes an empty batch, so they get one token with no route.
            hidden, weights = hidden.new_zeros((1, hidden.shape[1])), weights.new_zeros((1, weights.shape[1]))
            ids = ids.new_full((1, ids.shape[1]), -1)
        return StandardDispatchOutput(hidden, None, StandardTopKOutput(weights, ids.int(), None))

    def combine_a(self, combine_input: StandardCombineInput, tbo_subbatch_index: int | None = None) -> None:
        batch = tbo_subbatch_index or 0
        arrived = self._arrived.pop(batch)
        self._combined[batch] = self.send_back(combine_input.hidden_states[: len(arrived.ids)], arrived, batch)

    def combine_b(self, tbo_subbatch_index: int | None = None) -> torch.Tensor:
        return self._combined.pop(tbo_subbatch_index or 0)


class TorchDispatcher(StandardInputDispatcher):
    """Dispatches over a `Transport`, and so over any interconnect, on GPUs or CPUs. width: the rows on each rank."""

    def __init__(self, transport: Transport, width: int) -> None:
        super().__init__()
        self.transport, self._width = transport, width
        self._handles: dict[int, Handle] = {}

    def send(self, routes: Routes, batch: int) -> Routes:
        arrived, self._handles[batch] = all_to_all.dispatch(self.transport, routes, self._width)
        return arrived

    def send_back(self, results: torch.Tensor, arrived: Routes, batch: int) -> torch.Tensor:
        return all_to_all.combine(self.transport, results, self._handles.pop(batch))


class DeepEPForTriton(StandardInputDispatcher):
    """Wraps SGLang's DeepEP dispatcher in normal mode, whose own output the `triton` runner cannot read."""

    def __init__(self, deepep: BaseDispatcher) -> None:
        super().__init__()
        self._deepep = deepep
        self.set_quant_config({})

    def set_quant_config(self, quant_config: dict[str, object]) -> None:
        self._deepep.set_quant_config(quant_config | {"normal_dispatcher_output_dtype": "bf16"})

    def send(self, routes: Routes, batch: int) -> Routes:
        topk = StandardTopKOutput(routes.weights.float().contiguous(), routes.ids, None)
        arrived = self._deepep.dispatch(hidden_states=routes.hidden, topk_output=topk, tbo_subbatch_index=batch)
        if arrived.hidden_states_scale is not None:
            raise LaunchError("The triton runner takes BF16 tokens: drop --deepep-dispatcher-output-dtype")
        return Routes(arrived.hidden_states, arrived.topk_ids, arrived.topk_weights)

    def send_back(self, results: torch.Tensor, arrived: Routes, batch: int) -> torch.Tensor:
        combine_input = DeepEPNormalCombineInput(results, arrived.ids, arrived.weights)
        return self._deepep.combine(combine_input=combine_input, tbo_subbatch_index=batch)
