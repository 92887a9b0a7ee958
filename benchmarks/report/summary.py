"""Sets each workload against its best peer, on the four targets that matter most."""

import math
from dataclasses import dataclass
from typing import Any

from benchmarks import machine
from benchmarks.report.table import OURS, Results, Table, best_peer, figures, peak_held

HELD_TARGET = 1.005  # of the best peer's
MODELLED_TIME_TARGET = 1.002  # of the fastest peer's
_COSTS = ("calls", "host_waits", "stream_waits")
_TYPICAL_ROWS = 4


@dataclass(frozen=True)
class Versus:
    """A figure of which less is better. It is infinite for an allocator that failed."""

    ours: float
    peer: float

    @classmethod
    def of(cls, values: dict[str, Any]) -> "Versus":
        return cls(math.inf if values[OURS] is None else values[OURS], best_peer(values))

    @property
    def ratio(self) -> float:
        return self.ours / self.peer if self.ours < math.inf else math.inf

    def show(self, form: str, unit: float = 1) -> str:
        return " / ".join(_number(value / unit, form) for value in (self.ours, self.peer))


def _number(value: float, form: str) -> str:
    return format(value, form) if value < math.inf else "fails"


def _count(value: float) -> str:
    return _number(value, ",.0f" if value >= 10 else ".2g")


@dataclass(frozen=True)
class Standing:
    """One workload's figures. Those that were not measured are None or empty."""

    name: str
    title: str
    live: int
    must_be_free: bool
    held: Versus | None
    cap: Versus | None
    costs: list[Versus]  # a step, as in _COSTS, under the worse clock
    seconds: list[Versus]  # a step, under each clock
    pressed: float | None  # our time over the peer's with the smallest cap, at that cap

    @classmethod
    def of(cls, name: str, entry: dict[str, Any]) -> "Standing":
        clocks = [part for clock in machine.CLOCKS if (part := f"modelled-{clock}") in entry]
        held = peak_held(entry)
        pressed = [
            Versus.of({OURS: ours, "peer": theirs}).ratio
            for theirs, ours in entry.get("pressed", [])
        ]
        return cls(
            name,
            entry["title"],
            entry["peak_live_bytes"],
            entry["repeats"] and entry["calls_target"] is None,
            Versus.of(held) if held else None,
            Versus.of(figures(entry, "caps", "cap_bytes")) if "caps" in entry else None,
            [Versus.of(figures(entry, clocks, cost)) for cost in _COSTS if clocks],
            [Versus.of(figures(entry, part, "step_seconds")) for part in clocks],
            max(pressed, default=None),
        )

    @property
    def slowest(self) -> Versus:
        return max(self.seconds, key=lambda seconds: seconds.ratio)

    @property
    def regret(self) -> float:
        """The worst of our ratios to the best peer."""
        return max(figure.ratio for figure in (self.held, self.cap, *self.seconds) if figure)

    def verdicts(self) -> list[bool | None]:
        free = not any(cost.ours for cost in self.costs)
        no_slower = round(self.pressed or 0, 4) <= 1
        return [
            free if self.costs and self.must_be_free else None,
            self.held.ratio <= HELD_TARGET if self.held else None,
            self.slowest.ratio <= MODELLED_TIME_TARGET and no_slower if self.seconds else None,
            self.cap.ratio <= 1 if self.cap else None,
        ]

    def cells(self, digits: int) -> list[str]:
        """Held, cap, calls and time."""
        sizes = [
            size.show(f".{digits}f", self.live) if size else "" for size in (self.held, self.cap)
        ]
        if not self.seconds:
            return [*sizes, "", ""]
        calls = f"{_count(self.costs[0].ours)} / {_count(self.costs[0].peer)}"
        return [*sizes, calls, self.slowest.show(",.2f", 1e-3)]


_COLUMNS = ["held ÷ live", "smallest cap ÷ live", "driver calls a step", "modelled ms a step"]


def _standings(results: Results) -> list[Standing]:
    entries = results["workloads"].items()
    return [
        Standing.of(name, entry) for name, entry in entries if peak_held(entry) or "caps" in entry
    ]


def table(results: Results) -> Table:
    columns = ["workload", *_COLUMNS, "our waits: host, stream", "time ÷ peer's, at its cap"]
    made = Table("summary", f"{OURS} / the best peer", columns, ("free", "lean", "fast", "fits"))
    for row in _standings(results):
        waits = ", ".join(_count(cost.ours) for cost in row.costs[1:])
        pressed = "" if row.pressed is None else _number(row.pressed, ".4f")
        made.judge([row.name, *row.cells(4), waits, pressed], row.verdicts())
    return made


def headline(results: Results) -> Table:
    """The middle workload of each quarter, in order of regret, and then the worst."""
    *others, worst = sorted(_standings(results), key=lambda row: row.regret)
    places = {len(others) * (2 * part + 1) // (2 * _TYPICAL_ROWS) for part in range(_TYPICAL_ROWS)}
    peers = "the best of PyTorch's default, `expandable_segments` and RMM's pool"
    title = f"On [simulated GPUs](docs/benchmarks.md), {OURS} / {peers}"
    made = Table("headline", title, ["workload", *_COLUMNS])
    for place, row in enumerate(others):
        if place in places:
            made.add(f"{row.title} (`{row.name}`)", *row.cells(3))
    label = f"**Our worst of {len(others) + 1}.** {worst.title} (`{worst.name}`)"
    made.add(label, *worst.cells(3))
    return made
