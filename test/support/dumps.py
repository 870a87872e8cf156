"""SGLang's request dumps and crash dump."""

import pickle
import stat
from dataclasses import asdict

from devtools.server import ADMIN_KEY


def read_private_dump(file):
    """Returns each request's body for `/generate`, made as SGLang's replay script makes it, with its recorded reply."""
    content = file.read_bytes()
    assert ADMIN_KEY.encode() not in content
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    dump = pickle.loads(content)
    assert dump["server_args"]["admin_api_key"] == "<redacted>"
    return [(asdict(request), reply) for request, reply, _, _ in dump["requests"]]
