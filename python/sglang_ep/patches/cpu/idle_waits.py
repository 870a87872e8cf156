"""Makes the DP controller wait on its socket, and a scheduler with no batch nap, where both would spin.

Why: the controller polls without pause even under load, and so takes a whole core from the ranks. `--sleep-on-idle`
does not reach it, nor a decode server that waits for a prefill, and can hold another DP rank's request for a second.

Drop when: SGLang's loops block while they have nothing to do.
"""

import time
from typing import Any

from sglang.srt.managers.data_parallel_controller import sock_recv

from sglang_ep.patches import hooks

_POLL_MILLISECONDS = 100
_NAP_SECONDS = 0.005


def apply() -> None:
    hooks.assign("sglang.srt.managers.data_parallel_controller.sock_recv", _receive_when_ready)
    hooks.after("sglang.srt.managers.scheduler.Scheduler.on_idle", lambda *_: time.sleep(_NAP_SECONDS))


def _receive_when_ready(socket: Any, *args: Any, **kwargs: Any) -> Any:
    socket.poll(_POLL_MILLISECONDS)
    return sock_recv(socket, *args, **kwargs)
