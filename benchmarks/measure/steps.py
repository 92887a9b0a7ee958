"""What needs real kernels to mean anything: step time, and a page move on a busy GPU."""

import statistics
import time
from typing import Any

import rmm
import torch

import rmm_ext
from benchmarks import allocators
from benchmarks.allocators import Allocator
from benchmarks.workloads import real_jobs
from benchmarks.workloads.catalogue import WARM_UP_STEPS, Workload

_BLOCK = 128 << 20
_KERNEL_CYCLES = 500_000_000  # about a third of a second


def step_seconds(allocator: Allocator, workload: Workload) -> float:
    """The mean after warm-up. The host may run ahead of the GPU from one step into the next."""
    allocators.install(allocator)
    steps = real_jobs.start(workload, lambda size: rmm.DeviceBuffer(size=size))
    for _ in range(WARM_UP_STEPS):
        next(steps)
    torch.cuda.synchronize()
    start = time.perf_counter()
    count = sum(1 for _ in steps)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / count


def _move_pages(kernel_cycles: int) -> dict[str, float]:
    """Asks for one block as large as four gaps together."""
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    blocks = [torch.empty(_BLOCK, dtype=torch.uint8, device="cuda") for _ in range(8)]
    start = time.perf_counter()
    torch.cuda._sleep(kernel_cycles)
    del blocks[::2]
    moves = rmm_ext.stats(0).page_moves or 0
    asked = time.perf_counter()
    blocks.append(torch.empty(4 * _BLOCK, dtype=torch.uint8, device="cuda"))
    answered = time.perf_counter()
    torch.cuda.synchronize()
    return {
        "allocate_seconds": answered - asked,
        "kernel_seconds": time.perf_counter() - start,
        "page_moves": (rmm_ext.stats(0).page_moves or 0) - moves,
    }


def page_move(allocator: Allocator) -> dict[str, Any]:
    """Medians of five. If the driver makes a move wait, "busy" takes a kernel's time."""
    allocators.install(allocator)
    result = {}
    for state, cycles in (("idle", 0), ("busy", _KERNEL_CYCLES)):
        runs = [_move_pages(cycles) for _ in range(5)]
        result[state] = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
    return result
