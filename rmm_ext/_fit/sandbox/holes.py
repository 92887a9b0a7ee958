"""Frees the memory under the zeros that a job writes. A large model's checkpoint is all zeros."""

import contextlib
import mmap
import os
import signal
import stat
import time

import psutil

_STEP = 256 << 20  # bytes written between two rounds
_CHUNK = 1 << 18
_ZEROS = bytes(_CHUNK)
_POLL_SECONDS = 0.05


def _used(layers: int) -> int:
    info = os.statvfs(layers)
    return (info.f_blocks - info.f_bfree) * info.f_frsize


def _punch(file: int, size: int) -> None:
    with mmap.mmap(file, size) as view, contextlib.suppress(OSError):  # raised after the last data
        start = 0
        while (start := os.lseek(file, start, os.SEEK_DATA)) + _CHUNK <= size:
            if os.pread(file, _CHUNK, start) == _ZEROS:
                view.madvise(mmap.MADV_REMOVE, start, _CHUNK)
            start += _CHUNK


def _punch_all(layers: int) -> None:
    for _, _, names, folder in os.fwalk(dir_fd=layers):
        for name in names:
            with contextlib.suppress(OSError):
                info = os.stat(name, dir_fd=folder, follow_symlinks=False)
                if stat.S_ISREG(info.st_mode) and info.st_blocks * 512 >= _CHUNK:
                    with open(os.open(name, os.O_RDWR, dir_fd=folder), "rb") as file:
                        _punch(file.fileno(), info.st_size)


def _signal(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def keep_punching(layers: int) -> None:
    """`layers` is the open folder that holds the sandbox's writes. The job waits meanwhile."""
    after_last_round = 0
    while True:
        time.sleep(_POLL_SECONDS)
        if _used(layers) < after_last_round * 1.25 + _STEP:
            continue
        job = psutil.Process().children(recursive=True)
        _signal(job, signal.SIGSTOP)
        try:
            _punch_all(layers)
        finally:
            _signal(job, signal.SIGCONT)
        after_last_round = _used(layers)
