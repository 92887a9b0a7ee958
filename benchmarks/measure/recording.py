"""Runs a program under PyTorch's own allocator and notes what it asks for.

On simulated GPUs the notes can also have its kernels' modelled times and its waits.
"""

import contextlib
import ctypes
import dataclasses
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import rmm
import torch

from benchmarks import allocators, machine
from benchmarks.allocators import Allocator
from benchmarks.measure import native
from benchmarks.workloads import real_jobs
from benchmarks.workloads.catalogue import Workload
from benchmarks.workloads.sequence import EVENT, Action, Sequence


class _Buffer:
    """Gives a DeviceBuffer, which takes no weak reference, a finaliser."""

    def __init__(self, size: int) -> None:
        self.buffer = rmm.DeviceBuffer(size=size)
        native.call("note", Action.ALLOCATE_BUFFER, self.buffer.ptr, size, 0)
        weakref.finalize(self, native.call, "note", Action.FREE_BUFFER, self.buffer.ptr, 0, 0)


@contextlib.contextmanager
def _noting_calls() -> Iterator[None]:
    """Notes what the allocator's own trace does not report."""
    graph_class = torch.cuda.CUDAGraph
    record_stream, empty_cache = torch.Tensor.record_stream, torch.cuda.empty_cache
    begin, end = graph_class.capture_begin, graph_class.capture_end
    pools: dict[Any, int] = {}

    def note_stream(tensor: torch.Tensor, stream: Any) -> None:
        record_stream(tensor, stream)
        address = tensor.untyped_storage().data_ptr()
        native.call("note", Action.RECORD_STREAM, address, 0, stream.native_handle)

    def note_emptying() -> None:
        native.call("note", Action.EMPTY_CACHE, 0, 0, 0)
        empty_cache()

    def note_begin(graph: Any, pool: Any = None, *args: Any, **kwargs: Any) -> None:
        pool = pool or torch.cuda.graph_pool_handle()
        begin(graph, pool, *args, **kwargs)
        stream = torch.cuda.current_stream().cuda_stream
        native.call("note", Action.BEGIN_CAPTURE, pools.setdefault(pool, len(pools)), 0, stream)

    def note_end(graph: Any) -> None:
        native.call("note", Action.END_CAPTURE, 0, 0, 0)
        end(graph)

    with (
        mock.patch.object(torch.Tensor, "record_stream", note_stream),
        mock.patch.object(torch.cuda, "empty_cache", note_emptying),
        mock.patch.multiple(graph_class, capture_begin=note_begin, capture_end=note_end),
    ):
        yield


def _take_events() -> Iterator[np.ndarray[Any, Any]]:
    count = ctypes.c_int64(1)
    while count.value:
        events = np.empty(1 << 16, dtype=EVENT)
        native.call("take_events", events, len(events), ctypes.byref(count))
        yield events[: count.value].copy()


def _listen_to(start: Callable[[], Iterator[object]], with_work: bool = True) -> Sequence:
    if with_work:
        machine.choose_clock(machine.CLOCKS[0])
    torch.cuda.synchronize()
    native.call("listen", machine.simulator_function("listen") if with_work else None)
    parts: list[np.ndarray[Any, Any]] = []
    with _noting_calls():
        for _ in start():
            native.call("note", Action.END_STEP, 0, 0, 0)
            parts += _take_events()
    events = np.concatenate(parts)
    of_tensors = Sequence(events[events["action"] <= Action.END_STEP]).live_bytes().max()
    counted = torch.cuda.memory_stats()["requested_bytes.all.peak"]
    # PyTorch goes on counting a freed block until the streams recorded for it have finished.
    if of_tensors > counted or (
        of_tensors < counted and Action.RECORD_STREAM not in events["action"]
    ):
        raise RuntimeError(f"recorded a peak of {of_tensors} bytes, but PyTorch counts {counted}")
    return Sequence(events)


def record_steps(start: Callable[[], Iterator[object]]) -> Sequence:
    """The sequence of a program that yields after each step, in a process that is new to CUDA."""
    return _listen_to(start).with_records_paired()


def record(allocator: Allocator, workload: Workload, path: Path) -> None:
    if allocator != allocators.DEFAULT:
        raise ValueError(f"only the default allocator can record, not {allocator.name}")
    period = workload.kind.period
    # The first step builds the model, and the next period may still free what that one left.
    run = dataclasses.replace(workload, steps=1 + 2 * period) if period else workload
    # Pricing each kernel is slow, and only steps that repeat are replayed on the clock.
    sequence = _listen_to(lambda: real_jobs.start(run, _Buffer), with_work=bool(period))
    if period:
        sequence = sequence.repeated(period, workload.steps)
    sequence.with_records_paired().save(path)
