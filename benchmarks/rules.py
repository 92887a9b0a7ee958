"""Switches off each rule of the pool's policy in turn, and shows which workload suffers most."""

import argparse
import math
import sys
from pathlib import Path

from benchmarks import machine, suite
from benchmarks.measure import caps, dry
from benchmarks.measure.isolation import MeasurementError, Servers
from benchmarks.measure.store import Store
from benchmarks.report import page
from benchmarks.report.table import Table
from benchmarks.workloads import catalogue, outside
from benchmarks.workloads.sequence import Action, Sequence
from rmm_ext._native._dry_run import RULES

_ROOMY_CARD = 80 << 30
# What is measured, and the least growth of it that is worth showing.
_FIGURES = {"driver calls": 1.05, "held bytes": 1.002, "smallest card": 1.002}

Growth = tuple[float, float, float]  # as in _FIGURES: without a rule, over with it


def without_each_rule(sequence: Sequence, card: int = _ROOMY_CARD) -> dict[str, Growth]:
    live = int(sequence.live_bytes().max())
    events = sequence.events[~sequence.where(Action.WORK)].tolist()
    ladder = caps.ladder(live)
    smallest = dry.smallest_card(events, ladder)

    def measure(rule: str) -> Growth:
        counters = dry.replay(events, card, rule)
        needed = dry.smallest_card(events, ladder, rule, smallest) or math.inf
        if not counters:
            return math.inf, math.inf, needed
        return counters["driver_calls"], counters["peak_held_bytes"], needed

    calls, held, needed = measure("")
    figures = {rule: measure(rule) for rule in RULES}
    return {rule: (a / calls, b / held, c / needed) for rule, (a, b, c) in figures.items()}


def report(by_workload: dict[str, dict[str, Growth]]) -> Table:
    title = "The most that a figure grows without the rule, and where"
    table = Table("rules", title, ["rule", *_FIGURES])
    for rule in RULES:
        cells = []
        for index, least in enumerate(_FIGURES.values()):
            ratio, name = max((runs[rule][index], name) for name, runs in by_workload.items())
            cells.append(f"{ratio - 1:+.1%} {name}" if ratio >= least else "")
        table.add(f"`{rule}`", *cells)
    return table


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.rules", description=__doc__)
    add = parser.add_argument
    add("--sequences", type=Path, required=True, metavar="FOLDER", help="keep recordings here")
    add("--recordings", type=Path, metavar="FOLDER", help="also replay the .csv.gz files in it")
    add("--docs", action="store_true", help="rewrite the table in docs/benchmarks.md")
    options = parser.parse_args(arguments)
    if not machine.simulated():
        machine.restart_on_simulated_gpus("benchmarks.rules", arguments)

    workloads, results = catalogue.workloads(), {}
    try:
        workloads += outside.workloads(options.recordings) if options.recordings else []
        options.sequences.mkdir(parents=True, exist_ok=True)
        with Servers() as servers:
            for workload in workloads:
                if workload.is_artificial or workload.name in catalogue.HELD_OUT:
                    continue
                print(workload.name, file=sys.stderr, flush=True)
                path = Store(options.sequences).sequence(workload)
                start = suite.record(servers, workload, path).first(workload.first_steps)
                results[workload.name] = without_each_rule(start, workload.card or _ROOMY_CARD)
    except (MeasurementError, outside.RecordingError) as error:
        print(f"benchmarks: {error}", file=sys.stderr)
        return 2
    table = report(results)
    table.print()
    if options.docs:
        page.rewrite(page.MANUAL, {table.key: table.markdown()})
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
