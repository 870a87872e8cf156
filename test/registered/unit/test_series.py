"""Which launches the patch series touches, and what happens when it cannot."""

import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from devtools import docs
from devtools.ranks import run_ranks
from sglang_ep import host, patches
from sglang_ep.config import EpConfig, Plan
from sglang_ep.patches import hooks, series
from support.command import run

pytestmark = pytest.mark.each_release


@pytest.fixture
def gpu_host(monkeypatch):
    monkeypatch.setattr(host, "needs_cpu_platform", lambda: False)


@pytest.fixture
def applied(monkeypatch):
    names = []
    monkeypatch.setattr(series, "apply_patches", names.extend)
    return names


@pytest.fixture
def other_sglang(monkeypatch):
    monkeypatch.setattr(host, "installed_sglang", lambda: "1.1.0")


def test_every_patch_is_in_the_series_and_in_the_docs():
    folder = Path(patches.__file__).parent
    files = {f"{file.parent.name}.{file.stem}" for file in folder.glob("*/[!_]*.py")}
    listed = (
        series.ENTRY,
        series.ANY_HOST,
        series.BALANCER,
        series.WATERFILL,
        series.OUR_MODEL_FILES,
        series.CPU_PLATFORM,
    )
    assert files == set(series.FRONT_END).union(series.REQUESTS, *listed)
    assert docs.PATCHES.read_text() == docs.patches(), "run python -m devtools.docs"


def doctor_after_a_change():
    """Also returns the functions that it has hooked."""
    from sglang.srt.distributed import bootstrap

    def changed(group, *, size=2): ...

    changed.__module__, bootstrap._prewarm_eplb_p2p = bootstrap.__name__, changed
    return run("doctor", "--json"), list(hooks.signatures())


@pytest.mark.slow
def test_hooked_functions_have_their_recorded_signatures_and_doctor_names_one_that_has_changed():
    assert {file.stem for file in hooks.SIGNATURES.iterdir()} == set(host.TESTED_SGLANG)
    recorded = json.loads((hooks.SIGNATURES / f"{host.installed_sglang()}.json").read_text())
    (((status, out, _), hooked),) = run_ranks(1, doctor_after_a_change)
    result, target = json.loads(out), "sglang.srt.distributed.bootstrap._prewarm_eplb_p2p"
    files = Path(patches.__file__).parent.glob("*/[!_]*.py")
    assert {patch["name"] for patch in result["patches"]} == {f"{file.parent.name}.{file.stem}" for file in files}
    assert hooked == list(recorded), "run python -m devtools.signatures"
    expected = f"takes (group, *, size=2), but in SGLang {host.installed_sglang()} it takes {recorded[target]}"
    assert (status, result["problems"]) == (1, [f"A patched function has changed: {target} {expected}"])


def test_a_hook_reaches_the_modules_that_have_imported_its_function_and_raises_if_it_is_missing(monkeypatch):
    def double(number):
        return 2 * number

    owner, aliasing, other = (
        SimpleNamespace(double=double),
        SimpleNamespace(twice=double),
        SimpleNamespace(double=double),
    )
    for name, module in {"sglang_owner": owner, "sglang_aliasing": aliasing, "other_plugin": other}.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(hooks, "_originals", {})
    hooks.after("sglang_owner.double", lambda result, _: result + 1)
    assert [owner.double(1), aliasing.twice(1), other.double(1)] == [3, 3, 3]
    with pytest.raises(AttributeError, match="triple"):
        hooks.after("sglang_owner.triple", print)


def test_the_docs_list_every_launch_rule():
    assert docs.REFERENCE.read_text() == docs.reference(), "run python -m devtools.docs"
    package = Path(patches.__file__).parent.parent
    refusing = {
        str(file.relative_to(package)) for file in package.rglob("*.py") if "raise LaunchError" in file.read_text()
    }
    assert refusing == {"launch/rules.py", *docs.ELSEWHERE}


def test_the_docs_list_every_server_flag():
    assert docs.REFERENCE.read_text() == docs.reference(), "run python -m devtools.docs"


def test_only_the_patches_touch_private_state_that_is_not_ours():
    # NamedTuple's methods are public. The forking, the cache and a storage's address are not SGLang's affairs.
    private = re.compile(
        r"(?<!\bself)(?<!\bcls)\._(?!replace\b|asdict\b|fields\b|swap_data_ptr_|_)\w+|from \S+ import .*\b_\w"
    )
    package = Path(patches.__file__).parent.parent
    exempt = ("processes.py", "jit.py", "compat.py")
    files = [file for file in package.rglob("*.py") if file.name not in exempt]
    files = [file for file in files if not file.is_relative_to(package / "patches")]
    assert len(files) > 100
    assert [(file.name, found) for file in files if (found := private.findall(file.read_text()))] == []


@pytest.mark.usefixtures("gpu_host")
def test_a_gpu_launch_is_patched_only_if_it_asks(applied):
    args = SimpleNamespace(moe_a2a_backend="deepep", ep_dispatch_algorithm="static", eplb_algorithm="deepseek")
    args.enable_waterfill, args.load_balance_method = False, "auto"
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
    balanced.enable_waterfill = True
    series.apply_for(balanced)
    assert applied == [*series.ANY_HOST, *series.BALANCER, *series.WATERFILL]
    applied.clear()
    EpConfig(ep_model_files="plugin").attach_to(args)
    series.apply_for(args)
    assert applied == [*series.ANY_HOST, *series.OUR_MODEL_FILES]


@pytest.mark.usefixtures("other_sglang")
@pytest.mark.parametrize(
    "flags",
    [
        "--moe-a2a-backend moonep",
        "--eplb-algorithm=incremental",
        "--ep-mode off",
        "--ep-skip-startup-check",
        "--config",
    ],
)
def test_an_untested_sglang_stops_a_launch_with_our_flags_unless_it_is_allowed(monkeypatch, applied, flags, tmp_path):
    (config := tmp_path / "launch.yaml").write_text("tp-size: 8\nep-dispatch-algorithm: balanced")
    monkeypatch.setattr(sys, "argv", ["launch_server", *flags.replace("--config", f"--config {config}").split()])
    with pytest.raises(SystemExit, match=r"0\.5\.23 and 1\.0\.1, but 1\.1\.0 is .*SGLANG_EP_ALLOW_UNTESTED=1"):
        series.install()
    assert (applied, host.activate_platform()) == ([], None)
    monkeypatch.setenv("SGLANG_EP_ALLOW_UNTESTED", "1")
    series.install()
    assert applied == list(series.ENTRY)


@pytest.mark.usefixtures("other_sglang")
@pytest.mark.parametrize("flags", ["--moe-a2a-backend deepep", "--served-model-name balanced", "--model-path=moonep"])
def test_an_untested_sglang_leaves_any_other_launch_alone(monkeypatch, applied, flags):
    monkeypatch.setattr(sys, "argv", ["launch_server", *flags.split()])
    series.install()
    assert applied == []


def test_only_one_module_asks_which_release_is_installed():
    files = Path(patches.__file__).parent.parent.rglob("*.py")
    # The other two only name it in messages, or compare it with the tested ones.
    assert {file.name for file in files if "installed_sglang" in file.read_text()} == {
        "compat.py",
        "host.py",
        "series.py",
    }


def test_the_platform_yields_to_an_accelerator_or_another_engine(monkeypatch):
    needed = host.needs_cpu_platform.__wrapped__
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert not needed()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert needed()
    for name, value in (("SGLANG_USE_CPU_ENGINE", "1"), ("SGLANG_PLATFORM", "another")):
        with monkeypatch.context() as scoped:
            scoped.setenv(name, value)
            assert not needed()
