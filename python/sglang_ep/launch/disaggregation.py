"""What is refused and chosen for a prefill or decode server on the portable platform."""

import importlib
import logging
import os
from pathlib import Path
from typing import Any

from sglang.srt.environ import envs

from sglang_ep.settings import LaunchError, flag

logger = logging.getLogger(__name__)

_TCP = "mooncake_tcp"
_BACKENDS = ("mooncake", _TCP, "fake")
# Each needs a CUDA kernel or pinned memory.
_REFUSED = ("disaggregation_enable_kv_checksum", "disaggregation_decode_enable_offload_kvcache")
_RDMA_DEVICES = Path("/sys/class/infiniband")
# What Mooncake's wheel links to and does not bring, by Debian's and Ubuntu's names.
_SYSTEM_PACKAGES = {"libibverbs.so": "libibverbs1", "libnuma.so": "libnuma1", "libcurl.so": "libcurl4"}


def resolve_transfer(args: Any) -> dict[str, Any]:
    """The arguments to declare. args: SGLang's view of them."""
    if args.disaggregation_mode == "null":
        return {}
    backend = args.disaggregation_transfer_backend
    if backend not in _BACKENDS:
        raise LaunchError(
            f"The portable platform cannot run with --disaggregation-transfer-backend {backend}; use mooncake or {_TCP}"
        )
    for name in _REFUSED:
        if getattr(args, name):
            raise LaunchError(f"The portable platform cannot run with {flag(name)}")
    if backend == "fake":
        return {}
    asks_for_tcp = backend == _TCP or envs.MOONCAKE_PROTOCOL.get() == "tcp" or os.environ.get("MC_FORCE_TCP") == "1"
    if not asks_for_tcp and any(_RDMA_DEVICES.glob("*")):
        return {}
    logger.warning(
        "%sMooncake runs over TCP%s. Its ports listen on every interface, with no authentication",
        "" if asks_for_tcp else "This host has no RDMA device, so ",
        ", and --disaggregation-ib-device is ignored" if args.disaggregation_ib_device else "",
    )
    return {"disaggregation_transfer_backend": _TCP}


def require_mooncake() -> None:
    try:
        importlib.import_module("mooncake.engine")
    except ImportError as error:
        missing = [f"the system package {name}" for file, name in _SYSTEM_PACKAGES.items() if file in str(error)]
        remedy = missing[0] if missing else "sglang-ep's `disaggregation` extra"
        raise LaunchError(f"Mooncake's transfer engine does not import ({error}); install {remedy}") from None
