"""Watches RMM's resources, through which `run` sends every library."""

import contextlib
from collections.abc import Callable

from rmm_ext._base.errors import CudaError
from rmm_ext._base.stats_record import Stats
from rmm_ext._native import _cuda, _recorder
from rmm_ext._setup.reinitialize import installed
from rmm_ext._setup.stats import glance, stats, with_whole_run_peaks
from rmm_ext._trace.format import Process, recording


class Pools:
    """`TorchAllocator` has the same methods."""

    def __init__(self, folder: str | None, keep_bytes: int) -> None:
        self._destination = recording.Destination(folder, keep_bytes) if folder else None

    def can_watch(self) -> bool:
        """False in the fork of a process that had started CUDA."""
        return not _cuda.forked()

    def capacity(self, device: int, card_bytes: int) -> int:
        """The card's bytes, or the pool's maximum if that is less."""
        maximum = installed[device].sizes.maximum if device in installed else None
        return min(card_bytes, maximum.on(card_bytes)) if maximum else card_bytes

    def record(self, process: Process) -> None:
        """Starts the trace, if there is to be one, or updates its description."""
        if self._destination:
            recording.record(self._destination, process)

    def mark_step(self) -> None:
        _recorder.mark_step()

    def stats(self) -> dict[int, Stats]:
        return _of_used_devices(stats)

    def poll(self) -> dict[int, Stats]:
        """`stats` for any thread: it opens no context, and cannot spoil a graph's capture."""
        return _of_used_devices(glance)

    def finish(self) -> None:
        _recorder.finish()


def _of_used_devices(read: Callable[[int], Stats]) -> dict[int, Stats]:
    found = []
    with contextlib.suppress(CudaError):  # a broken GPU must not spoil the exit
        devices = range(_cuda.device_count() if _cuda.driver_loaded() else 0)
        found = [with_whole_run_peaks(read(d)) for d in devices if _cuda.has_context(d)]
    # A resource that is still deferred has had no allocation.
    return {now.device: now for now in found if now.resource != "DeferredResource"}
