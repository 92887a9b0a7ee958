"""The system calls for namespaces and mounts, which Python 3.11 does not wrap."""

import ctypes
import fcntl
import os
import socket
import struct
from pathlib import Path

NEW_USER = 0x10000000
NEW_MOUNTS, NEW_NAME, NEW_IPC, NEW_PIDS, NEW_NETWORK = 1 << 17, 1 << 26, 1 << 27, 1 << 29, 1 << 30
BIND, RECURSIVE, PRIVATE = 1 << 12, 1 << 14, 1 << 18

_SET_DUMPABLE, _DROP_CAPABILITY, _SET_SUBREAPER, _NO_NEW_PRIVILEGES = 4, 24, 36, 38
# What lets root read, write and own files, signal its children and listen on low ports.
_HARMLESS_CAPABILITIES = {0, 1, 3, 4, 5, 6, 7, 10}
_MOUNT_SETATTR, _CURRENT_FOLDER, _AT_RECURSIVE, _DETACH = 442, -100, 0x8000, 2
_SET_INTERFACE_FLAGS, _UP = 0x8914, 1

_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: object, purpose: str) -> None:
    words = [os.fsencode(each) if isinstance(each, str | Path) else each for each in arguments]
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in words]
    if getattr(_libc, name)(*words) < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{purpose}: {os.strerror(number)}")


def unshare(flags: int) -> None:
    _call("unshare", flags, purpose="making namespaces")


def mount(source: str | Path, target: Path, kind: str = "", flags: int = 0, data: str = "") -> None:
    _call("mount", source, target, kind, flags, data or None, purpose=f"mounting {source}")


def bind_read_only(source: Path, target: Path) -> None:
    mount(source, target, flags=BIND | RECURSIVE)
    read_only = struct.pack("4Q", 1, 0, 0, 0)
    arguments = _CURRENT_FOLDER, target, _AT_RECURSIVE, read_only, len(read_only)
    _call("syscall", _MOUNT_SETATTR, *arguments, purpose=f"making {source} read-only")


def change_root(root: Path) -> None:
    """The old root is detached, so that no path leads back to it."""
    os.chdir(root)
    _call("pivot_root", ".", ".", purpose="changing the root")
    _call("umount2", ".", _DETACH, purpose="detaching the old root")


def start_loopback() -> None:
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _UP))


def drop_privileges() -> None:
    """The programs that this process starts cannot change its mounts or trace it."""
    last = int(Path("/proc/sys/kernel/cap_last_cap").read_text())
    for capability in set(range(last + 1)) - _HARMLESS_CAPABILITIES:
        _call("prctl", _DROP_CAPABILITY, capability, 0, 0, 0, purpose="dropping a capability")
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0, purpose="refusing new privileges")
    _call("prctl", _SET_DUMPABLE, 0, 0, 0, 0, purpose="refusing tracers")


def adopt_orphans() -> None:
    _call("prctl", _SET_SUBREAPER, 1, 0, 0, 0, purpose="adopting orphans")
