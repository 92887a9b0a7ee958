"""Which measurements are made, in what order, and the plain data that they give."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import allocators, machine
from benchmarks.allocators import DEFAULT, EXPANDABLE, OURS, Allocator
from benchmarks.measure import caps
from benchmarks.measure.isolation import Servers
from benchmarks.measure.store import Store
from benchmarks.workloads import outside
from benchmarks.workloads.catalogue import CHURN, HELD_OUT, SETTLING_STEPS, Workload
from benchmarks.workloads.programs import Program
from benchmarks.workloads.sequence import Action, Sequence

PARTS = ("memory", "tight", "caps", "modelled", "host", "steps")
TIGHT_CARD = 1.1  # times the peak of live bytes
LIVE_BLOCKS = (1000, 1_000_000)
_JUDGED = (DEFAULT, EXPANDABLE, OURS)
_TIMED = (DEFAULT, OURS)
_QUICK_STEP_TIMES = ("fixed", "changing", "decoding", "streams", "small")

Job = tuple[str, Callable[[], None]]


@dataclass
class Suite:
    """Fills `results` as its jobs are run. A figure that cannot be had is None."""

    servers: Servers
    workloads: list[Workload]
    store: Store
    quick: bool
    results: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.results["workloads"] = {workload.name: {} for workload in self.workloads}
        simulated = machine.simulated()
        self._compared = [a for a in allocators.ALL if not (a.needs_real_gpu and simulated)]

    def stages(self, parts: list[str]) -> list[list[list[Job]]]:
        """Stages run in turn. A stage's lists may run side by side, so timings are in one list."""
        first: list[Job] = [("starting", self._describe)]
        if "steps" in parts:
            first.append(("a page move behind a kernel", self._page_move))
        counted = [self._counting_jobs(workload, parts) for workload in self.workloads]
        return [[first], counted, [self._timing_jobs(parts)]]

    def _counting_jobs(self, workload: Workload, parts: list[str]) -> list[Job]:
        jobs: list[Job] = [(f"{workload.name}: recording", partial(self._record, workload))]
        for part, measure, compared in (
            ("memory", self._memory, self._compared),
            ("tight", self._tight, _JUDGED),
            ("caps", self._smallest_cap, self._compared),
            ("modelled", self._modelled, _JUDGED if workload.kind.period else ()),
        ):
            if part in parts:
                jobs += [
                    (f"{workload.name}: {part}, {a.name}", partial(measure, workload, a))
                    for a in compared
                ]
        return jobs

    def _timing_jobs(self, parts: list[str]) -> list[Job]:
        jobs: list[Job] = []
        for workload in self.workloads:
            if "host" in parts:
                jobs.append((f"{workload.name}: host time", partial(self._replayed, workload)))
            wanted = not self.quick or workload.kind.name in _QUICK_STEP_TIMES
            if "steps" in parts and wanted and workload.is_model:
                jobs += [
                    (f"{workload.name}: step time, {a.name}", partial(self._steps, workload, a))
                    for a in self._compared
                ]
        if "host" in parts:
            jobs.append(("plain pairs", self._plain))
            jobs.append(("a million live blocks", self._many_blocks))
            jobs.append(("one thread per device", self._threads))
        return jobs

    def _path(self, workload: Workload) -> Path:
        return self.store.sequence(workload)

    def _start(self, workload: Workload) -> Path:
        """The sequence of the first steps alone."""
        return self._path(workload).with_suffix(f".first-{workload.first_steps}.npy")

    def _entry(self, workload: Workload) -> dict[str, Any]:
        entry: dict[str, Any] = self.results["workloads"][workload.name]
        return entry

    def _part(self, workload: Workload, name: str) -> dict[str, Any]:
        part: dict[str, Any] = self._entry(workload).setdefault(name, {})
        return part

    def _describe(self) -> None:
        self.results["machine"] = self.servers.call(OURS, "measure.describing.describe")

    def _record(self, workload: Workload) -> None:
        sequence = record(self.servers, workload, self._path(workload))
        start = sequence.first(workload.first_steps)
        start.save(self._start(workload))
        live = sequence.peak_live_bytes_by_step()
        self._entry(workload).update(
            seed=workload.seed,
            held_out=workload.name in HELD_OUT,
            is_model=workload.is_model,
            is_artificial=workload.is_artificial,
            repeats=bool(workload.kind.period),
            empties_cache=bool(sequence.where(Action.EMPTY_CACHE).sum() >= workload.steps - 1),
            only_blocks=not sequence.where(Action.BEGIN_CAPTURE, Action.EMPTY_CACHE).any(),
            peak_live_bytes=max(live),
            early_live_bytes=max(live[: workload.first_steps]),
            live_by_step=live,
        )

    def _replay(
        self, workload: Workload, allocator: Allocator, name: str, path: Path, *arguments: Any
    ) -> Any:
        """None if the allocator cannot complete it. On simulated GPUs a peer is asked only once."""
        if not (allocator.is_whole or self._entry(workload)["only_blocks"]):
            return None
        measure = partial(self.servers.attempt, allocator, f"measure.{name}", path, *arguments)
        if allocator == OURS or not machine.simulated():
            return measure()
        return self.store.remembered(measure, path, allocator, name, arguments)

    def _whole_job(self, workload: Workload, allocator: Allocator, card: int | None) -> Any:
        return self._replay(workload, allocator, "memory.measure", self._path(workload), card)

    def _memory(self, workload: Workload, allocator: Allocator) -> None:
        result = self._whole_job(workload, allocator, workload.card)
        self._part(workload, "memory")[allocator.name] = result

    def _tight(self, workload: Workload, allocator: Allocator) -> None:
        card = int(TIGHT_CARD * self._entry(workload)["peak_live_bytes"])
        self._part(workload, "tight")[allocator.name] = self._whole_job(workload, allocator, card)

    def _smallest_cap(self, workload: Workload, allocator: Allocator) -> None:
        path = self._start(workload)
        ladder = caps.ladder(self._entry(workload)["early_live_bytes"])
        attempt = functools.cache(
            partial(self._replay, workload, allocator, "memory.under_cap", path)
        )
        guess: Any = None
        if allocator == OURS:
            guess = self.servers.call(OURS, "measure.dry.smallest_cap", path, ladder)
        elif period := workload.kind.period:
            # Most caps fail early or never, and what fails in the first steps fails in all.
            early = caps.smallest(ladder, lambda cap: attempt(cap, period + 2))
            guess = early["cap_bytes"] if early else math.inf
            ladder = [cap for cap in ladder if cap >= guess]
        self._part(workload, "caps")[allocator.name] = caps.smallest(ladder, attempt, guess)

    def _modelled(self, workload: Workload, allocator: Allocator) -> None:
        for clock in machine.CLOCKS:
            arguments = self._start(workload), clock, None, SETTLING_STEPS, workload.card
            result = self._replay(workload, allocator, "modelled.measure", *arguments)
            self._part(workload, f"modelled-{clock}")[allocator.name] = result

    def _repeated(self, name: str, *arguments: Any) -> dict[str, list[Any]]:
        """The allocators take turns, so that a busy spell of the machine falls on both."""
        runs: dict[str, list[Any]] = {allocator.name: [] for allocator in _TIMED}
        for _ in range(3 if self.quick else 5):
            for allocator in _TIMED:
                runs[allocator.name].append(self.servers.call(allocator, name, *arguments))
        return runs

    def _medians(self, name: str, *arguments: Any) -> dict[str, Any]:
        runs = self._repeated(name, *arguments)
        return {allocator: np.median(times, axis=0).tolist() for allocator, times in runs.items()}

    def _pair_times(self, workload: Workload, other_live_blocks: int = 0) -> dict[str, Any]:
        runs = self._repeated(
            "measure.host_time.replayed", self._start(workload), other_live_blocks
        )
        return {allocator: summarise_pairs(pairs) for allocator, pairs in runs.items()}

    def _replayed(self, workload: Workload) -> None:
        if self._entry(workload)["only_blocks"]:  # the timed replay has nothing else
            self._part(workload, "host").update(self._pair_times(workload))

    def _plain(self) -> None:
        self.results["plain"] = {
            str(size): self._medians("measure.host_time.plain", size)
            for size in (512, 64 << 10, 4 << 20, 256 << 20)
        }

    def _many_blocks(self) -> None:
        workload = self.workloads[0]
        self.results["many_blocks"] = {
            "workload": workload.name,
            "replayed": [self._pair_times(workload, count) for count in LIVE_BLOCKS],
            "churn": [self._medians("measure.host_time.churn", count) for count in LIVE_BLOCKS],
        }

    def _threads(self) -> None:
        most = min(self.results["machine"]["devices"], self.results["machine"]["cores"])
        self.results["threads"] = {
            str(count): self._medians("measure.host_time.threaded", count)
            | {"registry": self.servers.call(OURS, "measure.host_time.registry", count)}
            for count in sorted({1, most})
        }

    def _steps(self, workload: Workload, allocator: Allocator) -> None:
        seconds = None
        if allocator.is_whole or self._entry(workload)["only_blocks"]:
            start = dataclasses.replace(workload, steps=workload.first_steps)
            seconds = self.servers.attempt(allocator, "measure.steps.step_seconds", start)
        self._part(workload, "step_seconds")[allocator.name] = seconds

    def _page_move(self) -> None:
        self.results["page_move"] = self.servers.call(OURS, "measure.steps.page_move")


def record(servers: Servers, workload: Workload, path: Path) -> Sequence:
    """The workload's sequence, which is recorded only if `path` does not have it yet."""
    if not path.exists():
        if workload.file:
            outside.read(workload.file).as_steps(workload.steps).save(path)
        elif workload.kind == CHURN:
            Program.churn(workload.seed).sequence(workload.steps).save(path)
        else:
            servers.call(DEFAULT, "measure.recording.record", workload, path)
    return Sequence.load(path, with_work=True)


def summarise_pairs(runs: list[tuple[Any, Any]]) -> dict[str, Any]:
    """Each pair counts with its median over the runs, which drops interruptions of any one run."""
    times = np.median([times for times, _ in runs], axis=0)
    called_driver = np.any([called for _, called in runs], axis=0)
    return {
        "mean": float(times.mean()),
        "p99": float(np.percentile(times, 99)),
        "mean_without_driver": float(times[~called_driver].mean()),
    }
