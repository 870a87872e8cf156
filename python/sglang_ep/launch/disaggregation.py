"""What is chosen for a prefill or decode server on the CPU platform."""

import importlib
import logging
import os
from pathlib import Path

from sglang.srt.environ import envs
from sglang.srt.server_args import ServerArgs

from sglang_ep.config import LaunchError

logger = logging.getLogger(__name__)

TCP = "mooncake_tcp"
_RDMA_DEVICES = Path("/sys/class/infiniband")
# What Mooncake's wheel links to and does not bring, by Debian's and Ubuntu's names.
_SYSTEM_PACKAGES = {"libibverbs.so": "libibverbs1", "libnuma.so": "libnuma1", "libcurl.so": "libcurl4"}


def resolve_transfer(args: ServerArgs) -> dict[str, object]:
    """Choose TCP on a host with no RDMA device, where SGLang would stop at `--disaggregation-ib-device`."""
    backend = args.disaggregation_transfer_backend
    if args.disaggregation_mode == "null" or backend == "fake":
        return {}
    asks_for_tcp = backend == TCP or envs.MOONCAKE_PROTOCOL.get() == "tcp" or os.environ.get("MC_FORCE_TCP") == "1"
    if not asks_for_tcp and any(_RDMA_DEVICES.glob("*")):
        return {}
    logger.warning(
        "%sMooncake runs over TCP%s. Its ports listen on every interface, with no authentication",
        "" if asks_for_tcp else "This host has no RDMA device, so ",
        ", and --disaggregation-ib-device is ignored" if args.disaggregation_ib_device else "",
    )
    return {"disaggregation_transfer_backend": TCP}


def require_mooncake() -> None:
    try:
        importlib.import_module("mooncake.engine")
    except ImportError as error:
        missing = [f"the system package {name}" for file, name in _SYSTEM_PACKAGES.items() if file in str(error)]
        remedy = missing[0] if missing else "sglang-ep's `disaggregation` extra"
        raise LaunchError(f"Mooncake's transfer engine does not import ({error}); install {remedy}") from None
