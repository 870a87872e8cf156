"""The Dockerfile's steps, in an environment that has only SGLang. No container engine is needed, or used."""

import os
import re
import shutil
import subprocess
import sys
from functools import partial

import pytest

from devtools.server import DP_ATTENTION, serve
from support.checkpoints import deepseek_v3_config, random_prompts, write_checkpoint
from support.monitoring import DEPLOY
from support.oracle import COPY_EAGERLY, INCREMENTAL, SMALL_MODEL, Oracle, rebalances
from support.read_only import can_mount_read_only, mount_read_only

pytestmark = [pytest.mark.slow, pytest.mark.image, pytest.mark.timeout(1800)]

ROOT = DEPLOY.parent
UV = (sys.executable, "-m", "uv", "--quiet", "pip")


def build(dockerfile, folder, env):
    """Returns the variables that it sets."""
    variables = {}
    for word, rest in re.findall(r"^(ENV|COPY|RUN) (.*)", dockerfile.replace("/opt/", f"{folder}/"), re.MULTILINE):
        if word == "ENV":
            variables.update([rest.split("=")])
        elif word == "RUN":
            subprocess.run(rest, shell=True, check=True, env=env | variables, cwd=folder)
        elif (parts := rest.split())[-1].endswith("/"):
            os.makedirs(parts[-1])
            for name in parts[:-1]:
                shutil.copy(ROOT / name, parts[-1])
        else:
            shutil.copytree(ROOT / parts[0], parts[1], ignore=shutil.ignore_patterns("__pycache__"))
    return variables


def test_it_changes_no_package_and_serves_with_the_planners_that_it_compiled(tmp_path):
    dockerfile, python = (DEPLOY / "Dockerfile").read_text(), tmp_path / "venv/bin/python"
    (release,) = re.findall(r"sglang:v(\S+)", dockerfile)
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    only_sglang = ["--python", python, "--constraint", ROOT / "constraints.txt", f"sglang=={release}", "pip>=23"]
    subprocess.run([*UV, "install", *only_sglang], check=True)

    def packages():
        return set(
            subprocess.check_output([*UV[:-2], "pip", "list", "--format=freeze", "--python", python], text=True).split()
        )

    before = packages()
    variables = build(dockerfile, tmp_path, os.environ | {"PATH": f"{python.parent}:{os.environ['PATH']}"})
    assert {line.partition("==")[0] for line in packages() - before} == {"sglang-ep", "tree-sitter", "tree-sitter-bash"}
    assert before <= packages()

    installed = next(tmp_path.glob("venv/lib/*/site-packages/sglang_ep"))
    for file in installed.rglob("*.py"):
        # As an image's layers round it.
        os.utime(file, (1e9, 1e9))
    # The CPU's kernels are not the image's, and may go to the home folder.
    prepare = partial(mount_read_only, installed) if can_mount_read_only(installed) else None
    env = variables | {"NUMBA_DEBUG_CACHE": "1", "PYTHONUNBUFFERED": "1", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    model, flags = write_checkpoint(deepseek_v3_config(), tmp_path / "model"), (*COPY_EAGERLY, *INCREMENTAL)
    with serve(model, (*DP_ATTENTION, *flags, *SMALL_MODEL), python=str(python), env=env, prepare=prepare) as server:
        Oracle(model).check(server, random_prompts([7, 150]), 60)
        assert rebalances(server)
        assert re.search(r"data loaded from .*planning/placement", server.log)
        assert not re.findall(r"data saved to .*/(?:planning|placement)[/_].*", server.log)
