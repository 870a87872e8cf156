"""What the patches need to know of SGLang's HTTP server."""

import sys
from typing import Any


def http_app() -> Any:
    """None under `sglang.Engine`, which has no HTTP server."""
    return getattr(sys.modules.get("sglang.srt.entrypoints.http_server"), "app", None)
