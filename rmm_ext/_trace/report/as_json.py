"""A summary as plain data, for programs. docs/cli.md lists the keys."""

import re
from typing import Any

from rmm_ext._trace.analysis.usage import Verdict
from rmm_ext._trace.report import wording
from rmm_ext._trace.report.row import Row
from rmm_ext._trace.report.summary import Summary


def describe(summary: Summary) -> dict[str, Any]:
    return {
        "processes": [_process(row) for row in summary.rows],
        "findings": [{"mark": found.mark, "text": found.text} for found in summary.findings],
        "runs": summary.comparison.totals if summary.comparison else [],
    }


def _process(row: Row) -> dict[str, Any]:
    process, usage = row.trace.process, row.usage
    return {
        "name": row.name,
        "file": str(row.trace.path),
        "pid": process.pid,
        "rank": process.rank,
        "host": process.host,
        "gpu": int(row.gpu) if re.fullmatch("[0-9]{1,3}", row.gpu) else row.gpu,
        "device": usage.device,
        "verdict": usage.verdicts[0].kind,
        "peak_live_bytes": usage.peak.live_bytes,
        "peak_torch_bytes": usage.peak.torch_bytes,
        "peak_other_bytes": usage.peak.other_bytes,
        "peak_held_bytes": usage.peak_held_bytes,
        "final_live_bytes": usage.final_live_bytes,
        "capacity_bytes": row.capacity,
        "would_hold_bytes": usage.would_hold_bytes,
        "would_be_live_bytes": usage.would_be_live_bytes,
        "allocations": row.allocations,
        "steps": usage.steps.count if usage.steps.is_count_exact else None,
        "failed_requests": usage.failures,
        "kinds": usage.worst.kinds,
        "modules": usage.worst.modules,
        "marks": row.marks,
        "verdicts": [_verdict(row, verdict) for verdict in usage.verdicts],
    }


def _verdict(row: Row, verdict: Verdict) -> dict[str, Any]:
    statement, growth = wording.explain(row, verdict), verdict.growth
    per_step = per_second = None
    if growth and growth.steps and row.usage.steps.is_count_exact:
        per_step = round(growth.bytes / growth.steps)
    if growth and row.usage.is_timed:
        per_second = round(growth.bytes_per_second)
    fields = "file", "line", "function", "bytes", "blocks", "library"
    return {
        "verdict": verdict.kind,
        "bytes": verdict.bytes,
        "growth_bytes_per_step": per_step,
        "growth_bytes_per_second": per_second,
        "text": statement.text,
        "cure": statement.cure,
        "sites": [{name: getattr(site, name) for name in fields} for site in statement.sites],
    }
