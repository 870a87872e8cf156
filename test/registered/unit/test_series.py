"""Which launches the patch series touches, and what happens when it cannot."""

import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from devtools import patch_list, refusals
from sglang_ep import host, patches
from sglang_ep.config import EpConfig, Plan
from sglang_ep.patches import series


@pytest.fixture
def gpu_host(monkeypatch):
    monkeypatch.setattr(host, "needs_portable_platform", lambda: False)


@pytest.fixture
def applied(monkeypatch):
    names = []
    monkeypatch.setattr(series, "apply_patches", names.extend)
    return names


@pytest.fixture
def other_sglang(monkeypatch):
    monkeypatch.setattr(host, "installed_sglang", lambda: "1.0.1")


def test_every_patch_is_in_the_series_and_in_the_docs():
    folder = Path(patches.__file__).parent
    files = {f"{file.parent.name}.{file.stem}" for file in folder.glob("*/[!_]*.py")}
    assert files == {*series.ENTRY, *series.ANY_HOST, *series.BALANCER, *series.OUR_MODEL_FILES, *series.PORTABLE}
    assert patch_list.PAGE.read_text() == patch_list.render(), "run python -m devtools.patch_list"


def test_the_docs_list_every_launch_rule():
    assert refusals.PAGE.read_text() == refusals.render(), "run python -m devtools.refusals"


def test_only_the_patches_touch_private_state_that_is_not_ours():
    # NamedTuple's method is public. The forking and a storage's address are multiprocessing's and torch's affairs.
    private = re.compile(r"(?<!\bself)(?<!\bcls)\._(?!replace\b|swap_data_ptr_|_)\w+|from \S+ import .*\b_\w")
    package = Path(patches.__file__).parent.parent
    files = [file for file in package.rglob("*.py") if "patches" not in file.parts and file.name != "forking.py"]
    assert len(files) > 100
    assert [(file.name, found) for file in files if (found := private.findall(file.read_text()))] == []


@pytest.mark.usefixtures("gpu_host")
def test_a_gpu_launch_is_patched_only_if_it_asks(applied):
    args = SimpleNamespace(moe_a2a_backend="deepep", ep_dispatch_algorithm="static", eplb_algorithm="deepseek")
    series.apply_for(args)
    assert applied == []
    series.apply_for(SimpleNamespace(**vars(args) | {"eplb_algorithm": "incremental"}))
    assert applied == list(series.ANY_HOST)
    applied.clear()
    balanced = SimpleNamespace(**vars(args) | {"ep_dispatch_algorithm": "balanced"})
    EpConfig(plan=Plan(balanced=True)).attach_to(balanced)
    series.apply_for(balanced)
    assert applied == [*series.ANY_HOST, *series.BALANCER]
    applied.clear()
    EpConfig(ep_model_files="plugin").attach_to(args)
    series.apply_for(args)
    assert applied == [*series.ANY_HOST, *series.OUR_MODEL_FILES]


@pytest.mark.usefixtures("other_sglang")
def test_another_sglang_stops_a_launch_that_needs_the_platform(monkeypatch, applied):
    monkeypatch.setattr(host, "needs_portable_platform", lambda: True)
    assert host.activate_platform() is None
    with pytest.raises(SystemExit, match=r"supports SGLang 0\.5\.23, but 1\.0\.1 is installed"):
        series.install()
    assert applied == []


@pytest.mark.usefixtures("other_sglang", "gpu_host")
@pytest.mark.parametrize("flags", ["--moe-a2a-backend moonep", "--moe-a2a-backend=moonep", "--ep-model-files plugin"])
def test_another_sglang_stops_a_gpu_launch_that_names_our_flags(monkeypatch, flags):
    monkeypatch.setattr(sys, "argv", ["launch_server", *flags.split()])
    with pytest.raises(SystemExit, match="supports SGLang"):
        series.install()


@pytest.mark.usefixtures("other_sglang", "gpu_host")
def test_another_sglang_leaves_any_other_launch_alone(monkeypatch, applied):
    monkeypatch.setattr(sys, "argv", ["launch_server", "--moe-a2a-backend", "deepep"])
    series.install()
    assert applied == []


def test_the_platform_yields_to_an_accelerator_or_another_engine(monkeypatch):
    needed = host.needs_portable_platform.__wrapped__
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert not needed()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert needed()
    for name, value in (("SGLANG_USE_CPU_ENGINE", "1"), ("SGLANG_PLATFORM", "another")):
        with monkeypatch.context() as scoped:
            scoped.setenv(name, value)
            assert not needed()
