"""`rmm-ext report`."""

from __future__ import annotations

import argparse
import functools
import json
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rmm_ext._cli import CommandError
from rmm_ext._trace.format import MAGIC, SUFFIX

if TYPE_CHECKING:
    from rmm_ext._trace.analysis.usage import Trace

DESCRIPTION = """Show where the memory of a recorded job went.

    Prints a table of the ranks and a verdict on each: a leak, a spike or simply too
    large, with the lines to blame. It writes one HTML page that opens offline.
    It needs no GPU, and the job may be running still. Given the folders of several
    runs, it compares them.

    It also reads PyTorch's memory snapshots, of up to 1 GiB, and replays them to show
    what rmm_ext would hold. A snapshot may be a pickle, JSON or the page of PyTorch's
    viewer, and may be gzipped. A pickle that could run code is refused.
    """
EXAMPLES = """\
examples:
  rmm-ext run --record traces train.py
  rmm-ext report traces
  rmm-ext report traces/rank3-* -o rank3.html
  rmm-ext run --pool torch --record plain train.py && rmm-ext report plain traces
  rmm-ext report dump_snapshot.pickle
  rmm-ext report --json traces
"""

_TIMELINE_INTERVALS = 1 << 20  # for all traces together, which bounds their memory
_PICKLE_SUFFIXES = (".pickle", ".pkl", ".pickle.gz", ".pkl.gz")
_TEXT_SUFFIXES = (".json", ".html", ".json.gz", ".html.gz")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    about = "a folder of traces, trace files, or PyTorch's memory snapshots"
    add("paths", nargs="+", type=Path, metavar="DIR", help=about)
    add("-o", "--output", type=Path, metavar="FILE", help="the page; default: DIR/report.html")
    add("--json", action="store_true", help="print one JSON object, and write a page only with -o")


def execute(options: argparse.Namespace) -> int:
    from rmm_ext._trace.format.reader import TraceError
    from rmm_ext._trace.report import as_json, page, terminal
    from rmm_ext._trace.report.summary import summarize

    try:
        files = _find_traces(options.paths)
        has_page = options.output or not options.json
        output = _choose_output(options.output, files) if has_page else None
        summary = summarize(_replay_all(files))
    except TraceError as error:
        raise CommandError(error) from None
    except OSError as error:
        raise CommandError(
            f"cannot read {error.filename or 'a trace'}: {error.strerror}."
        ) from None
    try:
        if output:
            _write_whole(output, page.render(summary))
    except OSError as error:
        raise CommandError(f"cannot write {output}: {error.strerror}. Try another -o.") from None
    finally:
        if options.json:
            print(json.dumps(as_json.describe(summary)))
        else:
            terminal.show(summary)
    if not options.json:
        print(f"Wrote {output}")
    return 0


def _find_traces(paths: Sequence[Path]) -> list[Path]:
    from rmm_ext._trace.snapshot.loading import looks_like_snapshot

    files: dict[Path, Path] = {}
    for path in paths:
        found = [path]
        if path.is_dir():
            found = (
                _ending_in(path, (SUFFIX,))
                or _ending_in(path, _PICKLE_SUFFIXES)
                or list(filter(looks_like_snapshot, _ending_in(path, _TEXT_SUFFIXES)))
            )
        if not found:
            raise CommandError(
                f"{path} holds no {SUFFIX} file. Record with `rmm-ext run --record {path} ...`; "
                "a process that allocates no GPU memory writes none."
            )
        for file in sorted(found):
            files.setdefault(file.resolve(strict=True), file)
            if not file.is_file():
                raise CommandError(f"{file} is not a regular file.")
    return list(files.values())


def _ending_in(folder: Path, suffixes: tuple[str, ...]) -> list[Path]:
    # rsync and macOS leave hidden files with the same suffix.
    return [f for f in folder.iterdir() if f.name.lower().endswith(suffixes) and f.name[0] != "."]


def _is_snapshot(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(len(MAGIC))
    return path.suffix.lower() != SUFFIX and b"RMMTRACE" not in head


def _choose_output(given: Path | None, files: Sequence[Path]) -> Path:
    output = given or files[0].parent
    if output.is_dir():
        output /= "report.html"
    if output.suffix.lower() == SUFFIX or output.resolve() in {file.resolve() for file in files}:
        raise CommandError(f"{output} names a trace. Give -o the name of the page to write.")
    return output


def _replay_all(files: Sequence[Path]) -> list[Trace]:
    from rich.console import Console
    from rich.progress import Progress

    from rmm_ext._trace.analysis.replay import replay
    from rmm_ext._trace.snapshot import replay_snapshot

    def read(file: Path) -> Trace:
        if not _is_snapshot(file):
            return replay(file, intervals=intervals, on_progress=advance)
        name = file.name if names[file.name] == 1 else str(file)
        trace = replay_snapshot(file, name, intervals=intervals)
        advance(file.stat().st_size)
        return trace

    names = Counter(file.name for file in files)
    intervals = max(1, min(1024, _TIMELINE_INTERVALS // len(files)))
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Reading traces", total=sum(f.stat().st_size for f in files))
        advance = functools.partial(progress.advance, task)
        return [read(file) for file in files]


def _write_whole(path: Path, text: str) -> None:
    """A full disk leaves the previous page as it was."""
    if path.exists() and not path.is_file():
        path.write_text(text, encoding="utf-8")  # such as /dev/null, which must not be replaced
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
