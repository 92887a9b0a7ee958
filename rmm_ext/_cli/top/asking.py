"""Finds this user's jobs and asks them. _cpp/top/server.hpp describes the other side."""

import contextlib
import dataclasses
import json
import os
import re
import shlex
import socket
import struct
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from rmm_ext._base.stats_record import Stats
from rmm_ext._cli import CommandError
from rmm_ext._cli.nvidia_smi import as_nvidia_smi_numbers

Row = dict[str, Any]  # one process on one GPU, as `--json` prints it

FIGURES_SECONDS, EXPLANATION_SECONDS = 2, 5
_STATS = [field.name for field in dataclasses.fields(Stats)]
_OWN_FIELDS = "rank", "growth_bytes_per_second", "stale_seconds"


def ask_all() -> list[Row]:
    with contextlib.ExitStack() as stack:
        # Every job is asked before any is waited for, so jobs that are stopped share one wait.
        jobs = [stack.enter_context(_Job(pid, name, b"f")) for pid, name in find_jobs()]
        deadline = time.monotonic() + FIGURES_SECONDS
        rows = [row for job in jobs for row in job.rows(deadline)]
    return sorted(rows, key=lambda row: (row["rank"] is None, row["rank"] or 0, row["pid"]))


def ask_one(pid: int) -> list[Row]:
    for name in (name for found, name in find_jobs() if found == pid):
        with _Job(pid, name, b"e") as job:
            if not (rows := job.rows(time.monotonic() + FIGURES_SECONDS)):
                continue
            if not rows[0]["answers"]:
                raise CommandError(
                    f"process {pid} does not answer. If it is stopped, continue it with "
                    f"`kill -CONT {pid}`; if it is very busy, try again."
                )
            parts = job.read(time.monotonic() + EXPLANATION_SECONDS) or {}
        missing = dict.fromkeys(("explanation", "kinds", "modules"))
        return [row | parts.get(str(row["device"]), missing) for row in rows]
    raise CommandError(f"{_why_not_listed(pid)} `rmm-ext top` lists the jobs that can be asked.")


def find_jobs() -> list[tuple[int, str]]:
    """The pid and the socket's name of each."""
    sockets = Path("/proc/net/unix").read_text(encoding="latin-1")
    pattern = rf" @(rmm_ext-top-{os.geteuid()}-(\d{{1,8}})-\d+)$"
    return sorted({(int(pid), name) for name, pid in re.findall(pattern, sockets, re.MULTILINE)})


def _why_not_listed(pid: int) -> str:
    try:
        if psutil.Process(pid).uids().effective != os.geteuid():
            return f"process {pid} belongs to another user, and only that user can ask it."
    except (psutil.Error, ValueError, OverflowError):
        return f"there is no process {pid} on this machine."
    return (
        f"process {pid} has no rmm_ext pool. It may be a launcher, or not have used a GPU yet; "
        "for a job in a container, run this inside the container."
    )


class _Job(contextlib.AbstractContextManager["_Job"]):
    def __init__(self, pid: int, name: str, question: bytes) -> None:
        self._pid, self._is_ours = pid, True
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        try:
            self._socket.connect(f"\0{name}")
            # Anyone can take any name, so ask the kernel whose socket this is.
            peer = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            self._is_ours = struct.unpack("iII", peer)[1] == os.geteuid()
            if self._is_ours:
                self._socket.send(question)
        except OSError as error:
            # A full queue means that it is stopped. Anything else means that it has just ended.
            self._is_ours = isinstance(error, BlockingIOError)

    def __exit__(self, *_: object) -> None:
        self._socket.close()

    def read(self, deadline: float) -> Any:
        """The next answer, or None if it does not come in time."""
        data = bytearray()
        with contextlib.suppress(OSError, ValueError):
            while not data.endswith(b"\0"):
                self._socket.settimeout(max(deadline - time.monotonic(), 0))
                if not (packet := self._socket.recv(1 << 16)):
                    return None
                data += packet
            return json.loads(data[:-1].decode(errors="replace"))
        return None

    def rows(self, deadline: float) -> list[Row]:
        if not self._is_ours:
            return []
        readings = self.read(deadline)
        if not readings and not psutil.pid_exists(self._pid):
            return []
        return list(self._rows([{}] if readings is None else readings))

    def _rows(self, readings: list[dict[str, Any]]) -> Iterator[Row]:
        command = ""
        with contextlib.suppress(psutil.Error):
            command = shlex.join(psutil.Process(self._pid).cmdline())
        for reading in readings:
            yield {
                "pid": self._pid,
                "gpu": _gpu_name(reading["uuid"]) if reading else None,
                **{name: reading.get(name) for name in (*_OWN_FIELDS, *_STATS)},
                "lines": reading.get("lines", []),
                "command": command,
                "answers": bool(reading),
            }


def _gpu_name(digits: str) -> int | str:
    name = f"GPU-{uuid.UUID(digits)}"
    numbers, _ = as_nvidia_smi_numbers((name,))
    return numbers.get(name, digits[:8])
