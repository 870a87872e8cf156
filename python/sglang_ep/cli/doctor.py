"""`sglang-ep doctor`"""

import importlib
import os
import platform
import sys
from contextlib import redirect_stdout
from importlib import metadata, util

from sglang_ep import host
from sglang_ep.cli.terminal import Lines, Result, progress, table
from sglang_ep.jit import cache_folder
from sglang_ep.patches import series
from sglang_ep.planning.dispatch.local_split import share_out

_PACKAGES = ("sglang-ep", "sglang", "torch", "triton", "transformers", "numba", "numpy")
_LIBRARIES = {"DeepEP": "deep_ep", "Mooncake": "mooncake.engine", "NIXL": "nixl"}
# In the order in which a launch applies them.
_GROUPS = (
    (series.ENTRY, "every launch"),
    (series.FRONT_END, "every launch's front end"),
    (series.CPU_PLATFORM, "the CPU platform"),
    (series.ANY_HOST, "launches that need sglang-ep"),
    (series.BALANCER, "balanced and moonep"),
    (series.WATERFILL, "--enable-waterfill"),
    (series.OUR_MODEL_FILES, "our model files"),
    (series.REQUESTS, "--load-balance-method balanced"),
)


def run() -> Result:
    versions = {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES}
    problems = _installation_problems(versions["sglang"] is not None)
    # Libraries print as they are imported.
    with progress("Importing SGLang and trying each patch"), redirect_stdout(sys.stderr):
        torch_fault = _import_fault("torch")
        on_cpu = not torch_fault and host.needs_cpu_platform()
        transports = _transports(torch_fault)
        usable = not torch_fault and versions["sglang"] and host.may_patch()
        if usable and (sglang_fault := _sglang_fault()):
            problems.append(sglang_fault)
            usable = False
        unneeded = () if on_cpu else series.CPU_PLATFORM
        patches = [
            {"name": name, "used_by": use, "state": _try(name, name in unneeded) if usable else "not tried"}
            for names, use in _GROUPS
            for name in names
        ]
    if usable:
        from sglang_ep.patches.hooks import changed_signatures

        problems += [f"A patched function has changed: {change}" for change in changed_signatures()]
    if torch_fault and versions["sglang"]:
        problems.append(f"torch is {torch_fault}")
    by_cause: dict[str, list[str]] = {}
    for patch in patches:
        if patch["state"].startswith("fails"):
            by_cause.setdefault(patch["state"], []).append(patch["name"])
    for cause, (name, *others) in by_cause.items():
        problems.append(f"The patch {name} {cause}" + f", and so do {len(others)} more" * bool(others))
    return {
        "ok": not problems,
        "versions": versions,
        "host": f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores",
        "platform": "unknown without torch" if torch_fault else _platform(on_cpu),
        "compile_cache": _compile_cache(),
        "transports": transports,
        "patches": patches,
        "problems": problems,
    }


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _installation_problems(has_sglang: bool) -> list[str]:
    problems, wanted = [], f"install sglang {' or '.join(host.TESTED_SGLANG)}"
    if not has_sglang:
        problems.append(f"SGLang is not installed. The other commands work without it; to serve, {wanted}")
    elif not host.may_patch():
        problems.append(host.untested_release())
    for group in ("sglang.srt.plugins", "sglang.srt.platforms"):
        if host.ENTRY_POINT not in metadata.entry_points(group=group).names:
            problems.append(f"SGLang cannot find us under {group}: install sglang-ep with pip")
    if (allowed := os.environ.get("SGLANG_PLUGINS")) and host.ENTRY_POINT not in map(str.strip, allowed.split(",")):
        problems.append(f"SGLANG_PLUGINS is set, and does not list {host.ENTRY_POINT}")
    return problems


def _platform(on_cpu: bool) -> str:
    import torch

    if on_cpu:
        return f"sglang-ep's CPU platform ({torch.backends.cpu.get_cpu_capability()})"
    if torch.cuda.is_available():
        return f"SGLang's own, on {torch.cuda.device_count()} x {torch.cuda.get_device_name()}"
    return "SGLang's own, or another plugin's"


def _compile_cache() -> str:
    folder = cache_folder(share_out)
    if os.access(folder, os.W_OK):
        return f"in {folder}"
    return (
        f"in {folder}, which is read-only. Each start compiles what it lacks, unless NUMBA_CACHE_DIR can be written to"
    )


def _transports(torch_fault: str) -> dict[str, str]:
    states = {"gloo": "needs torch", "NCCL": "needs torch"}
    if not torch_fault:
        import torch
        import torch.distributed as dist

        states["gloo"] = "found" if dist.is_available() and dist.is_gloo_available() else "not in this torch"
        nccl = "found" if torch.cuda.is_available() else "installed, but there is no GPU"
        states["NCCL"] = nccl if dist.is_available() and dist.is_nccl_available() else "not in this torch"
    return states | {name: _import_fault(module) or "found" for name, module in _LIBRARIES.items()}


def _import_fault(module: str) -> str:
    if util.find_spec(module.partition(".")[0]) is None:
        return "not installed"
    try:
        importlib.import_module(module)
    except Exception as error:
        return f"installed, but does not import ({_cause(error)})"
    return ""


def _sglang_fault() -> str:
    """After a failed import, every patch would fail too, and for causes that mislead."""
    try:
        importlib.import_module("sglang")
    except Exception as error:
        about_a_folder = isinstance(error, OSError) and error.filename
        remedy = ". It needs a cache folder: set SGLANG_CACHE_DIR to one that can be written to"
        return f"SGLang does not import ({_cause(error)}){remedy if about_a_folder else ''}"
    return ""


def _try(name: str, unneeded: bool) -> str:
    """Apply a patch to this process, which serves nothing, and return its state."""
    if unneeded:
        return "not needed on this host"
    try:
        series.apply_patches([name])
    except series.LaunchError as error:
        return f"fails ({_cause(error.__cause__ or error)})"
    return "applies"


def _cause(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:160]


def describe(result: Result) -> Lines:
    yield table(
        ("Package", "Version"),
        ((name, version or "not installed") for name, version in result["versions"].items()),
        text_columns=2,
    )
    yield f"Host: {result['host']}"
    yield f"Platform: {result['platform']}"
    yield f"Compiled code: {result['compile_cache']}"
    yield table(("Transport", "State"), result["transports"].items(), text_columns=2)
    yield table(("Patch", "Used by", "State"), (patch.values() for patch in result["patches"]), text_columns=3)
    yield from (f"Problem: {problem}." for problem in result["problems"])
    if result["ok"]:
        yield "No problem found."
