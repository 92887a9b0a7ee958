"""Regions, pause and resume against their targets, on simulated GPUs. Exits with 1 at a miss."""

import argparse
import dataclasses
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import rmm
import torch
from torch_memory_saver import configure_subprocess, torch_memory_saver

import rmm_ext
from benchmarks import allocators, machine
from benchmarks.allocators import Allocator
from benchmarks.measure.isolation import Servers
from benchmarks.report import page
from benchmarks.report.table import Table
from benchmarks.workloads import catalogue, models, real_jobs

GIB = 1 << 30
CYCLES, TURNS = 3, 3  # and so many steps follow each resume
_WORKLOADS = {workload.name: workload for workload in catalogue.workloads()}
_WEIGHTS, _CACHE = "weights-7b", "cache-32gib"  # which only lie there
_CACHES = _CACHE, f"{_CACHE}-no-region"  # whose contents are not kept
JOBS = (
    *(_WEIGHTS, *_CACHES, "graphs-llama"),
    *("fixed-gpt2", "fixed-llama", "changing-gpt2", "columns-table"),
)
_PARTS = {"first": slice(1), "later": slice(1, None)}  # of the cycles
_ROUNDING = 5e-4  # the table shows whole milliseconds
_COUNTED = (
    *("cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemUnmap", "cuMemRelease"),
    *("cuMemHostAlloc", "cuMemFreeHost", "cuMemcpyDtoHAsync", "cuMemcpyHtoDAsync"),
    *("cudaHostAlloc", "cudaFreeHost", "cudaMemcpy", "cudaMemcpyAsync"),
)


class Cost(NamedTuple):
    seconds: float  # modelled
    calls: int


class Cycle(NamedTuple):
    live_page_bytes: int
    pinned_bytes: int
    copy_seconds: float  # of the live pages, out and in, as one block
    cost: Cost
    first_step_calls: int
    later_calls: int


class Run(NamedTuple):
    cycles: list[Cycle]
    peak_held_bytes: int


def cost_of(*actions: Callable[[], object]) -> Cost:
    def now() -> Cost:
        torch.cuda.synchronize()
        simulator = machine.simulator()
        return Cost(simulator.clock(), sum(map(simulator.calls, _COUNTED)))

    before = now()
    for action in actions:
        action()
    after = now()
    return Cost(after.seconds - before.seconds, after.calls - before.calls)


def _steps(job: str) -> Iterator[None]:
    if job in _WORKLOADS:
        endless = dataclasses.replace(_WORKLOADS[job], steps=sys.maxsize)
        yield from real_jobs.start(endless, lambda size: rmm.DeviceBuffer(size=size))
    _kept = (
        models.language_model("7b", torch.bfloat16)
        if job == _WEIGHTS
        else [torch.empty(GIB // 2, dtype=torch.uint8, device="cuda") for _ in range(64)]
    )
    yield from itertools.repeat(None)


def _take(steps: Iterator[None], count: int) -> None:
    for _ in range(count):
        next(steps)


def _live_page_bytes() -> int:
    """In the driver's smallest pages, under a tensor or anywhere in a graph's pool."""
    pages: set[int] = set()
    for segment in torch.cuda.memory._snapshot()["segments"]:
        for block in segment["blocks"]:
            if block["state"] != "inactive" or any(segment["segment_pool_id"]):
                start, end = block["address"], block["address"] + block["size"]
                pages.update(range(start // machine.PAGE, -(-end // machine.PAGE)))
    return len(pages) * machine.PAGE


def peer(allocator: Allocator, job: str, is_tuned: bool) -> list[Cost]:
    """Each cycle under torch_memory_saver, which must be preloaded.

    Tuned, it empties PyTorch's cache before each pause, and retains its backups.
    """
    os.environ.update(TMS_INIT_ENABLE="1", TMS_INIT_ENABLE_CPU_BACKUP=str(int(job not in _CACHES)))
    machine.start_clock_for_replay(machine.CLOCKS[0])  # it waits for each copy, so either will do
    allocators.install(allocator)
    torch_memory_saver.retain_cpu_backup = is_tuned
    actions = [torch.cuda.empty_cache] * is_tuned
    steps, costs = _steps(job), []
    _take(steps, catalogue.SETTLING_STEPS)
    for _ in range(CYCLES):
        costs.append(cost_of(*actions, torch_memory_saver.pause, torch_memory_saver.resume))
        _take(steps, TURNS)
    return costs


def unpaused(allocator: Allocator, job: str, in_region: bool) -> int:
    """The peak of held bytes over as many steps as `paused` takes."""
    machine.start_clock_for_replay(machine.CLOCKS[0])
    allocators.install(allocator)
    take = rmm_ext.region("job")(_take) if in_region else _take
    take(_steps(job), catalogue.SETTLING_STEPS + CYCLES * TURNS)
    return rmm_ext.stats().peak_held_bytes or 0


def paused(allocator: Allocator, job: str, clock: str) -> Run:
    machine.start_clock_for_replay(clock)
    allocators.install(allocator)
    steps, cycles, keep = _steps(job), [], job not in _CACHES
    take = rmm_ext.region("cache")(_take) if job == _CACHE else _take
    take(steps, catalogue.SETTLING_STEPS)
    pinned_by_torch = machine.simulator().host_used()
    for _ in range(CYCLES):
        live = _live_page_bytes()
        both = cost_of(lambda: rmm_ext.pause(keep=keep), rmm_ext.resume)
        pinned = machine.simulator().host_used() - pinned_by_torch
        copy = keep * 2 * live / (1e9 * machine.simulator().prices()["host_link"].value)
        first, later = cost_of(lambda: next(steps)), cost_of(lambda: _take(steps, TURNS - 1))
        cycles.append(Cycle(live, pinned, copy, both, first.calls, later.calls))
    return Run(cycles, rmm_ext.stats().peak_held_bytes or 0)


def _parted(figures: Iterable[object], form: str = "") -> str:
    return " / ".join(format(figure, form) for figure in figures)


def _judge_cycles(
    table: Table, job: str, label: str, runs: list[Run], peers: list[list[Cost]]
) -> None:
    """The worst cycle counts. Each is held against the same cycle of the peer as it comes."""
    part, is_first = _PARTS[label], label == "first"
    by_clock = [run.cycles[part] for run in runs]
    cycles = list(itertools.chain(*by_clock))
    live = max(cycle.live_page_bytes for cycle in cycles)
    if not live:
        return
    pinned = max(cycle.pinned_bytes / cycle.live_page_bytes for cycle in cycles)
    over = [
        max(cycle.cost.seconds / cycle.copy_seconds - 1 for cycle in each)
        for each in by_clock
        if pinned and not is_first
    ]
    compared = [[cycle.cost for cycle in cycles], *(costs[part] for costs in peers)]
    cells = [f"{job}, {label}", f"{live / GIB:.2f}", f"{pinned:.3f}", _parted(over, "+.1%")]
    cells += [_parted((1e3 * max(cost.seconds for cost in costs) for costs in compared), ".0f")]
    cells += [_parted(max(cost.calls for cost in costs) for costs in compared)]
    pairs = [
        (cycle.cost, theirs)
        for each in by_clock
        for cycle, theirs in zip(each, peers[0][part], strict=True)
    ]
    verdicts = [
        pinned <= 1 if is_first else None,
        max(over) <= 0.1 if over else None,
        all(ours.seconds <= theirs.seconds + _ROUNDING for ours, theirs in pairs),
        all(ours.calls <= theirs.calls for ours, theirs in pairs),
    ]
    table.judge(cells, verdicts)


def _judge_steps(table: Table, job: str, runs: list[Run], main: int, region: int) -> None:
    parts = [[cycle for run in runs for cycle in run.cycles[part]] for part in _PARTS.values()]
    first = [max(cycle.first_step_calls for cycle in part) for part in parts]
    later = [max(cycle.later_calls for cycle in part) for part in parts]
    held = max(run.peak_held_bytes for run in runs)
    cells = [job, _parted(first), _parted(later), f"{region / main:.3f}", f"{held / main:.3f}"]
    verdicts = [
        not any(later) if _WORKLOADS[job].kind.period == 1 else None,
        # cuBLAS's workspace stays outside a region, which shifts the layout a little either way.
        region <= 1.01 * main,
        held <= 1.02 * main,
    ]
    table.judge(cells, verdicts)


def measure(servers: Servers, preloaded: Servers, jobs: list[str]) -> tuple[Table, Table]:
    cycling = Table(
        "pausing",
        "A pause and a resume (simulated, modelled). Times and calls are rmm_ext's / the peer's / "
        "the tuned peer's",
        ["job, cycle", "live GiB", "pinned ÷ live", "over the copies", "ms", "driver calls"],
        ("copy", "time", "peer", "calls"),
    )
    stepping = Table(
        "resumed",
        "Driver calls after the first resume / after later ones, and the peak held over that of "
        "the main pool with no pause (simulated)",
        ["job", "first step", "next two", "held in a region", "held with pauses"],
        ("steps", "region", "held"),
    )
    for job in jobs:
        print(job, file=sys.stderr, flush=True)
        with configure_subprocess():
            peers = [
                preloaded.call(allocators.DEFAULT, "pausing.peer", job, t) for t in (False, True)
            ]
        runs = [servers.call(allocators.OURS, "pausing.paused", job, c) for c in machine.CLOCKS]
        for label in _PARTS:
            _judge_cycles(cycling, job, label, runs, peers)
        if job in _WORKLOADS:
            peaks = [
                servers.call(allocators.OURS, "pausing.unpaused", job, r) for r in (False, True)
            ]
            _judge_steps(stepping, job, runs, *peaks)
    return cycling, stepping


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pausing", description=__doc__)
    known = [_WEIGHTS, *_CACHES, *_WORKLOADS]
    add = parser.add_argument
    add("--jobs", nargs="+", choices=known, default=list(JOBS), metavar="NAME", help="workloads")
    add("--docs", action="store_true", help="rewrite the tables in docs/regions.md")
    options = parser.parse_args(arguments)
    if not machine.simulated():
        machine.restart_on_simulated_gpus("benchmarks.pausing", arguments)
    with Servers() as servers, Servers() as preloaded:
        tables = measure(servers, preloaded, options.jobs)
    for table in tables:
        table.print()
    if options.docs:
        page.rewrite(page.MANUAL.with_name("regions.md"), {t.key: t.markdown() for t in tables})
    return int(any(table.missed() for table in tables))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
