"""A table with verdicts, and ways to read figures out of the results."""

import math
from dataclasses import dataclass, field
from typing import Any

import rich.box
import rich.console
import rich.table
import rich.text

from benchmarks import allocators, machine

OURS, DEFAULT = allocators.OURS.name, allocators.DEFAULT.name
EXPANDABLE = allocators.EXPANDABLE.name
PYTORCH = (DEFAULT, EXPANDABLE)
_REPLAYS = ("memory", *(f"modelled-{clock}" for clock in machine.CLOCKS))

Results = dict[str, Any]


@dataclass
class Table:
    key: str
    title: str
    columns: list[str]
    targets: tuple[str, ...] = ("met",)
    rows: list[list[str]] = field(default_factory=list)
    verdicts: list[list[bool | None]] = field(default_factory=list)  # None where none applies

    def judge(self, cells: list[str], verdicts: list[bool | None]) -> None:
        self.rows.append(cells)
        self.verdicts.append(verdicts)

    def add(self, *cells: str, met: bool | None = None) -> None:
        self.judge(list(cells), [met])

    def missed(self) -> list[tuple[str, str]]:
        """Each missed target's name, and its row's."""
        return [
            (self.key if target == "met" else target, row[0])
            for row, verdicts in zip(self.rows, self.verdicts, strict=True)
            for target, met in zip(self.targets, verdicts, strict=True)
            if met is False
        ]

    def cells(self) -> list[list[str]]:
        """The heading and the rows, with the verdicts if there are any."""
        if all(met is None for verdicts in self.verdicts for met in verdicts):
            return [self.columns, *self.rows]
        words = {True: "yes", False: "NO", None: ""}
        judged = zip(self.rows, self.verdicts, strict=True)
        rows = ([*row, *(words[met] for met in verdicts)] for row, verdicts in judged)
        return [[*self.columns, *self.targets], *rows]

    def markdown(self) -> str:
        heading, *rows = self.cells()
        lines = [heading, ["---", *["---:"] * (len(heading) - 1)], *rows]
        return f"{self.title}:\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)

    def print(self) -> None:
        heading, *rows = self.cells()
        shown = rich.table.Table(heading[0], box=rich.box.SIMPLE_HEAD)
        for column in heading[1:]:
            shown.add_column(column, justify="right", overflow="fold")
        for row, verdicts in zip(rows, self.verdicts, strict=True):
            shown.add_row(*row, style="red" if False in verdicts else None)
        console = rich.console.Console(markup=False)
        if not console.is_terminal:
            console.width = 200
        console.print(rich.text.Text(self.title, style="bold"), shown)


def with_part(results: Results, part: str) -> list[tuple[str, dict[str, Any]]]:
    return [(name, entry) for name, entry in results["workloads"].items() if part in entry]


def figures(entry: dict[str, Any], parts: str | list[str], name: str) -> dict[str, Any]:
    """Each allocator's largest figure in those parts; None if it failed in any."""
    runs: dict[str, list[Any]] = {}
    for part in [parts] if isinstance(parts, str) else parts:
        for allocator, result in entry[part].items():
            runs.setdefault(allocator, []).append(result and result[name])
    return {key: None if None in values else max(values) for key, values in runs.items()}


def replays(entry: dict[str, Any]) -> list[str]:
    """The parts that replayed the workload without a cap."""
    return [part for part in _REPLAYS if part in entry]


def peak_held(entry: dict[str, Any]) -> dict[str, Any]:
    return figures(entry, replays(entry), "peak_held_bytes")


def best_peer(values: dict[str, Any]) -> Any:
    """The better of PyTorch's two allocators. The others set no target."""
    return min((values[name] for name in PYTORCH if values.get(name) is not None), default=math.inf)
