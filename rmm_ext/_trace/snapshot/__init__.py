"""Reads PyTorch's memory snapshots as traces, without torch."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from rmm_ext._trace.analysis.phases import phase_of
from rmm_ext._trace.analysis.replay import replay_recording
from rmm_ext._trace.analysis.usage import Trace, Usage, VerdictKind
from rmm_ext._trace.format import TORCH_ALLOCATOR, Gpu, Process
from rmm_ext._trace.format.events import EVENT, Events, InMemory
from rmm_ext._trace.format.reader import TraceError, printable
from rmm_ext._trace.snapshot.history import History, first_time, rebuild
from rmm_ext._trace.snapshot.limits import LimitExceeded, in_child
from rmm_ext._trace.snapshot.loading import SOURCE, SnapshotError, load
from rmm_ext._trace.snapshot.notes import notes
from rmm_ext._trace.snapshot.tables import Tables, tabulate


def replay_snapshot(path: Path, name: str, *, intervals: int = 1024) -> Trace:
    name, tables = printable(name), _read(path)
    time_zero = first_time(list(tables.devices.values()))
    phases = np.array([phase_of(origin) for origin in tables.origins])
    histories = {
        d: rebuild(d, tables.devices.pop(d), time_zero, phases) for d in list(tables.devices)
    }
    gpus = {
        device: Gpu(allocator=TORCH_ALLOCATOR, capacity=h.capacity.bytes if h.capacity else None)
        for device, h in histories.items()
    }
    process = Process(name=name, command=name, gpus=gpus)
    recording = InMemory(path, process, tables.origins, _merged(list(histories.values())))
    trace = replay_recording(recording, intervals=intervals)
    for usage in trace.usages:
        _mark_what_is_missing(usage, histories[usage.device])
    found = [note for u in trace.usages for note in notes(name, histories[u.device], u, len(gpus))]
    return replace(trace, notes=(*trace.notes, *found))


def _mark_what_is_missing(usage: Usage, history: History) -> None:
    usage.is_timed, usage.has_history = history.is_timed, not history.is_too_short
    if not usage.has_history and (verdict := usage.verdicts[0]).kind is VerdictKind.FITS:
        usage.verdicts = (replace(verdict, kind=VerdictKind.UNKNOWN),)


def _read(path: Path) -> Tables:
    try:
        return in_child(lambda: tabulate(load(path)))
    except SnapshotError as error:
        raise TraceError(f"{path}: {error}") from None
    except LimitExceeded as error:
        raise TraceError(f"{path}: refused: reading it {error}. {SOURCE}") from None


def _merged(histories: list[History]) -> Events:
    if len(histories) < 2:
        return histories[0].events if histories else np.empty(0, EVENT)
    openings = [history.events[: history.start] for history in histories]
    events = np.concatenate(openings + [history.events[history.start :] for history in histories])
    return events[np.argsort(events["time"], kind="stable")]
