"""Compares rmm_ext with the other allocators, on this machine's GPU or on simulated ones."""

import argparse
import json
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import rich.console
import rich.progress

from benchmarks import failures, machine
from benchmarks.machine import ROOT
from benchmarks.measure.isolation import MeasurementError, Servers
from benchmarks.measure.store import Store
from benchmarks.report import page, plots, tables
from benchmarks.report.table import Results
from benchmarks.suite import PARTS, Job, Suite
from benchmarks.workloads import catalogue, outside


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="one model of each kind, for fewer steps")
    add("--only", nargs="+", metavar="TEXT", help="workloads whose names contain one of these")
    add(
        "--parts",
        nargs="+",
        choices=PARTS,
        help="default: all but steps on simulated GPUs; memory, host and steps on real ones",
    )
    add("--seed", type=int, default=0, help="of the workloads' shapes (default: 0)")
    add("--simulated", action="store_true", help="use simulated GPUs even if there is a real one")
    add("--json", type=Path, metavar="FILE", help="write every figure here")
    add("--plots", type=Path, metavar="FOLDER", help="default: build/benchmarks")
    add("--sequences", type=Path, metavar="FOLDER", help="keep recordings and peers' results here")
    add("--recordings", type=Path, metavar="FOLDER", help="also replay the .csv.gz files in it")
    add(
        "--docs",
        action="store_true",
        help="rewrite the figures of docs/benchmarks.md and the README",
    )
    add("--check", action="store_true", help="exit with status 1 if a target is missed")
    return parser


def _chosen(
    parser: argparse.ArgumentParser, options: argparse.Namespace
) -> list[catalogue.Workload]:
    workloads = catalogue.workloads(options.seed, quick=options.quick)
    if options.recordings:
        try:
            workloads += outside.workloads(options.recordings)
        except outside.RecordingError as error:
            parser.error(f"--recordings: {error}")
    texts = [text.strip().lower() for text in options.only or [""]]
    for text in texts:
        if not any(text in workload.name for workload in workloads):
            names = ", ".join(workload.name for workload in workloads)
            parser.error(f"--only: no workload's name contains {text!r}; there are {names}")
    return [workload for workload in workloads if any(text in workload.name for text in texts)]


def _save(results: Results, path: Path | None) -> None:
    if path:
        # Without an indent the encoder keeps the GIL, so other threads cannot change what it reads.
        path.write_text(json.dumps(json.loads(json.dumps(results)), indent=1) + "\n")


def _run(stages: list[list[list[Job]]], after_each: Callable[[], None]) -> None:
    total = sum(len(jobs) for stage in stages for jobs in stage)
    lock, stopping = threading.Lock(), threading.Event()
    console = rich.console.Console(stderr=True)
    with rich.progress.Progress(
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        "{task.description}",
        console=console,
        transient=True,
        refresh_per_second=1,  # drawing competes with what is being timed
        disable=not console.is_terminal,
    ) as progress:
        task = progress.add_task("", total=total)

        def work(jobs: list[Job]) -> None:
            for description, job in jobs:
                if stopping.is_set():
                    return
                with lock:
                    progress.update(task, advance=1, description=description)
                    if not console.is_terminal:
                        count = progress.tasks[task].completed
                        print(f"[{count}/{total}] {description}", file=sys.stderr, flush=True)
                job()
                with lock:
                    after_each()

        with ThreadPoolExecutor(machine.workers()) as workers:
            try:
                for stage in stages:
                    list(workers.map(work, stage))
            finally:
                stopping.set()


def main(arguments: list[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    workloads = _chosen(parser, options)
    if options.docs and (options.quick or options.only or options.parts or options.seed):
        parser.error("--docs needs the whole run: leave out --quick, --only, --parts and --seed")
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json: {options.json} is not a file in a folder that exists")
    needs_simulator = options.simulated or options.docs or "modelled" in (options.parts or [])
    if not machine.simulated() and (needs_simulator or not machine.has_real_gpu()):
        machine.restart_on_simulated_gpus("benchmarks", arguments)

    by_machine = ["tight", "caps", "modelled"] if machine.simulated() else ["steps"]
    parts = options.parts or ["memory", "host", *by_machine]
    with Servers() as servers:
        folder = options.sequences or Path(servers.enter_context(tempfile.TemporaryDirectory()))
        folder.mkdir(parents=True, exist_ok=True)
        suite = Suite(servers, workloads, Store(folder), options.quick)
        try:
            # Saved as it goes, so that a run cut short by a time limit leaves its figures.
            stages = [
                [failures.surviving(jobs, suite.results) for jobs in stage]
                for stage in suite.stages(parts)
            ]
            _run(stages, lambda: _save(suite.results, options.json))
        except (MeasurementError, MemoryError) as error:
            print(f"benchmarks: {error}", file=sys.stderr)
            return 2

    results = failures.comparable(suite.results)
    made = tables.tables(results)
    missed = [f"{target}: {row}" for table in made for target, row in table.missed()]
    _save(suite.results | {"missed_targets": missed}, options.json)
    for table in made:
        table.print()
    print(tables.provenance(results))
    print(f"Targets missed: {'; '.join(missed) or 'none'}")
    default_folder = page.MANUAL.with_suffix("") if options.docs else ROOT / "build" / "benchmarks"
    for path in plots.draw(results, options.plots or default_folder):
        print(f"Drew {path}")
    if "failures" in results:
        print(f"Failed, and left out of the tables: {'; '.join(results['failures'])}")
        return 2
    if options.docs:
        texts = page.texts(results)
        for path in (page.MANUAL, page.README):
            page.rewrite(path, texts)
    return int(options.check and bool(missed))
