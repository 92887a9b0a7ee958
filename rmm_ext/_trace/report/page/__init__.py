"""Renders a summary as one HTML page that needs no network and stays under 5 MB."""

import base64
import functools
import gzip
import re
from collections.abc import Sequence
from importlib import resources
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from rmm_ext._base.sizes import format_bytes
from rmm_ext._trace.analysis.timeline import POINTS_PER_INTERVAL, thin
from rmm_ext._trace.analysis.usage import VerdictKind
from rmm_ext._trace.report import wording
from rmm_ext._trace.report.page import flame
from rmm_ext._trace.report.row import Row, time_unit
from rmm_ext._trace.report.summary import Summary

# Together these bound the page's size, whatever the job's.
MAX_ROWS = 1024
MAX_CHARTS = 32
MAX_POINTS = 32_000
MAX_FINDINGS = 12
MAX_VERDICTS = 8
MAX_FLAME_BYTES = 900_000

_UNITS = {"B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}


def render(summary: Summary) -> str:
    rows = _most_important(summary.rows, MAX_ROWS)
    charted = _most_important(summary.rows, MAX_CHARTS)
    charted.sort(key=lambda row: not (row.usage.failures or _has_problem(row) or row.is_outlier))
    statements, rest = wording.most_important(summary.rows, MAX_VERDICTS)
    files = resources.files(__name__)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["size"] = format_bytes
    environment.filters["when"] = lambda time, row: row.when(time)
    environment.filters["brief"] = flame.brief
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.from_string(files.joinpath("page.html").read_text("utf-8")).render(
        summary=summary,
        rows=rows,
        charted=charted,
        statements=statements,
        other_verdicts=rest,
        wording=wording,
        flame=functools.partial(flame.draw, budget=MAX_FLAME_BYTES // (3 * len(charted) or 1)),
        max_findings=MAX_FINDINGS,
        data=chart_data(rows, charted),
        style=files.joinpath("page.css").read_text("utf-8"),
        script=files.joinpath("page.js").read_text("utf-8"),
        # Plotly alone is nearly 5 MB as text; the page unpacks it.
        plotly=base64.b64encode(gzip.compress(get_plotlyjs().encode(), 6, mtime=0)).decode(),
    )


def chart_data(rows: Sequence[Row], charted: Sequence[Row]) -> dict[str, Any]:
    """Labels are cut down to plain characters, since Plotly reads markup in them."""
    top = max((max(r.usage.peak_held_bytes, r.usage.peak.live_bytes) for r in rows), default=0)
    unit = [name for name, size in _UNITS.items() if size <= max(top, 1)][-1]

    ends = [r.seconds(int(r.usage.timeline["time"][-1])) for r in charted if r.usage.is_timed]
    clock = time_unit(max(ends, default=0))

    def scaled(amount: int) -> float:
        return float(f"{amount / _UNITS[unit]:.5g}")

    def timeline(row: Row) -> dict[str, Any]:
        tick, tick_seconds = clock if row.usage.is_timed else ("events", 1e-6)

        def seconds(time: int) -> float:
            return round(row.seconds(time) / tick_seconds, 6)

        usage = row.usage
        alike = [other for other in row.trace.usages if other.is_timed == usage.is_timed]
        points = thin(usage.timeline, MAX_POINTS // POINTS_PER_INTERVAL // len(charted))
        return {
            "tick": tick,
            "time": [seconds(time) for time in points["time"].tolist()],
            **{k: [scaled(n) for n in points[k].tolist()] for k in ("torch", "other", "held")},
            "until": seconds(max(int(u.timeline["time"][-1]) for u in alike)),
            "peak": [seconds(usage.peak.time), scaled(usage.peak.live_bytes)],
            "leaks": [
                [
                    [seconds(label.time), scaled(label.bytes)]
                    for label in (v.growth.start, v.growth.end)
                ]
                for v in usage.verdicts
                if v.growth and v.kind is VerdictKind.LEAK
            ],
            "keptFrom": usage.kept_from and seconds(usage.kept_from),
            "failures": [seconds(time) for time in usage.failure_times],
        }

    return {
        "unit": unit,
        "top": scaled(top),
        "ranks": {
            "name": [_plain(row.name) for row in rows],
            "gpu": [f"GPU {_plain(row.gpu)}" for row in rows],
            "torch": [scaled(row.usage.peak.torch_bytes) for row in rows],
            "other": [scaled(row.usage.peak.other_bytes) for row in rows],
            "held": [scaled(row.usage.peak_held_bytes) for row in rows],
            "marks": [[label for label in row.marks if label != "cut short"] for row in rows],
        },
        "timelines": [timeline(row) for row in charted],
    }


def _plain(name: str) -> str:
    return re.sub(r"[^\w .:()-]", "", name)


def _has_problem(row: Row) -> bool:
    return any(verdict.kind.is_problem for verdict in row.usage.verdicts)


def _most_important(rows: Sequence[Row], limit: int) -> list[Row]:
    """At most `limit` rows, in their order: those with something wrong, then the largest."""

    def interest(index: int) -> tuple[int, ...]:
        row = rows[index]
        faults = row.usage.failures > 0, _has_problem(row), row.is_outlier, row.is_stray
        return *faults, row.usage.peak.live_bytes

    chosen = sorted(range(len(rows)), key=interest, reverse=True)[:limit]
    return [rows[index] for index in sorted(chosen)]
