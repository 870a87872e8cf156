from dataclasses import astuple
from types import SimpleNamespace

import pytest
import torch

from devtools.ranks import run_ranks
from sglang_ep.layers.communicator import LayerCommunicator, LayerScatterModes, PreNorm, ScatterMode
from support import communicator_cases

LAYOUTS = {
    "TP 4": [(8,), (0,)],
    "DP 4": [(3, 3, 3, 3), (5, 0, 1, 2), (0, 0, 0, 0)],
    "TP 4 with DP 2": [(4, 4), (6, 2), (0, 2)],
}


@pytest.fixture(scope="module")
def world():
    return run_ranks(4, communicator_cases.run_all, [tokens for batches in LAYOUTS.values() for tokens in batches])


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_equals_one_process(world, layout):
    cases = [case for case in world[0] if case.tokens in LAYOUTS[layout]]
    assert len(cases) == 8 * len(LAYOUTS[layout])
    for case in cases:
        for rank, outputs in enumerate(world):
            expected = communicator_cases.in_one_process(case, rank * len(case.tokens) // len(world))
            torch.testing.assert_close(outputs[case], expected, msg=f"{case} differs on rank {rank}")


@pytest.mark.parametrize(
    ("all_to_all", "dense_data_parallel", "expected"),
    [
        (False, False, ["AAFAA", "AAFAA", "AAFAA"]),
        (True, False, ["AAFAA", "AASSS", "SASSA"]),
        (True, True, ["AASSS", "SASSS", "SASSA"]),
        (False, True, ["AASSS", "SAFAA", "AAFAA"]),
    ],
)
def test_modes_of_a_dense_layer_then_two_sparse_ones(all_to_all, dense_data_parallel, expected):
    letters = {ScatterMode.SCATTERED: "S", ScatterMode.TP_ATTN_FULL: "A", ScatterMode.FULL: "F"}
    layers = [
        LayerScatterModes.derive(
            layer, [False, True, True], all_to_all=all_to_all, dense_data_parallel=dense_data_parallel
        )
        for layer in range(3)
    ]
    assert ["".join(letters[mode] for mode in astuple(modes)) for modes in layers] == expected


def test_a_batch_that_cannot_be_scattered_is_refused():
    group = SimpleNamespace(world_size=2, rank_in_group=0)
    modes = LayerScatterModes.derive(0, [True], all_to_all=True, dense_data_parallel=False)
    link = PreNorm(torch.tanh)
    communicator = LayerCommunicator(modes, link, link, tp_group=group, attention_group=group)
    with pytest.raises(ValueError, match="3 tokens cannot be scattered over 2 ranks"):
        communicator.prepare_attention(torch.zeros(3, 4))
