"""Draws the results."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks import allocators
from benchmarks.report.table import Results, figures, replays, with_part

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = dict(
    zip(
        (allocator.name for allocator in allocators.ALL),
        ("#999999", "#E69F00", "#CC79A7", "#009E73", "#56B4E9", "#0072B2"),
        strict=True,
    )
)
_GIB = 1 << 30
_EXAMPLES = ("fixed-gpt2", "changing-gpt2", "streams-gpt2")  # for the README


def _bars(axes: Any, rows: dict[str, dict[str, Any]], label: str) -> None:
    """A group of bars for each workload."""
    names = list(next(iter(rows.values())))
    height = 0.84 / len(names)
    for index, name in enumerate(names):
        values = [np.nan if row[name] is None else row[name] for row in rows.values()]
        places = np.arange(len(rows)) + (index - (len(names) - 1) / 2) * height
        bars = axes.barh(places, values, height, color=_COLOURS[name], label=name)
        axes.bar_label(bars, fmt=label, fontsize=7, padding=2)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)


def _overheads(results: Results, part: str, name: str) -> dict[str, dict[str, Any]]:
    live = "peak_live_bytes" if part == "memory" else "early_live_bytes"
    return {
        workload: {
            allocator: value and 100 * (value / entry[live] - 1)
            for allocator, value in figures(
                entry, replays(entry) if part == "memory" else part, name
            ).items()
        }
        for workload, entry in with_part(results, part)
    }


def _memory(results: Results) -> Figure | None:
    panels = {
        "Peak held": _overheads(results, "memory", "peak_held_bytes"),
        "Smallest cap that completes": _overheads(results, "caps", "cap_bytes"),
    }
    if not (panels := {title: rows for title, rows in panels.items() if rows}):
        return None
    figure = Figure((10, 1.6 + 0.55 * len(results["workloads"])), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, rows) in zip(row, panels.items(), strict=True):
        _bars(axes, rows, "%.1f")
        axes.set(title=title, xlabel="% over peak live bytes")
    return figure


def _over_time(results: Results) -> Figure | None:
    if not (entries := with_part(results, "memory")):
        return None
    columns = min(3, len(entries))
    rows = -(-len(entries) // columns)
    figure = Figure((10, 1 + 2 * rows), layout="constrained")
    for index, (name, entry) in enumerate(entries, 1):
        axes = figure.add_subplot(rows, columns, index)
        steps = np.arange(1, len(entry["live_by_step"]) + 1)
        live = np.divide(entry["live_by_step"], _GIB)
        axes.fill_between(steps, live, step="mid", color="#DDDDDD", label="live")
        for allocator, held in figures(entry, "memory", "held_by_step").items():
            if held:
                colour = _COLOURS[allocator]
                axes.step(steps, np.divide(held, _GIB), where="mid", color=colour, label=allocator)
        axes.set(title=name, ylim=(0, None))
        axes.locator_params(axis="x", integer=True, nbins=6)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("GiB held, and live, at each step's peak", fontsize=10)
    return figure


def _examples(results: Results) -> Figure | None:
    chosen = {name: entry for name, entry in results["workloads"].items() if name in _EXAMPLES}
    return _over_time({"workloads": chosen})


def draw(results: Results, folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    on = results["machine"]
    written = []
    for name, make in (("memory", _memory), ("over-time", _over_time), ("examples", _examples)):
        if figure := make(results):
            figure.suptitle("On simulated GPUs" if on["simulated"] else f"On {on['gpu']}")
            handles, labels = figure.axes[0].get_legend_handles_labels()
            figure.legend(handles, labels, loc="outside lower center", ncols=7, frameon=False)
            written.append(folder / f"{name}.png")
            figure.savefig(written[-1], dpi=100)
    return written
