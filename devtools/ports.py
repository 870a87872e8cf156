"""Loopback ports for servers that bind them only later, and that take further ports at fixed offsets."""

import random
import socket
from collections import deque
from contextlib import suppress

# A server also takes up to 6 ports after `--dist-init-addr`, or those 233 to 239 after `--port`. From a multiple of 16,
# none of these is another multiple of 16.
_STRIDE = 16
# Clear of Mooncake's random ports (15000 to 17000), SGLang's (22000 up) and the kernel's.
PORTS = (*range(10000, 14752, _STRIDE), *range(17008, 21760, _STRIDE))
# A port is bound long before this many more have been handed out.
_reserved: deque[socket.socket] = deque()
_MOST_RESERVED = 32


def free_port() -> int:
    """Return a port that nothing listens on, and that no process has been given lately."""
    for port in random.SystemRandom().sample(PORTS, len(PORTS)):
        name = socket.socket(socket.AF_UNIX)
        with socket.socket() as probe, suppress(OSError):
            # Only one socket on the host can have this name, and it leaves no file behind.
            name.bind(f"\0sglang-ep-port-{port}")
            probe.bind(("127.0.0.1", port))
            _reserved.append(name)
            if len(_reserved) > _MOST_RESERVED:
                _reserved.popleft().close()
            return port
        name.close()
    raise RuntimeError("No port is free")
