"""Host time of allocate-free pairs, taken in C++ through torch's allocator interface."""

import ctypes
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import allocators, machine
from benchmarks.allocators import Allocator
from benchmarks.measure import building, native
from benchmarks.workloads.catalogue import WARM_UP_STEPS
from benchmarks.workloads.sequence import Sequence

PAIRS = 200_000


def plain(allocator: Allocator, size: int) -> float:
    """Nanoseconds for a block that is freed at once."""
    allocators.install(allocator)
    return native.nanoseconds("time_pairs", size, PAIRS)


def replayed(allocator: Allocator, path: Path, other_live_blocks: int = 0) -> tuple[Any, Any]:
    """Nanoseconds for each pair after warm-up, and whether it called the driver."""
    allocators.install(allocator)
    return time_replay(path, other_live_blocks)


def time_replay(path: Path, other_live_blocks: int = 0) -> tuple[Any, Any]:
    sequence = Sequence.load(path)
    events = np.array(sequence.events)
    native.call("prepare", sequence.block_count, sequence.stream_count)
    native.call("keep_live", other_live_blocks)
    times, called = np.full(len(events), 0.0), np.full(len(events), False)
    native.call(
        "time_replay",
        events,
        len(events),
        times,
        machine.simulator_function("memory_calls"),
        called,
    )

    allocations, frees = sequence.pairs(after_step=WARM_UP_STEPS)
    return times[allocations] + times[frees], called[allocations] | called[frees]


def churn(allocator: Allocator, live_blocks: int) -> float:
    """Nanoseconds to replace a live block chosen at random."""
    allocators.install(allocator)
    native.call("keep_live", live_blocks)
    return native.nanoseconds("time_churn", PAIRS)


def threaded(allocator: Allocator, threads: int) -> float:
    """Nanoseconds for a pair while each of several threads works on its own device."""
    allocators.install(allocator, devices=threads)
    return native.nanoseconds("time_threads", threads, 5 * PAIRS, None)


def registry(allocator: Allocator, threads: int) -> float:
    """The same for one look-up in RMM's registry, which an allocation makes and a free does not."""
    allocators.install(allocator, devices=threads)
    look_up = ctypes.CDLL(str(building.registry_library())).bench_look_up_resource
    return native.nanoseconds("time_threads", threads, 10 * PAIRS, look_up)
