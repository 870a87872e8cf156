"""One server on two nodes, both on loopback."""

import json

import numpy as np
import pytest

from devtools.cluster import serve_nodes
from devtools.server import DP_ATTENTION, wait_until
from support import faults
from support.checkpoints import deepseek_v3_config, random_prompts, write_checkpoint
from support.oracle import COPY_EAGERLY, EXACT, REBALANCE_OFTEN, SMALL_MODEL, Oracle, rebalances

pytestmark = pytest.mark.slow

BY_NODE = ("--eplb-algorithm", "incremental_hierarchical", "--eplb-move-cost", "0")
GROUP_SIZE = 4


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(deepseek_v3_config(), tmp_path_factory.mktemp("v3"))


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return Oracle(checkpoint)


@pytest.fixture(scope="module")
def nodes(checkpoint):
    """The last test kills them."""
    flags = (*DP_ATTENTION, *COPY_EAGERLY, *REBALANCE_OFTEN, *BY_NODE, *SMALL_MODEL, "--deepep-mode", "normal")
    flags += (*EXACT, "--eplb-save-placement", "placement.json")
    with serve_nodes(checkpoint, flags, 2, forked=True, prepare=faults.traps) as running:
        yield running


def saved_placement(node):
    return json.loads((node.folder / "placement.json").read_text())["physical_to_logical_map"]


def groups_apart(node):
    """Whether a layer has no group on both nodes. They start with the replicas of group 0 on the second."""
    groups = np.array(saved_placement(node))[1:].reshape(3, 2, -1) // GROUP_SIZE
    return any(not set(here) & set(there) for here, there in groups)


def test_tokens_equal_transformers_and_both_planners_see_the_nodes(nodes, oracle):
    first = nodes[0]
    oracle.check(first, random_prompts([1, 7, 33, 301]), 60)
    assert rebalances(first) >= 1
    assert "over 2 ranks on 2 node(s)" in first.log
    assert "dispatch and combine run over torch.distributed" in first.log

    # On one node these flags copy an expert at any imbalance. Here every copy would cross nodes.
    assert first.balance("peak_as_computed") > first.balance("mean_load")
    assert first.moonep_totals()["copies"] == 0

    # Each node writes its own file, on another thread.
    wait_until(lambda: groups_apart(first) and saved_placement(first) == saved_placement(nodes[1]))


def test_a_rank_killed_on_one_node_ends_both(nodes, oracle):
    first, second = nodes
    faults.kill_while_streaming(first, oracle, faults.DISPATCH, rank=0)
    faults.wait_until_ended(second)
    assert "none on this node has died. See node 0" in second.log
