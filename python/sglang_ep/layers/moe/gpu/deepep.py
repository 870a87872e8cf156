"""DeepEP as the carrier, through SGLang's dispatcher in normal mode. To it, every physical row is an expert."""

from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher.deepep import DeepEPNormalCombineInput
from sglang.srt.layers.moe.topk import StandardTopKOutput

from sglang_ep.layers.moe.gpu.carrier import Arrived, Combine
from sglang_ep.settings import LaunchError


class DeepEPCarrier:
    def __init__(self, dispatcher: Any, addresses: int, fp8: bool) -> None:
        """dispatcher: the layer's own, built for the placed slots. addresses: ranks * rows. fp8: the runner's input."""
        self._dispatcher, self._normal = dispatcher, dispatcher._inners[0]._normal_dispatcher
        self._addresses = addresses
        wire = "fp8" if fp8 else "bf16"
        self._normal.set_quant_config(self._normal.quant_config | {"normal_dispatcher_output_dtype": wire})
        if self._normal.deepep_output_dtype.value != wire:
            raise LaunchError(
                f"These experts' runner takes {wire} tokens: "
                "drop --deepep-dispatcher-output-dtype and SGLANG_DEEPEP_BF16_DISPATCH"
            )

    def send(self, hidden: torch.Tensor, addresses: torch.Tensor, weights: torch.Tensor) -> tuple[Arrived, Combine]:
        if self._normal.num_experts != self._addresses:
            # The first caller sizes the process's one buffer, and low-latency mode needs it sized for placed slots.
            self._normal._get_buffer()
            self._normal.num_experts = self._addresses
        routes = StandardTopKOutput(weights.float().contiguous(), addresses, None)
        output = self._dispatcher.dispatch(hidden_states=hidden, topk_output=routes)
        arrived = Arrived(output.hidden_states, output.hidden_states_scale, output.topk_ids, output.topk_weights)

        def combine(results: torch.Tensor) -> torch.Tensor:
            return self._dispatcher.combine(
                combine_input=DeepEPNormalCombineInput(results, arrived.rows, arrived.weights)
            )

        return arrived, combine
