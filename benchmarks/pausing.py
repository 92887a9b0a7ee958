"""Regions, pause and resume against their targets, on simulated GPUs. Exits with 1 at a miss."""

import argparse
import dataclasses
import itertools
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import rmm
import torch

import rmm_ext
from benchmarks import allocators, machine
from benchmarks.allocators import Allocator
from benchmarks.measure import handle_each
from benchmarks.measure.handle_each import Cost, cost_of
from benchmarks.measure.isolation import Servers
from benchmarks.report import page
from benchmarks.report.table import Table
from benchmarks.workloads import catalogue, models, real_jobs

GIB = 1 << 30
CYCLES, TURNS = 3, 3  # and so many steps follow each resume
_WORKLOADS = {workload.name: workload for workload in catalogue.workloads()}
_WEIGHTS, _CACHE = "weights-7b", "cache-32gib"  # which only lie there; the cache is not kept
JOBS = (
    *(_WEIGHTS, _CACHE, "graphs-llama"),
    *("fixed-gpt2", "fixed-llama", "changing-gpt2", "columns-table"),
)
_PARTS = {"first": slice(1), "later": slice(1, None)}  # of the cycles


class Peer(NamedTuple):
    as_it_is: Cost
    emptied: Cost  # with the segments that `empty_cache` leaves


class Cycle(NamedTuple):
    live_page_bytes: int
    copied_bytes: int
    copy_seconds: float  # of the live pages, out and in, as one block
    cost: Cost
    first_step_calls: int
    later_calls: int


class Run(NamedTuple):
    cycles: list[Cycle]
    peak_held_bytes: int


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


def peer(allocator: Allocator, job: str) -> Peer:
    machine.start_clock_for_replay(machine.CLOCKS[0])  # it waits for each copy, so either will do
    allocators.install(allocator)
    steps = _steps(job)  # which keeps the tensors
    _take(steps, catalogue.SETTLING_STEPS)

    def cycle() -> Cost:
        sizes = [segment["total_size"] for segment in torch.cuda.memory._snapshot()["segments"]]
        return handle_each.cycle(sizes, keep=job != _CACHE)[0] if sizes else Cost(0, 0)

    as_it_is = cycle()
    torch.cuda.empty_cache()
    return Peer(as_it_is, cycle())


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
    steps, cycles, keep = _steps(job), [], job != _CACHE
    _take(steps, catalogue.SETTLING_STEPS)
    for _ in range(CYCLES):
        live = _live_page_bytes()
        pinned = machine.simulator().host_used()
        pause = cost_of(lambda: rmm_ext.pause(keep=keep))
        copied = machine.simulator().host_used() - pinned
        copy = handle_each.cycle([live], keep=keep)[1] if live else 0
        resume = cost_of(rmm_ext.resume)
        first, later = cost_of(lambda: next(steps)), cost_of(lambda: _take(steps, TURNS - 1))
        both = Cost(pause.seconds + resume.seconds, pause.calls + resume.calls)
        cycles.append(Cycle(live, copied, copy, both, first.calls, later.calls))
    return Run(cycles, rmm_ext.stats().peak_held_bytes or 0)


def _parted(figures: Iterable[object], form: str = "") -> str:
    return " / ".join(format(figure, form) for figure in figures)


def _judge_cycles(table: Table, name: str, by_clock: list[list[Cycle]], theirs: Peer) -> None:
    """The worst cycle counts."""
    cycles = list(itertools.chain(*by_clock))
    live = max(cycle.live_page_bytes for cycle in cycles)
    if not live:
        return
    copied = max(cycle.copied_bytes / cycle.live_page_bytes for cycle in cycles)
    calls = max(cycle.cost.calls for cycle in cycles)
    seconds = max(cycle.cost.seconds for cycle in cycles)
    over = [
        max(cycle.cost.seconds / cycle.copy_seconds - 1 for cycle in each)
        for each in by_clock
        if copied
    ]
    cells = [name, f"{live / GIB:.2f}", f"{copied:.3f}", _parted(over, "+.1%")]
    cells += [_parted((1e3 * each for each in (seconds, *(c.seconds for c in theirs))), ".0f")]
    cells += [_parted((calls, *(cost.calls for cost in theirs)))]
    table.judge(
        cells, [copied <= 1, max(over) <= 0.1 if over else None, calls <= theirs.as_it_is.calls]
    )


def _judge_steps(table: Table, job: str, runs: list[Run], main: int, region: int) -> None:
    parts = [[cycle for run in runs for cycle in run.cycles[part]] for part in _PARTS.values()]
    first = [max(cycle.first_step_calls for cycle in part) for part in parts]
    later = [max(cycle.later_calls for cycle in part) for part in parts]
    held = (region, max(run.peak_held_bytes for run in runs))
    table.judge(
        [job, _parted(first), _parted(later), *(f"{each / main:.3f}" for each in held)],
        # cuBLAS's workspace stays outside a region, which shifts the layout a little either way.
        [not any(later) if _WORKLOADS[job].kind.period == 1 else None, region <= 1.01 * main],
    )


def measure(servers: Servers, jobs: list[str]) -> tuple[Table, Table]:
    cycling = Table(
        "pausing",
        "A pause and a resume (simulated, modelled); ms and calls are rmm_ext's / the peer's / the "
        "peer's after `empty_cache`",
        ["job, cycle", "live GiB", "copied ÷ live", "over the copy", "ms", "driver calls"],
        ("copy", "time", "calls"),
    )
    stepping = Table(
        "resumed",
        "Driver calls after the first resume / after later ones, and the peak held over that of "
        "the main pool with no pause (simulated)",
        ["job", "first step", "next two", "held in a region", "held with pauses"],
        ("steps", "region"),
    )
    for job in jobs:
        print(job, file=sys.stderr, flush=True)
        theirs = servers.call(allocators.DEFAULT, "pausing.peer", job)
        runs = [servers.call(allocators.OURS, "pausing.paused", job, c) for c in machine.CLOCKS]
        for label, part in _PARTS.items():
            _judge_cycles(cycling, f"{job}, {label}", [run.cycles[part] for run in runs], theirs)
        if job in _WORKLOADS:
            peaks = [
                servers.call(allocators.OURS, "pausing.unpaused", job, r) for r in (False, True)
            ]
            _judge_steps(stepping, job, runs, *peaks)
    return cycling, stepping


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pausing", description=__doc__)
    known = [_WEIGHTS, _CACHE, *_WORKLOADS]
    add = parser.add_argument
    add("--jobs", nargs="+", choices=known, default=list(JOBS), metavar="NAME", help="workloads")
    add("--docs", action="store_true", help="rewrite the tables in docs/regions.md")
    options = parser.parse_args(arguments)
    if not machine.simulated():
        machine.restart_on_simulated_gpus("benchmarks.pausing", arguments)
    with Servers() as servers:
        tables = measure(servers, options.jobs)
    for table in tables:
        table.print()
    if options.docs:
        manual = page.MANUAL.with_name("regions.md")
        manual.write_text(page.fill(manual.read_text(), {t.key: t.markdown() for t in tables}))
    return int(any(table.missed() for table in tables))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
