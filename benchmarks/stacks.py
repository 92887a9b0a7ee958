"""What sampling stacks costs, and how far it errs: `python -m benchmarks.stacks`.

Exits with 1 if a target is missed.

Without a GPU, start it through tests/simcuda/run. Kernels take no time there, so a step is all
host time. Times are CPU time over all threads, except a pair's, which is the least of its rounds.
"""

import contextlib
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import allocators, machine
from benchmarks.allocators import DEFAULT, OURS, Allocator
from benchmarks.measure import host_time, native
from benchmarks.measure.isolation import Servers
from benchmarks.workloads.catalogue import WARM_UP_STEPS, Workload, workloads

MODES = ("off", "sampled", "all")
CASES = [(DEFAULT, None), *((OURS, mode) for mode in MODES)]
ROUNDS = {"sampled": 1500, "all": 300}
PAIR_ROUNDS, PAIRS = 15, 20_000
PAIR_SIZES = {"4 KiB": 4 << 10, "1 MiB": 1 << 20, "64 MiB": 64 << 20}
DEPTH = 40  # Python frames, as under a Transformers model
LIVE_LINES = 1000
TRIALS_BY_BLOCKS = {1: 10, 300: 200, 5000: 200, 1_000_000: 3}


def _set_mode(mode: str) -> None:
    from rmm_ext._base.options import parse_options
    from rmm_ext._setup import sampling

    sampling.apply(parse_options(stacks=mode), 0)


def _at_depth(call: Callable[[], Any]) -> Any:
    depth, frame = 0, sys._getframe()
    while frame.f_back:
        depth, frame = depth + 1, frame.f_back
    return call() if depth >= DEPTH else _at_depth(call)


def step_seconds(allocator: Allocator, workload: Workload, mode: str) -> list[list[float]]:
    """Off, and in the mode. They take turns in one process: processes differ by more than 1%."""
    import gc

    import rmm

    from benchmarks.workloads.real_jobs import start

    allocators.install(allocator)
    steps = start(replace(workload, steps=sys.maxsize), lambda size: rmm.DeviceBuffer(size=size))
    gc.disable()
    seconds: dict[str, list[float]] = {"off": [], mode: []}
    for index in range(WARM_UP_STEPS + ROUNDS[mode]):
        for turn in ("off", mode) if index % 2 else (mode, "off"):
            _set_mode(turn)
            gc.collect(0)
            before = time.process_time()
            next(steps)
            seconds[turn].append(time.process_time() - before)
    return [times[WARM_UP_STEPS:] for times in seconds.values()]


def pair_nanoseconds(allocator: Allocator, mode: str | None) -> dict[str, float]:
    allocators.install(allocator)
    if mode:
        _set_mode(mode)

    def least(size: int) -> float:
        return min(native.nanoseconds("time_pairs", size, PAIRS) for _ in range(PAIR_ROUNDS))

    return {name: _at_depth(partial(least, size)) for name, size in PAIR_SIZES.items()}


def replayed_nanoseconds(allocator: Allocator, mode: str | None, path: Path) -> Any:
    """Each pair of a workload. They are all made from one stack, which is DEPTH frames deep."""
    allocators.install(allocator)
    if mode:
        _set_mode(mode)
    return _at_depth(lambda: host_time.time_replay(path)[0])


def failure_seconds(allocator: Allocator, mode: str | None) -> float:
    """For a request that fails and is caught, while many lines hold memory."""
    import torch

    allocators.install(allocator)
    if mode:
        _set_mode(mode)
    code = "kept.append(torch.empty(24 << 20, dtype=torch.uint8, device='cuda'))\n"
    exec(code * LIVE_LINES, {"torch": torch, "kept": (_kept := list[object]())})
    too_much, times = torch.cuda.mem_get_info()[1], []
    for _ in range(200):
        _kept.append(torch.empty(1, device="cuda"))  # or errors would share one survey
        before = time.process_time()
        with contextlib.suppress(torch.OutOfMemoryError):
            torch.empty(too_much, dtype=torch.uint8, device="cuda")
        times.append(time.process_time() - before)
    return statistics.median(times)


def errors(allocator: Allocator, blocks: int) -> list[float]:
    """Of the estimate for a line with 5% of the GPU, while others keep and free far more."""
    import rmm

    import rmm_ext

    allocators.install(allocator)
    pool = rmm.mr.get_current_device_resource()
    size = -(-rmm_ext.explain().total_bytes // 20 // blocks // 512) * 512
    chance, found = random.Random(blocks), []

    def guilty() -> tuple[int, int]:
        return pool.allocate(size), size

    for _ in range(TRIALS_BY_BLOCKS[blocks]):
        kept = []
        for _ in range(blocks):
            kept.append(guilty())
            other, passing = chance.randint(1, 8 * size), chance.randint(1, 10 * size)
            kept.append((pool.allocate(other), other))
            pool.deallocate(pool.allocate(passing), passing)
        estimate = sum(s.bytes for s in rmm_ext.explain().sites if s.function == "guilty")
        found.append(abs(estimate / (blocks * size) - 1))
        for block in kept:
            pool.deallocate(*block)
    return found


def _report_errors(servers: Servers, blocks: int) -> bool:
    found: list[float] = servers.call(OURS, "stacks.errors", blocks)
    print(
        f"5% of the GPU, blocks: {blocks:,}, {len(found)} trials: "
        f"mean error {statistics.mean(found):.1%}, worst {max(found):.1%}"
    )
    return max(found) <= 0.25


def _report_step(servers: Servers, workload: Workload, mode: str) -> bool:
    off, on = servers.call(OURS, "stacks.step_seconds", workload, mode)
    added: list[float] = sorted(slow / fast - 1 for slow, fast in zip(on, off, strict=True))
    # The ranks between which the true median lies, 19 times in 20.
    middle, reach = len(added) // 2, round(len(added) ** 0.5)
    print(
        f"{workload.name}, a step of {statistics.median(off) * 1e3:.1f} ms: {mode} adds "
        f"{added[middle]:+.2%} ({added[middle - reach]:+.2%} to {added[middle + reach]:+.2%})"
    )
    return mode == "all" or added[middle] <= 0.01


def _report_pair(what: str, theirs: float, *ours: float) -> bool:
    shown = (f"{m} {t:.0f} ({t / theirs:.2f})" for m, t in zip(MODES, ours, strict=True))
    print(f"a pair of {what}, in ns: PyTorch {theirs:.0f}, {', '.join(shown)}")
    return ours[MODES.index("sampled")] < theirs / 2


def _report_replay(servers: Servers, workload: Workload) -> bool:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sequence.npy")
        servers.call(DEFAULT, "measure.recording.record", workload, path)
        runs = [
            [servers.call(a, "stacks.replayed_nanoseconds", m, path) for a, m in CASES]
            for _ in range(5)
        ]
    return _report_pair(workload.name, *np.min(runs, axis=0).mean(axis=1))


def _report_pairs(servers: Servers) -> bool:
    runs = [[servers.call(a, "stacks.pair_nanoseconds", m) for a, m in CASES] for _ in range(3)]
    met = True
    for size in PAIR_SIZES:
        least = (min(run[case][size] for run in runs) for case in range(len(CASES)))
        met &= _report_pair(size, *least)
    theirs, *ours = (servers.call(a, "stacks.failure_seconds", m) * 1e6 for a, m in CASES)
    shown = (f"{mode} {taken:.0f}" for mode, taken in zip(MODES, ours, strict=True))
    print(f"a failure beside {LIVE_LINES} lines, in us: PyTorch {theirs:.0f}, {', '.join(shown)}")
    return met


def main() -> int:
    print(f"GPUs: {'simulated' if machine.simulated() else 'real'}")
    with Servers() as servers:
        met = [_report_pairs(servers)]
        for workload in workloads():
            if workload.kind.name == "fixed":
                met.append(_report_replay(servers, replace(workload, steps=workload.first_steps)))
                met += [_report_step(servers, workload, mode) for mode in ROUNDS]
        met += [_report_errors(servers, blocks) for blocks in TRIALS_BY_BLOCKS]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
