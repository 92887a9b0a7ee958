"""Turns results into tables that set each figure against its target."""

from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import machine
from benchmarks.report import summary
from benchmarks.report.table import (
    DEFAULT,
    OURS,
    Results,
    Table,
    best_peer,
    figures,
    peak_held,
    with_part,
)

MANY_BLOCKS_TARGET = 2
STEP_TIME_NOISE = 1.01
_FAILS = "fails"


def _show(values: dict[str, Any], text: Callable[[Any], str]) -> list[str]:
    return [_FAILS if value is None else text(value) for value in values.values()]


def _ratios(values: dict[str, Any], live: int, digits: int = 3) -> list[str]:
    return _show(values, lambda value: f"{value / live:.{digits}f}")


def _ours_within(values: dict[str, Any], bound: float) -> bool:
    return values[OURS] is not None and bool(values[OURS] <= bound)


def _memory(results: Results) -> Iterator[Table]:
    if not (entries := with_part(results, "memory")):
        return
    columns = ["workload", "live MiB", *entries[0][1]["memory"]]
    table = Table("memory", "Peak held ÷ peak live bytes", columns, ("bounded",))
    for name, entry in entries:
        live, held = entry["peak_live_bytes"], peak_held(entry)
        met = _ours_within(held, summary.SIZE_TARGET * best_peer(held))
        # On simulated GPUs the summary has this verdict.
        judged = None if results["machine"]["simulated"] else met
        table.add(name, f"{live >> 20}", *_ratios(held, live), met=judged)
    yield table


def _caps(results: Results) -> Iterator[Table]:
    if not (entries := with_part(results, "caps")):
        return
    columns = ["workload", *entries[0][1]["caps"]]
    caps = Table("caps", "Smallest cap ÷ peak live bytes", columns)
    costs = Table("caps-costs", "Driver memory calls / host waits under that cap", columns)
    for name, entry in entries:
        smallest = figures(entry, "caps", "cap_bytes")
        caps.add(name, *_ratios(smallest, entry["early_live_bytes"], 4))
        costs.add(name, *_show(entry["caps"], lambda run: f"{run['calls']} / {run['host_waits']}"))
    yield caps
    if results["machine"]["simulated"]:
        yield costs


def _modelled(results: Results) -> Iterator[Table]:
    for clock in machine.CLOCKS:
        if not (entries := with_part(results, part := f"modelled-{clock}")):
            continue
        title = f"Modelled milliseconds a step, {clock} clock (driver memory calls a step)"
        table = Table(part, title, ["workload", *entries[0][1][part]])
        for name, entry in entries:
            cells = _show(
                entry[part], lambda run: f"{1000 * run['step_seconds']:.2f} ({run['calls']:.1f})"
            )
            table.add(name, *cells)
        yield table


def _beside(default: float, ours: float) -> str:
    return f"{ours:.0f} / {default:.0f} = {ours / default:.2f}"


def _replayed(results: Results) -> Iterator[Table]:
    if not (entries := with_part(results, "host")):
        return
    # A simulated driver call is a system call here. Its price is counted with the driver's time.
    mean = "mean_without_driver" if results["machine"]["simulated"] else "mean"
    columns = {mean: "mean", "p99": "99th percentile"}
    title = f"Nanoseconds a replayed pair, {OURS} / {DEFAULT}; target: the faster"
    table = Table("host", title, ["workload", *columns.values()])
    for name, entry in entries:
        default, ours = entry["host"][DEFAULT], entry["host"][OURS]
        met = all(ours[figure] < default[figure] for figure in columns)
        table.add(name, *(_beside(default[figure], ours[figure]) for figure in columns), met=met)
    yield table


def _plain(results: Results) -> Iterator[Table]:
    title = "Nanoseconds for a block that is freed at once; target: the faster"
    table = Table("plain", title, ["bytes", f"{OURS} / {DEFAULT}"])
    for size, times in results["plain"].items():
        met = times[OURS] < times[DEFAULT]
        table.add(f"{int(size):,}", _beside(times[DEFAULT], times[OURS]), met=met)
    yield table


def _many_blocks(results: Results) -> Iterator[Table]:
    many = results["many_blocks"]
    title = f"Nanoseconds a pair, a million live blocks / a thousand; target: {MANY_BLOCKS_TARGET}"
    table = Table("many-blocks", title, ["pairs", DEFAULT, OURS])
    for figure, words in (("mean", "mean"), ("p99", "99th percentile")):
        few, lots = ({name: run[name][figure] for name in run} for run in many["replayed"])
        cells = (_beside(few[name], lots[name]) for name in (DEFAULT, OURS))
        met = lots[OURS] <= MANY_BLOCKS_TARGET * few[OURS]
        table.add(f"{many['workload']} beside them, {words}", *cells, met=met)
    few, lots = many["churn"]
    cells = (_beside(few[name], lots[name]) for name in (DEFAULT, OURS))
    table.add("replacing them at random (no target)", *cells)
    yield table


def _threads(results: Results) -> Iterator[Table]:
    columns = ["threads", DEFAULT, OURS, "RMM's registry alone"]
    table = Table("threads", "Nanoseconds a pair with one thread per device", columns)
    for count, times in results["threads"].items():
        table.add(count, *(f"{times[name]:.0f}" for name in (DEFAULT, OURS, "registry")))
    yield table


def _steps(results: Results) -> Iterator[Table]:
    if not (entries := with_part(results, "step_seconds")):
        return
    title = f"Milliseconds a step; target: the fastest peer's, within {STEP_TIME_NOISE - 1:.0%}"
    table = Table("steps", title, ["workload", *entries[0][1]["step_seconds"]])
    for name, entry in entries:
        seconds = entry["step_seconds"]
        met = _ours_within(seconds, STEP_TIME_NOISE * best_peer(seconds))
        cells = _show(seconds, lambda value: f"{1000 * value:.1f}")
        table.add(name, *cells, met=None if results["machine"]["simulated"] else met)
    yield table


def _page_move(results: Results) -> Iterator[Table]:
    columns = ["GPU", "pages moved", "allocation, ms", "until the GPU is done, ms"]
    table = Table("page-move", "An allocation of 512 MiB that moves pages", columns)
    for state, run in results["page_move"].items():
        times = (f"{1000 * run[name]:.2f}" for name in ("allocate_seconds", "kernel_seconds"))
        table.add(state, f"{run['page_moves']}", *times)
    yield table


def tables(results: Results) -> list[Table]:
    made = [
        *_memory(results),
        *_caps(results),
        *_modelled(results),
        *_replayed(results),
        *_steps(results),
    ]
    for part, make in (
        ("plain", _plain),
        ("many_blocks", _many_blocks),
        ("threads", _threads),
        ("page_move", _page_move),
    ):
        if part in results:
            made += make(results)
    return [table for table in (*made, *summary.tables(results)) if table.rows]


def provenance(results: Results) -> str:
    on = results["machine"]
    gpu = "simulated GPUs" if on["simulated"] else on["gpu"]
    return (
        f"Measured on {gpu} with torch {on['torch']}, RMM {on['rmm']} and transformers "
        f"{on['transformers']}; the host is {on['cores']} cores of {on['processor']}."
    )
