"""`--eplb-save-placement` loses nothing."""

import json
import os
import threading
import time

import numpy as np
import pytest

from sglang_ep.balancing import jobs
from sglang_ep.balancing.observer import PlacementFile
from sglang_ep.planning.placement.simple import resized

FIRST, SECOND = np.array([[0, 1, 2, 3]]), np.array([[3, 2, 1, 0]])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "placement.json"


def read(path):
    return json.loads(path.read_text())["physical_to_logical_map"]


def save(file, placement):
    file.save(placement)
    if job := file._job:
        job.future.result(10)


def test_a_failed_save_leaves_the_old_placement_whole(path, monkeypatch, caplog):
    def full_disk(_):
        raise OSError("No space left")

    file = PlacementFile(path, False, pytest.fail)
    save(file, FIRST)
    monkeypatch.setattr(os, "fsync", full_disk)
    save(file, SECOND)
    assert "No space left" in caplog.text
    assert read(path) == FIRST.tolist()
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("resumed", [True, False])
def test_a_file_keeps_its_mode_and_one_that_was_not_started_from_is_kept(path, resumed):
    save(PlacementFile(path, False, pytest.fail), FIRST)
    path.chmod(0o600)
    file = PlacementFile(path, resumed, pytest.fail)
    for _ in range(2):
        save(file, SECOND)
    assert read(path) == SECOND.tolist()
    assert [read(kept) for kept in path.parent.iterdir() if kept != path] == ([] if resumed else [FIRST.tolist()])
    assert {each.stat().st_mode & 0o777 for each in path.parent.iterdir()} == {0o600}


def test_a_save_that_hangs_is_reported_and_tried_again_and_does_not_undo_a_later_one(path, monkeypatch):
    released, late, fsync = threading.Event(), [], os.fsync
    monkeypatch.setattr(jobs, "DEADLINE_SECONDS", 0.05)
    monkeypatch.setattr(os, "fsync", lambda _: released.wait(10))
    file = PlacementFile(path, False, lambda job, _: late.append(job))
    file.save(FIRST)
    stuck = file._job
    time.sleep(0.3)
    monkeypatch.setattr(os, "fsync", fsync)
    file.save(SECOND)
    file.check_deadline()
    save(file, SECOND)
    assert (late, read(path)) == (["save"], SECOND.tolist())
    released.set()
    stuck.future.result(10)
    assert read(path) == SECOND.tolist()


@pytest.mark.parametrize("slots", [8, 9, 10, 12, 40])
def test_a_resized_placement_has_every_expert_and_the_most_copies_of_the_hot_one(slots):
    (row,) = resized(np.array([[7, 5, 6, 5, 4, 3, 5, 2, 1, 0]]), slots)
    copies = np.bincount(row)
    assert (len(row), copies.min() > 0, copies[5]) == (slots, True, copies.max())
    assert slots > 10 or list(dict.fromkeys(row)) == [7, 5, 6, 4, 3, 2, 1, 0]
