"""Let the tests of a module share the simulator's replays, which take nearly all of their time."""

import hashlib
import pickle
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from sglang_ep.simulator.methods import Comparison


def _inputs(comparison, setting):
    """All that a comparison was made from, less what only chooses the settings to try or decides whether they fit."""
    setup, timeline = comparison.setup, comparison.timeline
    # This stands for the launch's arguments, and for the overlap.
    deployment = replace(setup.deployment(setting, timeline.phase), sglang_stall=0)
    hardware = replace(setup.hardware, mem_fraction=1, model=replace(setup.hardware.model, name="", other_gb=0))
    unused = dict.fromkeys(("arguments", "batch_overlap", "present", "redundant", "prefetch_slots", "scores_rule"))
    traffic = pickle.dumps((timeline.fitted.trace, timeline.later.trace, timeline.runs))
    return repr((setting, deployment, replace(setup, hardware=hardware, **unused))), hashlib.sha256(traffic).digest()


def _remembering(method):
    results = {}

    def remembered(comparison, setting):
        if (key := _inputs(comparison, setting)) not in results:
            results[key] = method(comparison, setting)
        return results[key]

    return remembered


@contextmanager
def shared_replays():
    """Replay a setting once on each load and deployment. Each command still scores it, and gives its own advice."""
    with mock.patch.multiple(
        Comparison, _serve=_remembering(Comparison._serve), _replay=_remembering(Comparison._replay)
    ):
        yield
