"""Compares the traces of a job: one row per process and GPU, and what deserves a look."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median_low

from rmm_ext._base.sizes import format_bytes
from rmm_ext._trace.analysis.usage import Trace
from rmm_ext._trace.format.reader import printable
from rmm_ext._trace.report import runs
from rmm_ext._trace.report.gpus import GpuMap
from rmm_ext._trace.report.row import Row as Row

# An outlier's peak is further from the median than each of these.
_OUTLIER_SHARE = 0.1
_OUTLIER_DEVIATIONS = 4
_OUTLIER_BYTES = 1 << 20


@dataclass(frozen=True)
class Finding:
    mark: str
    text: str


@dataclass(frozen=True)
class Summary:
    traces: Sequence[Trace]
    rows: Sequence[Row]
    findings: Sequence[Finding]
    comparison: runs.Comparison | None = None  # if the traces are of several runs


def summarize(traces: Sequence[Trace]) -> Summary:
    found = runs.split(traces)
    if len(found) < 2:
        return _summarize_run(traces, "")
    parts = [_summarize_run(run, f"{runs.label(i)}: ") for i, run in enumerate(found)]
    return Summary(
        [trace for part in parts for trace in part.traces],
        [row for part in parts for row in part.rows],
        [finding for part in parts for finding in part.findings],
        runs.compare(found),
    )


def _summarize_run(traces: Sequence[Trace], prefix: str) -> Summary:
    traces = sorted(traces, key=lambda t: (t.process.rank is None, t.process.rank, t.path))
    gpus = GpuMap(traces)
    start_time = min((usage.first_time for trace in traces for usage in trace.usages), default=0)
    rows = [
        Row(
            prefix + name,
            t,
            usage,
            gpus.name(t, usage.device),
            gpus.is_stray(t, usage.device),
            start_time,
        )
        for name, t in zip(_names(traces), traces, strict=True)
        for usage in t.usages
    ]
    median = _mark_outliers(rows)
    findings = [*_failures(rows), *_strays(rows, gpus), *_outliers(rows, median), *_bounds(rows)]
    findings += [Finding(gap.mark, prefix + gap.text) for gap in _gaps(traces)]
    # The page shows only the first findings, so the snapshots' replays come before their caveats.
    notes = sorted((note for t in traces for note in t.notes), key=lambda note: note[0] != "replay")
    findings += [Finding(mark, prefix + text) for mark, text in notes]
    return Summary(traces, rows, findings)


def _names(traces: Sequence[Trace]) -> Iterator[str]:
    claims = Counter(trace.process.rank for trace in traces)
    for number, trace in enumerate(traces):
        process = trace.process
        who = f"trace {number}" if process.pid is None else f"pid {process.pid}"
        if process.rank is None:
            yield process.name or who
        else:
            yield f"rank {process.rank}" + (f" ({who})" if claims[process.rank] > 1 else "")


def _mark_outliers(rows: list[Row]) -> int:
    """Returns the median peak."""
    own = [row for row in rows if not row.is_stray]
    peaks = [row.usage.peak.live_bytes for row in own] or [0]
    median = median_low(peaks)
    deviation = median_low(abs(peak - median) for peak in peaks)
    margin = max(_OUTLIER_SHARE * median, _OUTLIER_DEVIATIONS * deviation, _OUTLIER_BYTES)
    for row in own:
        row.is_outlier = abs(row.usage.peak.live_bytes - median) > margin
    return median


def _failures(rows: Sequence[Row]) -> Iterator[Finding]:
    for row in rows:
        if failure := row.usage.last_failure:
            state, count = failure.state, row.usage.failures
            yield Finding(
                "out of memory",
                f"{row.name} ran out of memory on GPU {row.gpu}"
                f"{f' {count:,} times, last' if count > 1 else ''} at "
                f"{row.when(state.time)}: "
                f"{'PyTorch' if failure.is_torch else 'another library'} asked for "
                f"{format_bytes(failure.requested_bytes)} with {format_bytes(state.live_bytes)} "
                f"live ({format_bytes(state.other_bytes)} outside PyTorch) and "
                f"{format_bytes(state.held_bytes)} held.",
            )


def _strays(rows: Sequence[Row], gpus: GpuMap) -> Iterator[Finding]:
    for row in rows:
        if row.is_stray:
            own = gpus.name(row.trace, row.trace.process.device or 0)
            yield Finding(
                "wrong GPU",
                f"{row.name} held up to {format_bytes(row.usage.peak_held_bytes)} on GPU "
                f"{row.gpu}, but its GPU is {own}. Select the device before the first "
                "allocation, in every thread, and give torch.load a map_location.",
            )


def _outliers(rows: Sequence[Row], median: int) -> Iterator[Finding]:
    for row in rows:
        if row.is_outlier:
            peak = row.usage.peak.live_bytes
            yield Finding(
                "outlier",
                f"{row.name} peaked at {format_bytes(peak)} live on GPU {row.gpu}, "
                f"{format_bytes(abs(peak - median))} {'above' if peak > median else 'below'} the "
                f"median of {format_bytes(median)}.",
            )


def _bounds(rows: Sequence[Row]) -> Iterator[Finding]:
    if bounded := [row for row in rows if row.usage.kept_from is not None]:
        row = max(bounded, key=lambda r: r.usage.dropped_peak_bytes - r.usage.peak.live_bytes)
        yield Finding(
            "bounded",
            f"--keep dropped the early events of {_some([row.name for row in bounded])}. Peaks of "
            f"live bytes are of the rest: for {row.name}, from {row.when(row.usage.kept_from or 0)}"
            f" on. Its peak before that was {format_bytes(row.usage.dropped_peak_bytes)}.",
        )


def _gaps(traces: Sequence[Trace]) -> Iterator[Finding]:
    if cut := [printable(trace.path.name) for trace in traces if not trace.complete]:
        yield Finding(
            "cut short",
            f"{_some(cut)}: the process was killed or is still running, or the disk was full. "
            "All that was written is shown.",
        )
    claims = Counter(t.process.rank for t in traces if t.process.rank is not None)
    if repeated := [f"rank {rank}" for rank, count in claims.items() if count > 1]:
        yield Finding(
            "repeated",
            f"There are several traces of {_some(repeated)}: from restarts, a rank's own workers, "
            "or other runs into the same folder.",
        )
    world_size = max((trace.process.world_size or 0 for trace in traces), default=0)
    if world_size > len(claims):
        yield Finding(
            "missing",
            f"Only {len(claims)} of {world_size} ranks have a trace here. The others never "
            "allocated, or wrote to a folder on their own node.",
        )


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
