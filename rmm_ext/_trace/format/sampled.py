"""Writes the trace of an allocator that tells only its totals. See docs/trace-format.md."""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace

from rmm_ext._native._recorder import TraceWriter
from rmm_ext._trace.format import Kind, Process
from rmm_ext._trace.format.recording import Destination, description

PERIOD_MS = 50

_ADDRESS = 1  # one block stands for all live bytes, and each sample replaces it


class SampledTrace:
    """The file appears with the first event. One thread at a time may use it."""

    def __init__(self, destination: Destination, start: float) -> None:
        self._destination, self._start = destination, start
        self._process: Process | None = None
        self._path: str | None = None
        self._writer: TraceWriter | None = None
        self._stopped = False

    def describe(self, process: Process) -> None:
        self._process = process = replace(process, sample_ms=PERIOD_MS)
        if self._writer:
            self._write(lambda writer: writer.add_description(description(process)))

    def add_sample(self, device: int, live_bytes: int, held_bytes: int) -> None:
        live = Kind.ALLOCATE if live_bytes else Kind.FREE, _ADDRESS, live_bytes
        self._add(device, (Kind.HELD, 0, held_bytes), live)

    def add_failure(self, device: int, requested_bytes: int) -> None:
        self._add(device, (Kind.OUT_OF_MEMORY, 0, requested_bytes))

    def add_step(self, device: int) -> None:
        self._add(device, (Kind.STEP, 0, 0))

    def finish(self) -> None:
        if self._writer:
            self._write(TraceWriter.finish)
        self._stop()

    def _add(self, device: int, *events: tuple[Kind, int, int]) -> None:
        now = int((time.monotonic() - self._start) * 1e9)

        def add(writer: TraceWriter) -> None:
            for kind, address, size in events:
                writer.add_event(now, device, kind, address, size, kind != Kind.HELD)

        self._write(add)

    def _write(self, action: Callable[[TraceWriter], None]) -> None:
        if self._stopped or self._process is None:
            return
        try:
            if not self._writer:
                self._path = self._destination.path(self._process)
                self._writer = TraceWriter(os.fsencode(self._path), self._destination.keep_bytes)
                self._writer.add_description(description(self._process))
            action(self._writer)
            self._writer.flush()
        except RuntimeError as error:
            self._stop()
            print(
                f"rmm_ext: warning: stopped recording to {self._path}: {error}. The "
                "program goes on, and what was written still opens.",
                file=sys.stderr,
            )

    def _stop(self) -> None:
        self._stopped = True
        if self._writer:
            self._writer.close()
