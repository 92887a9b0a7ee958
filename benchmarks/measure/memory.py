"""Replays a sequence and watches what the allocator takes from the driver."""

import ctypes
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import allocators, machine
from benchmarks.allocators import Allocator
from benchmarks.measure import native
from benchmarks.measure.replaying import replay
from benchmarks.workloads.catalogue import SETTLING_STEPS
from benchmarks.workloads.sequence import Action, Sequence


def _replay(sequence: Sequence, least_free: ctypes.c_size_t | None) -> Iterator[None]:
    """Yields at the end of each step."""
    watch = None if least_free is None else ctypes.byref(least_free)
    for action in replay(sequence, "replay", watch):
        if action == Action.END_STEP:
            yield
        elif action == Action.ALLOCATE_BUFFER and least_free is not None:
            least_free.value = min(least_free.value, torch.cuda.mem_get_info()[0])


def _lag() -> None:
    os.environ["SIMCUDA_LAZY"] = "1"


def shrink_card(card: int | None) -> None:
    """To that many bytes. Call before CUDA is used."""
    if card and machine.simulated():
        os.environ["SIMCUDA_MIB"] = str(card // machine.PAGE * machine.PAGE >> 20)
    elif card:
        native.call("leave_free", card)


def _driver_counts() -> tuple[float, int, int]:
    simulator = machine.simulator()
    return simulator.memory_seconds(), simulator.memory_calls(), simulator.mappings()


def measure(allocator: Allocator, path: Path, card: int | None = None) -> dict[str, Any]:
    """What each step holds at its peak and, on simulated GPUs, what it costs in the driver.

    A simulated GPU lags here: it finishes no work until the host waits, as it does after each step.
    """
    _lag()
    shrink_card(card)
    allocators.install(allocator)
    free = torch.cuda.mem_get_info()[0]
    if machine.simulated():
        free += machine.simulator().used(0)
    least_free = ctypes.c_size_t(free)
    held, counts = [], [(0.0, 0, 0)]
    for _ in _replay(Sequence.load(path), least_free):
        torch.cuda.synchronize()
        held.append(free - least_free.value)
        if machine.simulated():
            counts.append(_driver_counts())
        least_free.value = torch.cuda.mem_get_info()[0]
    if not machine.simulated():
        return {"peak_held_bytes": max(held), "held_by_step": held}
    seconds, calls, mappings = np.array(counts).T
    return {
        "peak_held_bytes": machine.simulator().peak(0),  # also what is held inside a call
        "held_by_step": held,
        "driver_seconds": float(seconds[-1]),
        "worst_step_seconds": float(np.diff(seconds)[1:].max(initial=0)),  # the first only fills
        "late_calls": int(np.diff(calls)[SETTLING_STEPS:].sum()),
        "mappings": int(mappings.max()),
    }


def under_cap(
    allocator: Allocator, path: Path, cap: int, most_steps: int | None = None
) -> dict[str, Any]:
    """Replays on a lagging GPU that has `cap` bytes free. Raises MemoryError if that is too few."""
    _lag()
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
