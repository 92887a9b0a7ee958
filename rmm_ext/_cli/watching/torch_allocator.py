"""Watches PyTorch's own allocator, for `run --pool torch`, by sampling its statistics.

Its memory history would give every block. But that is the program's to use, and reading it would
slow the very run that ours is compared with.
"""

import contextlib
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from rmm_ext._adaptor.choice import serves_torch
from rmm_ext._base.stats_record import Stats
from rmm_ext._compat.pytorch import watching
from rmm_ext._trace.format import OUR_POOL, TORCH_ALLOCATOR, Process
from rmm_ext._trace.format.recording import Destination
from rmm_ext._trace.format.sampled import PERIOD_MS, SampledTrace

_C: Any = torch._C  # its stubs lack some of these


class TorchAllocator:
    """Made while torch initialises CUDA. `Pools` explains the methods."""

    def __init__(self, folder: str | None, keep_bytes: int, start: float) -> None:
        self._pid = os.getpid()
        self._name = _allocator_name()
        self._trace = SampledTrace(Destination(folder, keep_bytes), start) if folder else None
        self._lock = threading.RLock()
        self._devices = range(_C._cuda_getDeviceCount())
        self._stats: dict[int, Stats] = {}
        self._allocations: Counter[int] = Counter()
        self._latest: dict[int, dict[str, int]] = {}
        self._finished = threading.Event()
        watching.around_resetting_statistics(self._sample_and_reset)  # as Trainer does
        if self._trace:
            with contextlib.suppress(RuntimeError):  # a plug-in allocator has no observers
                _C._cuda_attach_out_of_memory_observer(self._note_failure)
            threading.Thread(target=self._keep_sampling, name="rmm_ext trace", daemon=True).start()

    def can_watch(self) -> bool:
        return os.getpid() == self._pid

    def capacity(self, device: int, card_bytes: int) -> int:
        return card_bytes

    def record(self, process: Process) -> None:
        with self._lock:
            if process.wall_ms is not None:  # the last description has the totals
                counts = self._allocations
                gpus = {d: replace(g, allocations=counts.get(d)) for d, g in process.gpus.items()}
                process = replace(process, gpus=gpus)
            if self._trace:
                self._trace.describe(process)

    def mark_step(self) -> None:
        with self._lock:
            self._sample()
            for device in self._stats:
                if self._trace:
                    self._trace.add_step(device)

    def stats(self) -> dict[int, Stats]:
        with self._lock:
            self._sample()
            return dict(self._stats)

    poll = stats

    def finish(self) -> None:
        self._finished.set()
        with self._lock:
            if self._trace:
                self._trace.finish()

    def _keep_sampling(self) -> None:
        while not self._finished.wait(PERIOD_MS / 1000):
            self._sample()

    def _sample_and_reset(self, reset: Callable[[int], None], device: int) -> None:
        if not self.can_watch():
            return reset(device)
        with self._lock:
            self._sample()
            reset(device)
            self._sample()

    def _note_failure(self, device: int, requested_bytes: int, *_: int) -> None:
        with self._lock:
            self._sample()
            if self._trace:
                self._trace.add_failure(device, requested_bytes)

    def _sample(self) -> None:
        with self._lock, contextlib.suppress(RuntimeError):  # a plug-in allocator has none
            for device in filter(_C._cuda_hasPrimaryContext, self._devices):
                now = _read(device)
                before = self._latest.get(device, dict.fromkeys(now, 0))
                if now != before:
                    self._latest[device] = now
                    self._account(device, before, now)

    def _account(self, device: int, before: dict[str, int], now: dict[str, int]) -> None:
        rise = {name: max(0, now[name] - before[name]) for name in now}  # a reset lowers them
        old = self._stats.get(device, Stats(device=device, resource=self._name))
        self._stats[device] = replace(
            old,
            live_bytes=now["live"],
            held_bytes=now["held"],
            peak_live_bytes=max(old.peak_live_bytes or 0, now["peak live"]),
            peak_held_bytes=max(old.peak_held_bytes or 0, now["peak held"]),
            driver_calls=(old.driver_calls or 0) + rise["driver calls"],
            torch_live_bytes=now["live"],
            failed_requests=(old.failed_requests or 0) + rise["failures"],
        )
        self._allocations[device] += rise["allocations"]
        if self._trace:
            live = now["peak live" if rise["peak live"] else "live"]
            held = now["peak held"] if rise["peak held"] else max(before["held"], now["held"])
            if rise["peak live"] or rise["peak held"]:  # a peak between two samples
                self._trace.add_sample(device, live, max(live, held))
            self._trace.add_sample(device, now["live"], now["held"])


def _read(device: int) -> dict[str, int]:
    stats = _C._cuda_memoryStats(device)
    live, held = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
    return {
        "live": live["current"],
        "peak live": live["peak"],
        "held": held["current"],
        "peak held": held["peak"],
        "driver calls": stats["num_device_alloc"] + stats["num_device_free"],
        "allocations": stats["allocation"]["all"]["allocated"],
        "failures": stats["num_ooms"],
    }


def _allocator_name() -> str:
    if not serves_torch():
        return TORCH_ALLOCATOR
    print(
        "rmm_ext: the program installs rmm_ext's allocator itself, in spite of `--pool torch`. "
        "Take that call out to compare the two.",
        file=sys.stderr,
    )
    return OUR_POOL
