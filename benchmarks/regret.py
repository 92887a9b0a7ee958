"""Searches generated programs for those on which rmm_ext loses most to PyTorch's allocators."""

import argparse
import math
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import machine
from benchmarks.allocators import DEFAULT, EXPANDABLE, OURS, Allocator
from benchmarks.measure import caps
from benchmarks.measure.isolation import MeasurementError, Servers
from benchmarks.report import page
from benchmarks.report.summary import ARTIFICIAL_TARGET, SIZE_TARGET, Versus
from benchmarks.report.table import Table, figures
from benchmarks.workloads.catalogue import SETTLING_STEPS
from benchmarks.workloads.programs import Program

_PEERS = (DEFAULT, EXPANDABLE)


@dataclass(frozen=True)
class Measure:
    title: str
    unit: float
    allowed: float  # our figure over the better peer's

    def loses(self, figure: Versus) -> bool:
        return figure.ours > self.allowed * figure.peer


CALLS = Measure("driver calls a step", 1, 1)
HELD = Measure("MiB held", 1 << 20, SIZE_TARGET)
TIME = Measure("modelled ms in the driver", 1e-3, ARTIFICIAL_TARGET)
CAP = Measure("smallest card, MiB", 1 << 20, SIZE_TARGET)

Outcome = dict[Measure, Versus]


def _smallest_caps(servers: Servers, path: Path, live: int) -> Versus:
    """A peer's is sought only below ours, so a program that we win costs few tries."""

    def search(allocator: Allocator, ladder: list[int], guess: int | None) -> float:
        attempt = partial(servers.attempt, allocator, "measure.memory.under_cap", path)
        found = caps.smallest(ladder, attempt, guess)
        return found["cap_bytes"] if found else math.inf

    ladder = caps.ladder(live)
    ours = search(OURS, ladder, servers.call(OURS, "measure.dry.smallest_cap", path, ladder))
    lower = [cap for cap in ladder if cap < ours]
    return Versus(ours, min(search(peer, lower, max(lower, default=None)) for peer in _PEERS))


def compare(servers: Servers, folder: Path, program: Program) -> Outcome:
    sequence, path = program.sequence(), folder / f"{program.seed}.npy"
    sequence.save(path)
    live = int(sequence.live_bytes().max())
    cap = math.ceil(program.room * live / machine.PAGE) * machine.PAGE if program.room else None
    runs: dict[str, Any] = {
        clock: {
            a.name: servers.attempt(a, "measure.modelled.measure", path, clock, cap, SETTLING_STEPS)
            for a in (*_PEERS, OURS)
        }
        for clock in machine.CLOCKS
    }
    ours, expandable = (
        (servers.attempt(a, "measure.memory.measure", path, cap) or {}).get(
            "driver_seconds", math.inf
        )
        for a in (OURS, EXPANDABLE)
    )
    outcome = {
        CALLS: Versus.of(figures(runs, list(runs), "calls")),
        HELD: Versus.of(figures(runs, list(runs), "peak_held_bytes")),
        TIME: Versus(ours, expandable),
        CAP: _smallest_caps(servers, path, live),
    }
    if program.change != "repeating" or program.survivors == "leaked":
        del outcome[CALLS]  # only a step that repeats is to be free
    path.unlink()
    return outcome


def report(outcomes: dict[Program, Outcome], worst: int) -> Table:
    """Calls are ranked by how many more we make, since a peer may make none; the rest by ratio."""
    seeds = [program.seed for program in outcomes]
    title = f"The worst losses among seeds {min(seeds)} to {max(seeds)}, on simulated GPUs"
    columns = ["measure", "programs that lose", "seed", f"{OURS.name} / peer", "program"]
    table = Table("regret", title, columns)
    for measure in (CALLS, HELD, TIME, CAP):
        judged = [(key, by[measure]) for key, by in outcomes.items() if measure in by]
        lost = [(key, figure) for key, figure in judged if measure.loses(figure)]
        lost.sort(key=lambda e: e[1].peer - e[1].ours if measure is CALLS else -e[1].ratio)
        label = [measure.title, f"{len(lost)} of {len(judged)}"]
        if not lost:
            table.add(*label, "", "", "")
        for program, figure in lost[:worst]:
            shown = figure.show(",.2f" if measure.unit <= 1 else ",.0f", measure.unit)
            table.add(*label, str(program.seed), shown, str(program))
            label = ["", ""]
    return table


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.regret", description=__doc__)
    add = parser.add_argument
    add("--seeds", type=int, default=100, metavar="N", help="how many programs (default: 100)")
    add("--first", type=int, default=0, metavar="SEED", help="the first one's seed (default: 0)")
    add("--worst", type=int, default=3, metavar="N", help="to show of each measure (default: 3)")
    add("--docs", action="store_true", help="rewrite the table in docs/benchmarks.md")
    options = parser.parse_args(arguments)
    if not 1 <= options.seeds <= 1_000_000 or options.worst < 1 or options.first < 0:
        parser.error("--seeds must be from 1 to a million, --worst at least 1, --first at least 0")
    if not machine.simulated():
        machine.restart_on_simulated_gpus("benchmarks.regret", arguments)

    programs = [Program.draw(options.first + index) for index in range(options.seeds)]
    with tempfile.TemporaryDirectory() as folder, Servers() as servers:
        workers = ThreadPoolExecutor(machine.workers())
        servers.callback(workers.shutdown, cancel_futures=True)
        outcomes = {}
        try:
            results = workers.map(partial(compare, servers, Path(folder)), programs)
            for program in programs:
                print(f"seed {program.seed}: {program}", file=sys.stderr, flush=True)
                outcomes[program] = next(results)
        except MeasurementError as error:
            print(f"benchmarks: {error}", file=sys.stderr)
            return 2
    table = report(outcomes, options.worst)
    table.print()
    print("To run one of them again: python -m benchmarks.regret --first SEED --seeds 1")
    if options.docs:
        page.rewrite(page.MANUAL, {table.key: table.markdown()})
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
