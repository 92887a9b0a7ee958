"""Sets each workload against PyTorch's two allocators, and judges it by the targets."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from benchmarks import machine
from benchmarks.allocators import RMM_POOL
from benchmarks.report.table import (
    DEFAULT,
    EXPANDABLE,
    OURS,
    PYTORCH,
    Results,
    Table,
    best_peer,
    figures,
    peak_held,
    with_part,
)

SIZE_TARGET = 1.005  # of the better peer's held bytes, and of its smallest card
SPARE_SECONDS = 0.05  # of driver time beyond that of expandable segments
ARTIFICIAL_TARGET = 3  # times that of expandable segments
EMPTYING_TARGET = 1.5  # times that of PyTorch's default
MEAN_TIME_TARGET, MEDIAN_HELD_TARGET = 0.5, 1.02
PRICE_FACTORS = (0.25, 1, 8)

Entry = dict[str, Any]


@dataclass(frozen=True)
class Versus:
    """A figure of which less is better. It is infinite for an allocator that failed."""

    ours: float
    peer: float

    @classmethod
    def of(cls, values: dict[str, Any]) -> "Versus":
        return cls(_or_infinite(values[OURS]), best_peer(values))

    @property
    def ratio(self) -> float:
        return self.ours / self.peer if self.ours < math.inf else math.inf

    def show(self, form: str, unit: float = 1) -> str:
        return " / ".join(_number(value / unit, form) for value in (self.ours, self.peer))


def _or_infinite(value: float | None) -> float:
    return math.inf if value is None else value


def _number(value: float, form: str) -> str:
    return format(value, form) if value < math.inf else "fails"


def _seconds(entry: Entry, part: str, name: str = "driver_seconds") -> dict[str, float]:
    values = figures(entry, part, name)
    return {key: _or_infinite(values.get(key)) for key in (OURS, *PYTORCH)}


def _milliseconds(entry: Entry, part: str, name: str, *allocators: str) -> str:
    if part not in entry:
        return ""
    seconds = _seconds(entry, part, name)
    return " / ".join(_number(1000 * seconds[key], ",.0f") for key in (OURS, *allocators))


def is_cheap(entry: Entry, part: str, price_factor: float = 1) -> bool:
    """Where no work finishes during a step, other prices multiply the times and change no more."""
    seconds = _seconds(entry, part)
    if entry["empties_cache"] and seconds[DEFAULT] < math.inf and part == "memory":
        return seconds[OURS] <= EMPTYING_TARGET * seconds[DEFAULT]
    if entry["is_artificial"]:
        return seconds[OURS] <= ARTIFICIAL_TARGET * seconds[EXPANDABLE]
    return seconds[OURS] <= seconds[EXPANDABLE] + SPARE_SECONDS / price_factor


def _is_free(entry: Entry) -> bool | None:
    if not entry["repeats"] or entry["empties_cache"]:
        return None
    clocks = [part for clock in machine.CLOCKS if (part := f"modelled-{clock}") in entry]
    costs = [figures(entry, "memory", "late_calls")[OURS]]
    if clocks:
        costs += [figures(entry, clocks, c)[OURS] for c in ("calls", "host_waits", "stream_waits")]
    return all(cost == 0 for cost in costs)


def _card(entry: Entry) -> Versus | None:
    return Versus.of(figures(entry, "caps", "cap_bytes")) if "caps" in entry else None


def _jobs(key: str, title: str, entries: list[tuple[str, Entry]]) -> Table:
    columns = [
        "workload",
        "held ÷ live: ours / peer",
        "RMM's pool",
        "smallest card ÷ live: ours / peer",
        "driver ms: ours / expandable / default",
        "its worst step: ours / expandable",
        "driver ms, tight card: ours / expandable",
        "mappings: ours / expandable",
    ]
    made = Table(key, title, columns, ("fits", "free", "bounded", "cheap", "cheap when tight"))
    for name, entry in entries:
        held, card = Versus.of(peak_held(entry)), _card(entry)
        mappings = _seconds(entry, "memory", "mappings")
        cells = [
            name,
            held.show(".3f", entry["peak_live_bytes"]),
            _number(
                _or_infinite(peak_held(entry).get(RMM_POOL.name)) / entry["peak_live_bytes"], ".3f"
            ),
            card.show(".3f", entry["early_live_bytes"]) if card else "",
            _milliseconds(entry, "memory", "driver_seconds", EXPANDABLE, DEFAULT),
            _milliseconds(entry, "memory", "worst_step_seconds", EXPANDABLE),
            _milliseconds(entry, "tight", "driver_seconds", EXPANDABLE),
            Versus(mappings[OURS], mappings[EXPANDABLE]).show(",.0f"),
        ]
        verdicts = [
            card.ratio <= SIZE_TARGET if card else None,
            _is_free(entry),
            held.ratio <= SIZE_TARGET,
            is_cheap(entry, "memory"),
            is_cheap(entry, "tight") if "tight" in entry else None,
        ]
        made.judge(cells, verdicts)
    return made


def _mean_time_ratio(entries: list[Entry], part: str) -> float | None:
    """Over the models that expandable segments complete."""
    times = [_seconds(entry, part) for entry in entries if entry["is_model"] and part in entry]
    ratios = [time[OURS] / time[EXPANDABLE] for time in times if time[EXPANDABLE] < math.inf]
    return statistics.geometric_mean(ratios) if ratios else None


def _held_ratios(entries: list[Entry], allocator: str) -> list[float]:
    return [
        _or_infinite(peak_held(entry).get(allocator)) / entry["peak_live_bytes"]
        for entry in entries
        if not entry["is_artificial"]
    ]


def _median_held(entries: list[Entry]) -> float | None:
    return statistics.median(ratios) if (ratios := _held_ratios(entries, OURS)) else None


def _overall(entries: list[Entry]) -> Table:
    groups = [[e for e in entries if e["held_out"] == out] for out in (False, True)] + [entries]
    made = Table("overall", "Over many workloads", ["figure", "tuned on", "held out", "all"])

    def add(label: str, figure: Callable[[list[Entry]], float | None], target: float) -> None:
        values = [figure(group) for group in groups]
        cells = ("" if value is None else _number(value, ".3f") for value in values)
        met = None if values[-1] is None else values[-1] <= target
        made.add(f"{label}; target {target}", *cells, met=met)

    add("Median of held ÷ live, real programs", _median_held, MEDIAN_HELD_TARGET)
    label = "Geometric mean of driver time ÷ expandable's, models"
    add(label, lambda group: _mean_time_ratio(group, "memory"), MEAN_TIME_TARGET)
    add("The same on a tight card", lambda g: _mean_time_ratio(g, "tight"), MEAN_TIME_TARGET)
    for factor in PRICE_FACTORS:
        runs = [[(e, p) for e in group for p in ("memory", "tight") if p in e] for group in groups]
        counts = (f"{sum(is_cheap(*run, factor) for run in some)} of {len(some)}" for some in runs)
        made.add(f"Cheap runs, at {factor} times the driver's prices", *counts)
    return made


def tables(results: Results) -> Iterator[Table]:
    entries = with_part(results, "memory")
    if not (entries and results["machine"]["simulated"]):
        return
    for held_out, key, title in (
        (False, "tuned", "Workloads that the policy was tuned on"),
        (True, "held-out", "Workloads that were held out of tuning"),
    ):
        yield _jobs(key, title, [row for row in entries if row[1]["held_out"] == held_out])
    yield _overall([entry for _, entry in entries])


def headline(results: Results) -> Table:
    """Four figures over the real programs, in PyTorch's terms."""
    entries = [entry for _, entry in with_part(results, "memory") if not entry["is_artificial"]]
    title = f"Over {len(entries)} real programs on [simulated GPUs](docs/benchmarks.md)"
    made = Table("headline", title, ["", "PyTorch's default", "`expandable_segments`", OURS])
    compared = (*PYTORCH, OURS)
    for word, pick in (("median", statistics.median), ("worst", max)):
        spare = (pick(_held_ratios(entries, name)) - 1 for name in compared)
        cells = (_number(share, ".1%") for share in spare)
        made.add(f"Memory reserved beyond the peak allocated, {word} program", *cells)
    tight = [_seconds(entry, "tight") for entry in entries]
    made.add(
        "Programs that complete on a card with 10% to spare",
        *(f"{sum(run[name] < math.inf for run in tight)}" for name in compared),
    )
    roomy = [_seconds(entry, "memory") for entry in entries]
    medians = (statistics.median(1000 * run[name] for run in roomy) for name in compared)
    made.add(
        "Modelled time in the driver over a whole job, median program",
        *(f"{_number(median, ',.0f')} ms" for median in medians),
    )
    return made
