"""Lets `--enable-prefill-delayer` run without overlap scheduling.

Why: the delayer insists on overlap, which SGLang turns off for speculation on a CPU. All that it takes from that
setting is which group its ranks vote over, and here both are gloo.

Drop when: SGLang drops that assertion.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.runtime_context import get_schedule

from sglang_ep.patches import hooks


def apply() -> None:
    hooks.around("sglang.srt.managers.prefill_delayer.PrefillDelayer.__init__", _build)


def _build(build: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with get_schedule().override(disable_overlap_schedule=False):
        build(*args, **kwargs)
