"""Prints a summary."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from rmm_ext._base.sizes import format_bytes
from rmm_ext._trace.report import wording
from rmm_ext._trace.report.row import Row
from rmm_ext._trace.report.summary import Summary

_FIGURES = ("GPU", "Peak live", "PyTorch", "Other", "Peak held", "Live at end", "Allocations")
_MOST_VERDICTS = 8


def show(summary: Summary) -> None:
    if comparison := summary.comparison:
        _print_table(comparison.headings, comparison.lines)
        print(*comparison.notes, sep="\n", end="\n\n")
    if summary.rows:
        _print_table(
            ["Process", *_FIGURES, "Notes", "Verdict"], [_cells(row) for row in summary.rows]
        )
    else:
        print("The traces hold no events.\n")
    for finding in summary.findings:
        print(f"{finding.mark}: {finding.text}")
    statements, rest = wording.most_important(summary.rows, _MOST_VERDICTS)
    if summary.findings and statements:
        print()
    for statement in statements:
        _print_statement(statement)
    if rest:
        print(rest)


def _print_statement(statement: wording.Statement) -> None:
    row, verdict = statement.row, statement.verdict
    print(f"{verdict.kind}: {row.name}, GPU {row.gpu}: {statement.text}")
    for number, site in enumerate(statement.sites):
        place = wording.place(site, whole_path=True)
        print(f"{format_bytes(site.bytes):>12}  {place} ({wording.about(site)})")
        if number == 0 and (callers := wording.callers(site)):
            print(f"{'':14}called from {callers}")
    for name, size in verdict.holders.regions:
        print(f"{format_bytes(size):>12}  in region {name}")
    for sentence in wording.makeup(row.usage.worst):
        print(f"  {sentence}")
    if statement.cure:
        print(f"  {statement.cure}")
    print()


def _cells(row: Row) -> list[str]:
    usage, peak = row.usage, row.usage.peak
    amounts = [peak.live_bytes, peak.torch_bytes, peak.other_bytes]
    amounts += [usage.peak_held_bytes, usage.final_live_bytes]
    count = "unknown" if row.allocations is None else f"{row.allocations:,}"
    notes = ", ".join(row.marks), ", ".join(verdict.kind for verdict in usage.verdicts)
    return [row.name, row.gpu, *map(format_bytes, amounts), count, *notes]


def _print_table(headings: Sequence[str], lines: Sequence[Sequence[str]]) -> None:
    table = Table(
        headings[0], box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
    )
    for heading in headings[1:]:
        if heading in ("Notes", "Verdict"):
            table.add_column(heading, style="bold red" if heading == "Notes" else "bold")
        else:
            table.add_column(heading, justify="right")
    for cells in lines:
        table.add_row(*cells)
    # Wide enough never to abbreviate a figure. A folder's name is not markup.
    console = Console(width=10_000, highlight=False, markup=False, emoji=False)
    with console.capture() as capture:
        console.print(table)
    print(*(line.rstrip() for line in capture.get().splitlines()), sep="\n", end="\n\n")
