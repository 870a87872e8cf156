import pytest
import torch
from torch import nn

from sglang_ep.models.common.checkpoint import CheckpointLoader

NAMES = {".a.weight": (".ab.weight", ("a",)), ".b.weight": (".ab.weight", ("b",))}


def model():
    network = nn.ModuleDict({"block": nn.ModuleDict({"ab": nn.Linear(3, 2, bias=False), "norm": nn.RMSNorm(3)})})
    network.block.ab.weight.weight_loader = lambda weight, row, shard: weight.data["ab".index(shard)].copy_(row)
    return network


def tensors(**changes):
    whole = {
        "block.a.weight": torch.ones(3),
        "block.b.weight": torch.zeros(3),
        "block.norm.weight": torch.ones(3),
    }
    return [(name, tensor) for name, tensor in (whole | changes).items() if tensor is not None]


def test_an_update_may_bring_a_subset():
    network, loader = model(), CheckpointLoader(NAMES, experts=1, tied_head=False)
    loader.load(network, tensors())
    loader.load(network, [("block.b.weight", torch.full((3,), 2.0))])
    assert network.block.ab.weight.tolist() == [[1, 1, 1], [2, 2, 2]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block.b.weight": None}, r"no tensor for block\.ab\.weight \(its b part\)"),
        ({"block.norm.weight": None}, r"no tensor for block\.norm\.weight"),
        ({"block.c.weight": torch.ones(3)}, r"the model does not: block\.c\.weight"),
        ({"block.norm.weight": torch.ones(4)}, r"block\.norm\.weight, of shape \[4\]"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused_by_name(changes, message):
    with pytest.raises(ValueError, match=message):
        CheckpointLoader(NAMES, experts=1, tied_head=False).load(model(), tensors(**changes))
