"""Prints what the jobs answered. Every name in it is the job's, so none may act on the terminal."""

import contextlib
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from rmm_ext._base.sizes import format_bytes
from rmm_ext._cli.top.asking import Row
from rmm_ext._trace.format.reader import printable

_REFRESH_SECONDS = 2
_FIGURES = "PID", "RANK", "GPU", "LIVE", "HELD", "PEAK", "GROWTH/MIN"
_NO_JOBS = "No process of yours has an rmm_ext pool. A job appears once it has used a GPU."


def show_list(rows: list[Row]) -> None:
    print(*(_table(rows) if rows else [_NO_JOBS]), sep="\n")


def keep_showing(ask: Callable[[], list[Row]]) -> None:
    console = Console()
    with Live(console=console, screen=True, auto_refresh=False) as live, _keys() as is_quit:
        while True:
            rows = ask()
            title = (
                f"rmm-ext top, {time.strftime('%X')}. q quits; `rmm-ext top PID` explains a job."
            )
            head, *lines = _table(rows)
            if len(lines) > (room := max(console.height - 3, 1)):
                lines[room - 1 :] = [
                    f"and {len(lines) - room + 1} more; `rmm-ext top | less` has all"
                ]
            styled = [(title, "bold"), ("", ""), (head.ljust(console.width), "reverse")]
            styled += [(line, "") for line in lines or [_NO_JOBS]]
            texts = (Text(line, style, no_wrap=True, overflow="crop") for line, style in styled)
            live.update(Group(*texts), refresh=True)
            if is_quit(_REFRESH_SECONDS):
                return


def show_explanations(rows: list[Row]) -> None:
    for row in rows:
        rank = "" if row["rank"] is None else f", rank {row['rank']}"
        alias = "" if row["gpu"] == row["device"] else f", which it calls GPU {row['device']}"
        lines = [f"Process {row['pid']}{rank}, on GPU {row['gpu']}{alias}: {row['command']}"]
        lines += [_totals(row)]
        lines += row["explanation"].split("\n") if row["explanation"] else _without_python(row)
        print(*map(printable, lines), sep="\n", end="\n" if row is rows[-1] else "\n\n")


def _totals(row: Row) -> str:
    keys = "live_bytes", "peak_live_bytes", "held_bytes", "peak_held_bytes"
    known = {key.removesuffix("_bytes").replace("_", " "): row[key] for key in keys}
    parts = [f"{name} {format_bytes(size)}" for name, size in known.items() if size is not None]
    if row["growth_bytes_per_second"]:
        parts.append(f"growth {_growth(row)} a minute")
    return "Now: " + ", ".join(parts)


def _without_python(row: Row) -> Iterator[str]:
    if row["lines"]:
        yield "The lines that hold the most:"
    for line in row["lines"]:
        blocks = f"{line['blocks']:,} block{'s' * (line['blocks'] != 1)}"
        yield f"{format_bytes(line['bytes']):>13}  {line['place']} ({line['library']}, {blocks})"
        if line is row["lines"][0]:
            yield from (f"{'':17}from {caller}" for caller in line["callers"][:4])
    if row["stale_seconds"] is not None:
        yield (
            f"These figures are {row['stale_seconds']} s old: the allocator is waiting for the "
            "GPU, as it does in empty_cache() behind a collective that hangs."
        )
    else:
        yield "Kinds and modules are missing: Python did not answer, as when a call holds the GIL."


def _table(rows: list[Row]) -> list[str]:
    cells = [[*_FIGURES, "LARGEST LINE", "COMMAND"], *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligns = [str.rjust] * len(_FIGURES) + [str.ljust] * 2
    return [
        "  ".join(
            align(cell, width) for align, cell, width in zip(aligns, line, widths, strict=True)
        ).rstrip()
        for line in cells
    ]


def _cells(row: Row) -> list[str]:
    names = [str(row[key]) if row[key] is not None else "-" for key in ("pid", "rank", "gpu")]
    sizes = (row[key] for key in ("live_bytes", "held_bytes", "peak_live_bytes"))
    amounts = ["-" if size is None else format_bytes(size) for size in sizes]
    line = "(does not answer)" if not row["answers"] else "-"
    if row["lines"]:
        line = row["lines"][0]["place"].rpartition("/")[2][:60]
    if row["stale_seconds"] is not None:
        line = f"(waits for the GPU) {line}"
    program, _, arguments = row["command"].partition(" ")
    command = f"{os.path.basename(program)} {arguments}"[:200]
    return [*names, *amounts, _growth(row), printable(line), printable(command)]


def _growth(row: Row) -> str:
    if (rate := row["growth_bytes_per_second"]) is None:
        return "-"
    return f"{'+' if rate > 0 else '-'}{format_bytes(abs(60 * rate))}" if rate else "0"


@contextlib.contextmanager
def _keys() -> Iterator[Callable[[float], bool]]:
    """Yields a function that waits for a key or some seconds, and says whether to quit."""
    inputs = [sys.stdin.fileno()] if sys.stdin and sys.stdin.isatty() else []

    def is_quit(seconds: float) -> bool:
        ready, _, _ = select.select(inputs, [], [], seconds)
        return bool(ready) and os.read(ready[0], 1) in (b"q", b"Q", b"")

    with contextlib.ExitStack() as undo:
        for keyboard in inputs:
            undo.callback(
                termios.tcsetattr, keyboard, termios.TCSAFLUSH, termios.tcgetattr(keyboard)
            )
            tty.setcbreak(keyboard)
        yield is_quit
