"""Tells the runs among the traces apart, and sets their totals side by side."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rmm_ext._base.sizes import format_bytes
from rmm_ext._trace.analysis.usage import Trace
from rmm_ext._trace.format import OUR_POOL, TORCH_ALLOCATOR
from rmm_ext._trace.format.reader import printable

Run = list[Trace]


@dataclass(frozen=True)
class Comparison:
    headings: Sequence[str]
    lines: Sequence[Sequence[str]]
    notes: Sequence[str]
    totals: Sequence[dict[str, Any]]  # of each run, as numbers


def split(traces: Sequence[Trace]) -> list[Run]:
    """Each folder is a run, but folders with different ranks, as of several nodes, are joined."""
    folders: dict[Path, Run] = defaultdict(list)
    for trace in traces:
        folders[trace.path.parent.resolve()].append(trace)
    runs: list[tuple[Run, set[int | None]]] = []
    for found in folders.values():
        ranks = {trace.process.rank for trace in found} - {None}
        for run, known in runs:
            if _is_sampled(run) == _is_sampled(found) and known.isdisjoint(ranks):
                run += found
                known |= ranks
                break
        else:
            runs.append((found, set(ranks)))
    return [run for run, _ in runs]


def label(index: int) -> str:
    return chr(ord("A") + index) if index < 26 else f"R{index + 1}"


def compare(runs: Sequence[Run]) -> Comparison:
    def line(name: str, key: str, show: Callable[[float], str]) -> list[str]:
        first, *_ = values = [total[key] for total in totals]
        ratios = ["" if not first or n is None else f"{n / first:.2f}" for n in values[1:]]
        return [name, *("unknown" if n is None else show(n) for n in values), *ratios]

    totals = [_totals(run) for run in runs]
    labels = [label(index) for index in range(len(runs))]
    blanks = [""] * (len(runs) - 1)
    lines = [
        ["Folder", *(total["folder"] for total in totals), *blanks],
        ["Allocator", *(total["allocator"] for total in totals), *blanks],
        line("Peak held", "peak_held_bytes", format_bytes),
        line("Peak live", "peak_live_bytes", format_bytes),
        line("Driver calls", "driver_calls", "{:,}".format),
        line("Wall time", "wall_seconds", "{:,.2f} s".format),
    ]
    notes = ["Peaks and time are the largest of any rank; driver calls are those of all ranks."]
    has_others = any(u.timeline["other"].any() for run in runs for t in run for u in t.usages)
    if has_others and any(map(_is_sampled, runs)):
        notes.append("Under PyTorch's allocator, other libraries' memory is not counted.")
    headings = ["", *labels, *(f"{name} / A" for name in labels[1:])]
    return Comparison(headings, lines, notes, totals)


def _totals(run: Run) -> dict[str, Any]:
    return {
        "folder": printable(run[0].path.parent.resolve().name),
        "allocator": _allocator(run),
        "peak_held_bytes": _peak_held(run),
        "peak_live_bytes": _peak_live(run),
        "driver_calls": _driver_calls(run),
        "wall_seconds": _seconds(run),
    }


def _is_sampled(run: Run) -> bool:
    return any(trace.process.sample_ms for trace in run)


def _allocator(run: Run) -> str:
    names = {gpu.allocator for trace in run for gpu in trace.process.gpus.values()} - {""}
    shown = sorted("rmm_ext's pool" if name == OUR_POOL else name for name in names)
    return ", ".join(shown[:3]) or (TORCH_ALLOCATOR if _is_sampled(run) else "rmm_ext")


def _peak_held(run: Run) -> int | None:
    return max((usage.peak_held_bytes for trace in run for usage in trace.usages), default=None)


def _peak_live(run: Run) -> int | None:
    return max((usage.peak.live_bytes for trace in run for usage in trace.usages), default=None)


def _driver_calls(run: Run) -> int | None:
    gpus = [trace.process.gpus.get(usage.device) for trace in run for usage in trace.usages]
    known = [gpu.driver_calls for gpu in gpus if gpu and gpu.driver_calls is not None]
    return sum(known) if gpus and len(known) == len(gpus) else None


def _seconds(run: Run) -> float | None:
    known = [trace.process.wall_ms for trace in run if trace.process.wall_ms is not None]
    return max(known) / 1000 if len(known) == len(run) else None
