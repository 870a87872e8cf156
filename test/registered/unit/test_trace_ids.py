"""An id is an id, one engine's conventions hold only for its files, and what is in doubt is said."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from sglang_ep import read_load
from support.command import refusal, result_of

INPUTS = Path(__file__).parents[2] / "inputs"

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def table(tmp_path, text):
    (path := tmp_path / "load.csv").write_text(text.replace(" ", "\n"))
    return path


def test_layers_keep_the_models_numbers(tmp_path):
    result_of("plan", INPUTS / "sparse.csv", "--ranks", 2, "-o", tmp_path / "plan.json")
    placement = json.loads((tmp_path / "plan.json").read_text())["physical_to_logical_map"]
    assert (len(placement), placement[:3]) == (5, [list(range(8))] * 3)
    assert read_load(table(tmp_path, "layer,e0,e1 2,5,6 3,7,4")).tolist() == [[0, 0], [0, 0], [5, 6], [7, 4]]
    assert read_load(table(tmp_path, "layer_id,e0,e1 1,5,6 2,7,4")).tolist() == [[0, 0], [5, 6], [7, 4]]
    with pytest.warns(UserWarning, match="numbered from 1"):
        assert read_load(table(tmp_path, "layer,e0,e1 1,5,6 2,7,4")).tolist() == [[5, 6], [7, 4]]
    # A row's number is no layer's.
    assert read_load(table(tmp_path, ",0,1 3,5,6 4,7,4")).tolist() == [[5, 6], [7, 4]]


def test_idle_experts_at_either_end(tmp_path):
    with pytest.warns(UserWarning, match="3 experts, by the highest id"):
        assert read_load(INPUTS / "idle_last.csv").shape == (2, 3)
    assert read_load(INPUTS / "idle_last.csv", experts=4).tolist() == [[40, 7, 13, 0], [9, 50, 5, 0]]
    assert result_of("plan", INPUTS / "idle_last.csv", "--ranks", 2, "--experts", 4)["load"]["experts"] == 4
    for name, experts in (("idle_last.csv", 2), ("two_layers.json", 8)):
        assert f"(--experts) says {experts}" in refusal("plan", INPUTS / name, "--ranks", 2, "--experts", experts)

    from_one = table(tmp_path, "layer,expert,count 0,1,5 0,2,6 1,1,7 1,2,4")
    with pytest.warns(UserWarning, match="numbered from 1"):
        assert read_load(from_one, experts=2).tolist() == [[5, 6], [7, 4]]
    with pytest.warns(UserWarning, match="taken for 0"):
        assert read_load(from_one, experts=4).tolist() == [[0, 5, 6, 0], [0, 7, 4, 0]]


def test_the_ranks_tables_are_summed_and_none_may_be_missing(tmp_path):
    assert read_load(INPUTS / "per_rank", experts=4).tolist() == [[41, 21, 0, 2], [0, 20, 20, 24]]
    shutil.copytree(INPUTS / "per_rank", folder := tmp_path / "ranks")
    (folder / "rank1.csv").rename(folder / "rank2.csv")
    with pytest.raises(ValueError, match="no file of rank 1"):
        read_load(folder)


def test_a_summary_is_no_layer(tmp_path):
    with pytest.warns(UserWarning, match="'max' is no layer's"):
        assert read_load(INPUTS / "summary_row.csv").tolist() == [[40, 10, 30, 20], [5, 60, 15, 20]]
    with pytest.warns(UserWarning, match="'Spitze' is no layer's"):
        assert read_load(table(tmp_path, "layer,e0,e1 Spitze,7,6 0,5,6 1,7,4")).tolist() == [[5, 6], [7, 4]]
    with pytest.warns(UserWarning, match="'mtp' has no number, and was still taken for a layer"):
        assert read_load(table(tmp_path, "layer,e0,e1 0,5,6 1,7,4 mtp,2,9")).tolist() == [[5, 6], [7, 4], [2, 9]]


def test_counts_that_count_up_are_counts():
    assert read_load(INPUTS / "counts_from_100.csv")[:, 0].tolist() == [100, 101, 102, 103]


def test_an_array_is_no_ring():
    steps = np.load(INPUTS / "idle_step.npy")
    assert np.array_equal(read_load(INPUTS / "idle_step.npy"), steps[steps.any(axis=(1, 2))])


def test_a_placement_given_as_a_load_is_pointed_out(tmp_path):
    for path in (INPUTS / "holds_mask.npy", table(tmp_path, "2,0,3,1 3,1,0,2")):
        with pytest.warns(UserWarning, match="looks like a placement"):
            read_load(path)


def test_tensorrts_row_for_mtp_is_left_out(tmp_path):
    arguments = ("--ranks", 2, "--from", INPUTS / "mtp_row.yaml", "--max-moves", 0, "-o", tmp_path / "plan.json")
    assert any("MTP" in note for note in result_of("plan", INPUTS / "two_layers.json", *arguments)["notes"])
    assert json.loads((tmp_path / "plan.json").read_text())["physical_to_logical_map"] == [[0, 1, 2, 3], [3, 2, 1, 0]]


def test_a_ranks_number_may_stand_anywhere_in_its_files_name():
    with pytest.warns(UserWarning, match="expert"):
        assert read_load(INPUTS / "stamped").tolist() == [[35, 10, 0, 35], [0, 25, 55, 0]]


@pytest.mark.parametrize("text", [None, 'token,layer,topk_ids\n0,0,"[1, 3]"\n', "layer;selected_experts\n0;1 3\n"])
def test_a_log_of_ids_by_token_is_called_that(tmp_path, text):
    (path := tmp_path / "ids.csv").write_text(text or (INPUTS / "ids_by_token.csv").read_text())
    assert "lists each token's experts" in refusal("plan", path, "--ranks", 2)


def test_a_row_for_mtp_is_left_out_of_any_engines_placement(tmp_path):
    (tmp_path / "sglang.json").write_text(json.dumps({"physical_to_logical_map": [[0, 1, 2, 3]] * 4}))
    for path in (INPUTS / "ascend_mtp.json", tmp_path / "sglang.json"):
        result = result_of("plan", INPUTS / "three_layers.json", "--ranks", 2, "--from", path)
        assert any("that of MTP" in note for note in result["notes"])


def test_a_few_rows_cannot_ask_for_a_huge_array(tmp_path):
    (tmp_path / "rank0.csv").write_text("layer_id,expert_id,count\n0,0,1\n4095,8191,5\n")
    for path in (tmp_path / "rank0.csv", tmp_path):
        assert "4,096 layers of 8,192" in refusal("plan", path, "--ranks", 2)


@pytest.mark.parametrize(("second", "later", "total"), [([0, 1], 0.01, 2), ([1, -1], 0.01, 3), ([0, 1], 500, None)])
def test_ranks_that_write_one_number_are_one_recording_if_they_dumped_together(tmp_path, second, later, total):
    for seconds, ids in ((1000.5, [0, 1]), (1000.5 + later, second)):
        record = {"rank": 0, "forward_pass_id": 7, "topk_ids_of_layer": torch.tensor([[ids]])}
        dump = {"records": [record], "last_physical_to_logical_map": torch.tensor([[0, 1]])}
        torch.save(dump, tmp_path / f"expert_distribution_recorder_{seconds}_0.pt")
    if total:
        assert read_load(tmp_path).sum() == total
    else:
        assert "keep one recording" in refusal("plan", tmp_path, "--ranks", 2)


def test_a_ranks_file_with_no_layers_is_refused_for_its_shape(tmp_path):
    (tmp_path / "rank0.json").write_text("[1, 2, 3, 4]")
    assert "its shape is [4], not [layers, experts]" in refusal("plan", tmp_path, "--ranks", 2)
