"""Replays events into a timeline, the live blocks at the peak and at a failure, and a verdict."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from rmm_ext._trace.analysis import attribution, envelope, kinds, reread
from rmm_ext._trace.analysis.blocks import DeviceBatch, Indices, device_batches
from rmm_ext._trace.analysis.envelope import Numbers
from rmm_ext._trace.analysis.steps import StackTable, StepFinder
from rmm_ext._trace.analysis.timeline import POINT, Points, thin
from rmm_ext._trace.analysis.usage import Failure, Group, MemoryState, Usage
from rmm_ext._trace.analysis.usage import Trace as Trace
from rmm_ext._trace.analysis.verdict import Diagnosis, Evidence
from rmm_ext._trace.format import Kind, Process
from rmm_ext._trace.format.events import EVENT, Events, InMemory, Origin, Stretches, joined
from rmm_ext._trace.format.reader import LIVE_BYTES_LIMIT, TraceError, TraceReader

LISTED_GROUPS = 8
LISTED_FAILURES = 50


def replay(
    path: Path,
    *,
    intervals: int = 1024,
    batch_size: int = 1 << 20,
    on_progress: Callable[[int], object] = lambda _: None,
) -> Trace:
    reader = TraceReader(path, on_progress)
    with reader.pinned():
        return replay_recording(reader, intervals=intervals, batch_size=batch_size)


def replay_recording(
    recording: TraceReader | InMemory, *, intervals: int = 1024, batch_size: int = 1 << 20
) -> Trace:
    devices: dict[int, _DeviceReplay] = {}
    stacks, count = StackTable(), 0
    for matched in device_batches(recording.batches(batch_size)):
        device, last = matched.device, count + len(matched.events) - 1
        if device not in devices:
            past = recording.past[recording.past["device"] == device]
            devices[device] = _DeviceReplay(device, past, stacks, intervals)
        stacks.update(recording.origins)
        try:
            devices[device].play(matched)
        except OverflowError:
            raise TraceError(
                f"{recording.path}: events {count} to {last}: damaged: they leave over "
                f"1 PiB live on GPU {device}. Record the trace again."
            ) from None
        count = last + 1
        del matched  # to free it before the next batch is read

    # Take these now, since a running job's file may grow before it is read again.
    process, complete, origins = recording.process, recording.complete, recording.origins
    usages = [devices[device].finish(origins) for device in sorted(devices)]
    stacks.update(origins)
    is_whole_job = complete and not process.name  # a snapshot is taken at any moment
    diagnoses = {
        device: Diagnosis(devices.pop(device).evidence(process, is_whole_job), origins, stacks)
        for device in sorted(devices)
    }
    reread.answer(
        recording.batches(batch_size), {d: diagnosis.queries for d, diagnosis in diagnoses.items()}
    )
    for usage in usages:
        usage.verdicts = diagnoses.pop(usage.device).verdicts()
    return Trace(recording.path, process, complete, count, tuple(usages))


class _DeviceReplay:
    def __init__(self, device: int, past: Stretches, stacks: StackTable, intervals: int) -> None:
        self._usage = Usage(device)
        self._steps = StepFinder(stacks, envelope.length(past))
        self._past = self._envelope = past
        self._intervals = intervals
        self._latest: Points = np.zeros(1, POINT)
        self._has_stacks = False
        self._peak = _LiveBlocks(MemoryState(), np.empty(0, EVENT), np.empty(0, np.intp))
        self._failure: tuple[np.void, _LiveBlocks] | None = None
        self._envelopes_to_failures: list[Stretches] = []  # up to the last, and up to the first

    def play(self, matched: DeviceBatch) -> None:
        events, usage = matched.events, self._usage
        # Both begin with the totals before the first event.
        points, blocks = self._points(matched), _block_counts(matched)

        def live_at(event: int) -> _LiveBlocks:
            live = matched.live_after(event)
            time, torch, other, held = points[event + 1].item()
            return _LiveBlocks(
                MemoryState(time, torch, other, held, len(live)), matched.history, live
            )

        live_bytes = envelope.live(points[1:])
        if live_bytes.max() > LIVE_BYTES_LIMIT:
            raise OverflowError
        if live_bytes.max() > self._peak.totals.live_bytes:
            self._peak = live_at(int(live_bytes.argmax()))

        allocations = matched.allocations
        if len(failed := np.flatnonzero(events["kind"] == Kind.OUT_OF_MEMORY)):
            usage.failures += len(failed)
            usage.failure_times += events["time"][failed[-LISTED_FAILURES:]].tolist()
            del usage.failure_times[:-LISTED_FAILURES]
            self._failure = events[failed[-1]].copy(), live_at(int(failed[-1]))
            last, first = (
                envelope.extended(self._envelope, points, blocks, allocations[allocations < at] + 1)
                for at in failed[[-1, 0]]
            )
            self._envelopes_to_failures = [last, *(self._envelopes_to_failures[1:] or [first])]
        self._envelope = envelope.extended(self._envelope, points, blocks, allocations + 1)
        self._has_stacks |= bool(events["origin"][events["weight"] > 0].any())
        self._steps.play(matched, points, blocks)

        usage.peak_held_bytes = max(usage.peak_held_bytes, int(points["held"].max()))
        self._latest = points[-1:].copy()
        is_new = events["kind"] != Kind.LIVE
        shown = points[1:] if is_new.all() else points[1:][is_new]
        if len(shown) and not len(usage.timeline):
            usage.first_time = int(shown["time"][0])
        usage.timeline = thin(joined(usage.timeline, shown), self._intervals)

    def finish(self, origins: Sequence[Origin]) -> Usage:
        usage = self._usage
        usage.allocations = envelope.length(self._envelope)
        usage.steps = self._steps.finish()
        usage.peak = self._peak.state(origins)
        if self._failure:
            event, live_at = self._failure
            request = int(event["bytes"]), bool(event["is_torch"])
            usage.last_failure = Failure(*request, live_at.state(origins))
        if not len(usage.timeline):
            usage.timeline, usage.first_time = self._latest, int(self._latest["time"][0])
        if len(self._past):
            self._add_past()
        return usage

    def evidence(self, process: Process, is_whole_job: bool) -> Evidence:
        size, found = self._peak.totals.live_bytes, self._peak.attribution
        if self._failure:
            event, live_at = self._failure
            size, found = live_at.totals.live_bytes + int(event["bytes"]), live_at.attribution
            if origin := int(event["origin"]):
                source = attribution.Source(origin, bool(event["is_torch"]))
                found = attribution.with_block(found, source, int(event["bytes"]))
        return Evidence(
            self._envelope,
            self._envelopes_to_failures,
            self._usage.steps,
            first_kept=envelope.length(self._past),
            worst_bytes=size,
            worst=found,
            has_stacks=self._has_stacks,
            has_blocks=not process.sample_ms,
            has_repeated=self._steps.has_repeated,
            is_whole_job=is_whole_job,
        )

    def _add_past(self) -> None:
        usage = self._usage
        extremes = np.concatenate([self._past["low"], self._past["high"]])
        points = np.empty(len(extremes), POINT)
        for name in ("time", "torch", "other", "held"):
            points[name] = extremes[name]
        points["time"] = np.minimum(points["time"], usage.first_time)
        points = points[np.argsort(points["time"], kind="stable")]
        usage.kept_from, usage.first_time = usage.first_time, int(points["time"][0])
        usage.dropped_peak_bytes = int(envelope.live(points).max())
        usage.peak_held_bytes = max(usage.peak_held_bytes, int(points["held"].max()))
        usage.timeline = thin(joined(points, usage.timeline), self._intervals)

    def _points(self, matched: DeviceBatch) -> Points:
        history, carried, events = matched.history, matched.carried, matched.events
        points = np.empty(len(events) + 1, POINT)
        points[0] = latest = self._latest[0]
        points["time"][1:] = events["time"]
        sizes = events["bytes"].astype(np.int64)
        for owner, is_torch in (("other", 0), ("torch", 1)):
            owned = matched.is_block & (history["is_torch"] == is_torch)
            change = np.where(owned[carried:], sizes, 0)
            ended = np.flatnonzero(owned & (matched.ended_by < len(history)))
            change[matched.ended_by[ended] - carried] -= history["bytes"][ended].astype(np.int64)
            points[owner][1:] = latest[owner] + np.cumsum(change)
        reported = np.where(events["kind"] == Kind.HELD, np.arange(len(events)), -1)
        reported = np.maximum.accumulate(reported)
        points["held"][1:] = np.where(reported >= 0, sizes[reported], latest["held"])
        return points


def _block_counts(matched: DeviceBatch) -> Numbers:
    change = np.append(matched.carried, matched.is_block[matched.carried :])
    ends = matched.ended_by[matched.is_block]
    change[ends[ends < len(matched.history)] - matched.carried + 1] -= 1
    return np.cumsum(change)


class _LiveBlocks:
    """The live blocks at one time. They are grouped late, since most peaks are soon replaced."""

    def __init__(self, totals: MemoryState, history: Events, live: Indices) -> None:
        self.totals = totals
        self.attribution = attribution.of_blocks(history, live)
        self._size_and_owner = history["bytes"][live] << 1 | history["is_torch"][live]
        self._stream = history["stream"][live]
        self._time = history["time"][live]
        sampled = live[(history["weight"][live] > 0) & (history["is_torch"][live] == 1)]
        self._sampled = history[["origin", "bytes", "weight"]][sampled].astype(kinds.BLOCK)

    def state(self, origins: Sequence[Origin]) -> MemoryState:
        if not self.totals.blocks:
            return self.totals
        order = np.lexsort([self._stream, self._size_and_owner])
        keys, streams = self._size_and_owner[order], self._stream[order]
        starts = np.flatnonzero(np.append(True, (np.diff(keys) != 0) | (np.diff(streams) != 0)))
        counts = np.diff(starts, append=len(order))
        oldest = np.minimum.reduceat(self._time[order], starts)
        sizes, owners = (keys[starts] >> 1).astype(np.int64), (keys[starts] & 1).astype(bool)
        largest = np.argsort(-sizes * counts, kind="stable")[:LISTED_GROUPS]
        columns = sizes, counts, owners, streams[starts], oldest
        groups = map(Group, *(column[largest].tolist() for column in columns))
        holders = attribution.break_down(self.attribution, origins)
        by_kind, modules = kinds.split(self._sampled, self.totals.live_bytes, origins)
        return replace(
            self.totals,
            largest_groups=tuple(groups),
            holders=holders,
            kinds=by_kind,
            modules=modules,
        )
