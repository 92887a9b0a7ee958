"""Which measurements are made, in what order, and the plain data that they give."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import allocators, machine
from benchmarks.allocators import DEFAULT, OURS, Allocator
from benchmarks.measure import caps
from benchmarks.measure.isolation import Servers
from benchmarks.measure.store import Store
from benchmarks.report.table import best_peer, figures
from benchmarks.workloads import outside
from benchmarks.workloads.catalogue import WARM_UP_STEPS, Workload
from benchmarks.workloads.sequence import Action, Sequence

PARTS = ("memory", "caps", "modelled", "host", "steps")
LIVE_BLOCKS = (1000, 1_000_000)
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
        for part, measure in (
            ("memory", self._memory),
            ("caps", self._smallest_cap),
            ("modelled", self._modelled),
        ):
            if part in parts:
                jobs += [
                    (f"{workload.name}: {part}, {a.name}", partial(measure, workload, a))
                    for a in self._compared
                ]
        if "caps" in parts and "modelled" in parts:
            jobs.append(
                (f"{workload.name}: at the best peer's cap", partial(self._pressed, workload))
            )
        return jobs

    def _timing_jobs(self, parts: list[str]) -> list[Job]:
        jobs: list[Job] = []
        for workload in self.workloads:
            if "host" in parts:
                jobs.append((f"{workload.name}: host time", partial(self._replayed, workload)))
            wanted = not self.quick or workload.kind.name in _QUICK_STEP_TIMES
            if "steps" in parts and wanted and not workload.file:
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

    def _entry(self, workload: Workload) -> dict[str, Any]:
        entry: dict[str, Any] = self.results["workloads"][workload.name]
        return entry

    def _part(self, workload: Workload, name: str) -> dict[str, Any]:
        part: dict[str, Any] = self._entry(workload).setdefault(name, {})
        return part

    def _describe(self) -> None:
        self.results["machine"] = self.servers.call(OURS, "measure.describing.describe")

    def _record(self, workload: Workload) -> None:
        if not (path := self._path(workload)).exists():
            if workload.file:
                outside.read(workload.file).as_steps(workload.steps).save(path)
            else:
                self.servers.call(DEFAULT, "measure.recording.record", workload, path)
        sequence = Sequence.load(path)
        live = sequence.peak_live_bytes_by_step()
        self._entry(workload).update(
            title=workload.kind.title,
            seed=workload.seed,
            held_target=workload.kind.held_target,
            calls_target=workload.kind.calls_target,
            repeats=bool(workload.kind.period),
            only_blocks=not sequence.where(Action.BEGIN_CAPTURE, Action.EMPTY_CACHE).any(),
            peak_live_bytes=max(live),
            live_by_step=live,
        )

    def _replay(self, workload: Workload, allocator: Allocator, name: str, *arguments: Any) -> Any:
        """None if the allocator cannot complete it. On simulated GPUs a peer is asked only once."""
        if not (allocator.is_whole or self._entry(workload)["only_blocks"]):
            return None
        path = self._path(workload)
        measure = partial(self.servers.attempt, allocator, name, path, *arguments)
        if allocator == OURS or not machine.simulated():
            return measure()
        return self.store.remembered(measure, path, allocator, name, arguments)

    def _memory(self, workload: Workload, allocator: Allocator) -> None:
        kind = workload.kind
        warm_up = kind.warm_up if workload.file else WARM_UP_STEPS
        for part in ("memory", "lagging") if machine.simulated() else ("memory",):
            lagging = part == "lagging"
            if result := self._replay(
                workload, allocator, "measure.memory.measure", lagging, kind.card_gib
            ):
                calls = result.pop("calls_by_step")
                result["calls"] = calls[-1]
                result["calls_after_warm_up"] = calls[-1] and calls[-1] - calls[warm_up - 1]
            self._part(workload, part)[allocator.name] = result

    def _smallest_cap(self, workload: Workload, allocator: Allocator) -> None:
        entry, found = self._entry(workload), self._part(workload, "caps")
        ladder = caps.ladder(entry["peak_live_bytes"])
        attempt = functools.cache(
            partial(self._replay, workload, allocator, "measure.memory.under_cap")
        )
        guess: Any = None
        if allocator == OURS:
            guess = self.servers.call(
                OURS, "measure.dry.smallest_cap", self._path(workload), ladder
            )
            # The verdict must not depend on which caps the search happens to try.
            to_beat = best_peer(figures(entry, "caps", "cap_bytes"))
            if to_beat in ladder:
                lower = attempt(to_beat) is not None
                ladder = [cap for cap in ladder if (cap <= to_beat) == lower]
        elif period := workload.kind.period:
            # Most caps fail early or never, and what fails in the first steps fails in all.
            early = caps.smallest(ladder, lambda cap: attempt(cap, period + 2))
            guess = early["cap_bytes"] if early else math.inf
            ladder = [cap for cap in ladder if cap >= guess]
        found[allocator.name] = caps.smallest(ladder, attempt, guess)

    def _on_clock(
        self, workload: Workload, allocator: Allocator, clock: str, cap: int | None
    ) -> Any:
        card_gib = None if cap else workload.kind.card_gib
        arguments = clock, cap, workload.kind.warm_up, card_gib
        return self._replay(workload, allocator, "measure.modelled.measure", *arguments)

    def _modelled(self, workload: Workload, allocator: Allocator) -> None:
        for clock in machine.CLOCKS:
            result = self._on_clock(workload, allocator, clock, None)
            self._part(workload, f"modelled-{clock}")[allocator.name] = result

    def _pressed(self, workload: Workload) -> None:
        """A peer's modelled step and ours, by clock, at the smallest cap that any completes."""
        smallest = figures({"caps": self._part(workload, "caps")}, "caps", "cap_bytes")
        pairs, cap = [], best_peer(smallest)
        for peer, clock in itertools.product(self._compared, machine.CLOCKS):
            is_best = peer != OURS and smallest.get(peer.name) == cap
            if is_best and (theirs := self._on_clock(workload, peer, clock, cap)):
                ours = self._on_clock(workload, OURS, clock, cap)
                pairs.append((theirs["step_seconds"], ours and ours["step_seconds"]))
        self._entry(workload)["pressed"] = pairs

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
        runs = self._repeated("measure.host_time.replayed", self._path(workload), other_live_blocks)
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
            seconds = self.servers.attempt(allocator, "measure.steps.step_seconds", workload)
        self._part(workload, "step_seconds")[allocator.name] = seconds

    def _page_move(self) -> None:
        self.results["page_move"] = self.servers.call(OURS, "measure.steps.page_move")


def summarise_pairs(runs: list[tuple[Any, Any]]) -> dict[str, Any]:
    """Each pair counts with its median over the runs, which drops interruptions of any one run."""
    times = np.median([times for times, _ in runs], axis=0)
    called_driver = np.any([called for _, called in runs], axis=0)
    return {
        "mean": float(times.mean()),
        "p99": float(np.percentile(times, 99)),
        "mean_without_driver": float(times[~called_driver].mean()),
    }
