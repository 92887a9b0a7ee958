"""Replays a sequence and watches what the allocator takes from the driver."""

import ctypes
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks import allocators, machine
from benchmarks.allocators import Allocator
from benchmarks.measure import native
from benchmarks.measure.replaying import replay
from benchmarks.workloads.sequence import Action, Sequence


def _replay(sequence: Sequence, least_free: ctypes.c_size_t | None) -> Iterator[None]:
    """Yields at the end of each step."""
    watch = None if least_free is None else ctypes.byref(least_free)
    for action in replay(sequence, "replay", watch):
        if action == Action.END_STEP:
            yield
        elif action == Action.ALLOCATE_BUFFER and least_free is not None:
            least_free.value = min(least_free.value, torch.cuda.mem_get_info()[0])


def _lag(lagging: bool) -> None:
    os.environ["SIMCUDA_LAZY"] = str(int(lagging))


def shrink_card(gib: int | None) -> None:
    """Call before CUDA is used."""
    if gib and machine.simulated():
        os.environ["SIMCUDA_GIB"] = str(gib)
    elif gib:
        native.call("leave_free", gib << 30)


def measure(
    allocator: Allocator, path: Path, lagging: bool, card_gib: int | None = None
) -> dict[str, Any]:
    """Each step's peak of held bytes, and the driver memory calls up to its end.

    A lagging simulated GPU finishes no work until the host waits, as it does after each step.
    """
    _lag(lagging)
    shrink_card(card_gib)
    allocators.install(allocator)
    free = torch.cuda.mem_get_info()[0]
    if machine.simulated():
        free += machine.simulator().used(0)
    least_free = ctypes.c_size_t(free)
    held, calls = [], []
    for _ in _replay(Sequence.load(path), least_free):
        if lagging:
            torch.cuda.synchronize()
        held.append(free - least_free.value)
        calls.append(machine.driver_memory_calls())
        least_free.value = torch.cuda.mem_get_info()[0]
    # The simulator also sees what is held for a moment inside a call.
    peak = machine.simulator().peak(0) if machine.simulated() else max(held)
    return {"peak_held_bytes": peak, "held_by_step": held, "calls_by_step": calls}


def under_cap(
    allocator: Allocator, path: Path, cap: int, most_steps: int | None = None
) -> dict[str, Any]:
    """Replays on a lagging GPU that has `cap` bytes free. Raises MemoryError if that is too few."""
    _lag(True)
    native.call("leave_free", cap)
    allocators.install(allocator, cap=cap)
    waits = machine.host_waits()
    steps = 0
    for _ in itertools.islice(_replay(Sequence.load(path), None), most_steps):
        torch.cuda.synchronize()
        steps += 1
    if waits is None:
        return {"cap_bytes": cap, "calls": None, "host_waits": None}
    return {
        "cap_bytes": cap,
        "calls": machine.simulator().memory_calls() - 1,  # but the one that filled the device
        "host_waits": machine.simulator().host_waits() - waits - steps,
    }
