"""Reads recordings that were made elsewhere: rows of `op,id,bytes,stream`."""

import csv
import gzip
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.workloads.catalogue import RECORDED, Workload
from benchmarks.workloads.sequence import Sequence
from benchmarks.workloads.writing import Writer

_HEADING = ["op", "id", "bytes", "stream"]
_MOST_CHARACTERS = 16 << 20
_MOST_STREAMS = 32  # torch hands out no more
_MOST_BYTES = 1 << 40


class RecordingError(ValueError):
    """Says which file and line, and what was expected there."""


class Row(NamedTuple):
    allocates: bool
    block: str
    size: int
    stream: int


@dataclass(frozen=True)
class Recording:
    rows: list[Row]
    older: int  # the leading rows that are blocks from before the recording

    def as_steps(self, steps: int) -> Sequence:
        writer = Writer()
        for step in range(steps):
            for row in self.rows[self.older if step else 0 :]:
                if row.allocates:
                    writer.allocate(row.block, row.size, row.stream)
                else:
                    writer.free(row.block)
            writer.end_step()
        return writer.sequence()


def _row(cells: list[str], live: set[str], streams: dict[int, int]) -> Row:
    if len(cells) != len(_HEADING):
        raise ValueError(f"expected {','.join(_HEADING)}, but found {len(cells)} fields")
    op, block, size, stream = cells
    if op not in ("alloc", "free"):
        raise ValueError(f"op must be alloc or free, not {op[:40]!r}")
    if not (size.isdecimal() and stream.isdecimal() and int(size) <= _MOST_BYTES):
        raise ValueError("bytes and stream must be whole numbers, and bytes at most 1 TiB")
    if (op == "alloc") == (block in live):
        raise ValueError(f"block {block[:40]!r} is {'already' if block in live else 'not'} live")
    if streams.setdefault(int(stream), len(streams)) >= _MOST_STREAMS:
        raise ValueError(f"a recording may have at most {_MOST_STREAMS} streams")
    live ^= {block}
    return Row(op == "alloc", block, int(size), streams[int(stream)])


def _parse(lines: Iterable[str]) -> Recording:
    rows: list[Row] = []
    live: set[str] = set()
    streams, older, has_heading = {0: 0}, 0, False
    for number, line in enumerate(lines, 1):
        try:
            if (line := line.strip().lower()).startswith("#"):
                if count := re.search(r"older than the recording:\s*(\d+)", line):
                    older = int(count[1])
            elif cells := [cell.strip() for cell in next(csv.reader([line]))]:
                if has_heading:
                    rows.append(_row(cells, live, streams))
                elif not (has_heading := cells == _HEADING):
                    raise ValueError(f"expected the heading {','.join(_HEADING)}")
        except (ValueError, csv.Error) as error:
            raise ValueError(f"line {number}: {error}") from None
    if not all(row.allocates for row in rows[:older]):
        raise ValueError(f"its {older} blocks older than the recording must all be alloc rows")
    if not any(row.allocates and row.size for row in rows[older:]):
        raise ValueError("it allocates nothing, so there is no step to repeat")
    return Recording(rows, older)


def read(path: Path) -> Recording:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            text = file.read(_MOST_CHARACTERS + 1)
        if len(text) > _MOST_CHARACTERS:
            raise ValueError(f"it has over {_MOST_CHARACTERS >> 20} MiB of text; keep fewer steps")
        return _parse(text.splitlines())
    except (OSError, EOFError, ValueError, zlib.error) as error:
        raise RecordingError(f"{path}: {error}") from None


def workloads(folder: Path) -> list[Workload]:
    """One for each .csv.gz or .csv file. All are checked now, before anything is measured."""
    found: dict[str, Workload] = {}
    for path in sorted(folder.glob("*")):
        if match := re.fullmatch(r"(.+)\.csv(\.gz)?", path.name.lower()):
            name = re.sub(r"[^a-z0-9.]+", "-", match[1])  # it goes into tables and file names
            if name in found:
                raise RecordingError(f"{found[name].file} and {path} are both {name!r}; rename one")
            read(path)
            found[name] = Workload(RECORDED, name, 0, RECORDED.steps, path)
    if not found:
        raise RecordingError(f"{folder} is not a folder with .csv.gz or .csv files in it")
    return list(found.values())
