"""Make folders read-only for this process and its children, as a hardened container's are. That binds root too."""

import ctypes
import os

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_READ_ONLY, _REMOUNT, _BIND, _RECURSIVE, _PRIVATE = 1, 32, 4096, 16384, 1 << 18


def mount_read_only(*folders):
    """Raises OSError where this user may not."""
    libc = ctypes.CDLL(None, use_errno=True)

    def check(status):
        if status:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    check(libc.unshare(_NEW_MOUNTS | (_NEW_USERS if os.geteuid() else 0)))
    check(libc.mount(None, b"/", None, _RECURSIVE | _PRIVATE, None))
    for folder in map(os.fsencode, folders):
        check(libc.mount(folder, folder, None, _BIND, None))
        check(libc.mount(None, folder, None, _REMOUNT | _BIND | _READ_ONLY, None))


def can_mount_read_only(folder):
    if not (child := os.fork()):
        try:
            mount_read_only(folder)
        except OSError:
            os._exit(1)
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0
