"""The process that starts the job, and ends all of the job's processes when it ends itself.

It reads an `Order` from the first line of its input, and ends when that input closes. So the job
cannot outlive the command, even if the command is killed.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

from rmm_ext._fit.sandbox import files, holes, linux

REFUSAL = "refusal"  # a file in the shared folder, which says why there is no sandbox
_NOT_FOUND = 127


@dataclass(frozen=True)
class Order:
    command: list[str]
    environment: dict[str, str]
    is_sandboxed: bool
    stage: str
    shared: str
    likely_written: list[str]
    added_files: dict[str, str]
    """Files that exist only inside the sandbox, with their text."""


def _status(wait_status: int) -> int:
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


def _map_users(pid: int) -> None:
    """Everyone stays who they are. Only root may name other users than itself."""
    for name, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        ranges = map(str.split, Path("/proc/self", name).read_text().splitlines())
        path = Path(f"/proc/{pid}", name)
        try:
            path.write_text("".join(f"{first} {first} {count}\n" for first, _, count in ranges))
        except PermissionError:
            if name == "gid_map":
                path.with_name("setgroups").write_text("deny")
            path.write_text(f"{own} {own} 1")


def _enter_namespaces() -> None:
    pid, (reader, writer) = os.getpid(), os.pipe()
    if not (helper := os.fork()):  # the maps must be written from outside the namespace
        try:
            os.close(writer)
            if os.read(reader, 1):
                _map_users(pid)
                os._exit(0)
        finally:
            os._exit(1)
    others = linux.NEW_MOUNTS | linux.NEW_NAME | linux.NEW_IPC | linux.NEW_PIDS | linux.NEW_NETWORK
    linux.unshare(linux.NEW_USER | others)
    os.write(writer, b"!")
    if os.waitpid(helper, 0)[1]:
        raise OSError(0, "mapping the user into a namespace: not permitted")
    if first := os.fork():  # when the first process of a namespace ends, Linux kills the rest
        os._exit(_status(os.waitpid(first, 0)[1]))


def _enter_sandbox(order: Order) -> None:
    _enter_namespaces()
    layers = files.enter(Path(order.stage), Path(order.shared), [*map(Path, order.likely_written)])
    for name, text in order.added_files.items():
        with contextlib.suppress(OSError):
            Path(name).write_text(text)
    linux.start_loopback()
    socket.sethostname("localhost")  # launchers look this name up, and there is no name server
    linux.drop_privileges()
    threading.Thread(target=holes.keep_punching, args=[layers], daemon=True).start()


def _end(status: int) -> NoReturn:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(descendants, timeout=1)
    os._exit(status)


def _end_with_the_command() -> None:
    sys.stdin.buffer.read()
    _end(0)


def main() -> None:
    order = Order(**json.loads(sys.stdin.buffer.readline()))
    with contextlib.suppress(OSError):  # if the host runs out of memory, the job is killed first
        Path("/proc/self/oom_score_adj").write_text("1000")
    try:
        if order.is_sandboxed:
            _enter_sandbox(order)
        linux.adopt_orphans()
    except OSError as error:
        Path(order.shared, REFUSAL).write_text(error.strerror or str(error))
        os._exit(1)
    try:
        job = subprocess.Popen(order.command, env=order.environment, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(f"cannot start {order.command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(_NOT_FOUND)
    threading.Thread(target=_end_with_the_command, daemon=True).start()
    with contextlib.suppress(ChildProcessError):  # the other thread has ended the job
        while (ended := os.wait())[0] != job.pid:
            pass
        _end(_status(ended[1]))
    _end(0)


if __name__ == "__main__":
    main()
