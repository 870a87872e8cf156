"""Whether this host needs the CPU platform, and whether the installed SGLang is one that we can patch."""

import functools
import os
from importlib.metadata import entry_points, version

TESTED_SGLANG = ("0.5.23", "1.0.1")
# Set to 1, this lets a launch use us on any other release, or with a backend that we have not tested.
ALLOW_UNTESTED = "SGLANG_EP_ALLOW_UNTESTED"
ENTRY_POINT = "sglang_ep"

_ACCELERATORS = ("cuda", "xpu", "mps", "npu", "hpu", "musa")


def installed_sglang() -> str:
    """The version without its local part, which names a build and not a change."""
    return version("sglang").partition("+")[0]


def may_patch() -> bool:
    return installed_sglang() in TESTED_SGLANG or allows_untested()


def allows_untested() -> bool:
    return os.environ.get(ALLOW_UNTESTED) == "1"


def untested_release() -> str:
    """What to tell a user who has one."""
    return (
        f"sglang-ep supports SGLang {' and '.join(TESTED_SGLANG)}, but {installed_sglang()} is installed. "
        f"Install one of those, or set {ALLOW_UNTESTED}=1 to try this one"
    )


@functools.cache
def needs_cpu_platform() -> bool:
    """True where SGLang has nothing else to run on, or SGLANG_PLATFORM asks for us and there is no accelerator."""
    import torch

    if any(hasattr(torch, name) and getattr(torch, name).is_available() for name in _ACCELERATORS):
        return False
    if os.environ.get("SGLANG_USE_CPU_ENGINE") == "1":
        return False
    if selected := os.environ.get("SGLANG_PLATFORM"):
        return selected == ENTRY_POINT
    # SGLang refuses to start if two platforms answer, so we yield to any other that is installed.
    return entry_points(group="sglang.srt.platforms").names <= {ENTRY_POINT}


def prefers_our_files(choice: str) -> bool:
    """choice: that of `--ep-model-files`."""
    return choice == "plugin" or (choice == "auto" and needs_cpu_platform())


def activate_platform() -> str | None:
    """The `sglang.srt.platforms` entry point. On a version that we do not support, the plugin stops the launch."""
    if needs_cpu_platform() and may_patch():
        return "sglang_ep.cpu.platform:CpuPlatform"
    return None
