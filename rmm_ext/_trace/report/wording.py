"""Puts verdicts into words, for the terminal and the page alike."""

from collections.abc import Sequence
from dataclasses import dataclass

from rmm_ext._base.sites import Site, package_of
from rmm_ext._base.sizes import format_bytes
from rmm_ext._trace.analysis.trend import Growth
from rmm_ext._trace.analysis.usage import Verdict, VerdictKind
from rmm_ext._trace.report.row import Row, duration

_LISTED_CALLERS = 3
_FEW_SAMPLES = 10 / 4096  # of the capacity: fewer bytes than this have under ten samples
_CURES = {
    VerdictKind.LEAK: "Find what keeps these blocks: a list, a cache, a hook, or a result that "
    "still has its graph. Keep .item() or .detach().cpu() instead, and evaluate under "
    "torch.no_grad().",
    VerdictKind.SPIKE: "Limit or split the largest batches, and evaluate under torch.no_grad().",
    VerdictKind.TOO_LARGE: "Use a smaller batch, activation checkpointing, a lower precision or "
    "sharding, and torch.no_grad() wherever no gradient is needed.",
}


@dataclass(frozen=True)
class Statement:
    row: Row
    verdict: Verdict
    text: str
    cure: str

    @property
    def sites(self) -> list[Site]:
        return _notable_sites(self.verdict)


def explain(row: Row, verdict: Verdict) -> Statement:
    size, where = format_bytes(verdict.bytes), _where(verdict)
    if verdict.growth:
        text = _leak(row, verdict, verdict.growth)
    elif verdict.kind is VerdictKind.SPIKE:
        time = row.usage.last_failure.state.time if row.usage.last_failure else row.usage.peak.time
        text = (
            f"at {row.when(time)} it {'failed to get' if verdict.failed else 'took'} {size} more "
            f"than its usual peak of {format_bytes(verdict.usual_bytes)}{where}."
        )
    elif verdict.kind is VerdictKind.TOO_LARGE:
        text = f"it needed at least {size}{_of_capacity(row)}{where}."
        if row.capacity and verdict.bytes < 0.85 * row.capacity:
            text += " That alone would fit: look for other processes, or memory kept for graphs."
    elif verdict.kind is VerdictKind.UNKNOWN:
        text = f"one moment cannot tell whether it grows. It had {size}{_of_capacity(row)}{where}."
    else:
        ended = verdict.ended_growth
        opening = "it" if verdict.possible_leak_bytes or ended else "no lasting growth. It"
        text = f"{opening} peaked at {size}{_room_at_peak(row)}{where}."
        if ended:
            text += (
                f" It rose steadily by at least {format_bytes(ended.bytes)} and then stayed level: "
                "a cache that filled, or a leak in a phase that ended."
            )
        if row.usage.dropped_peak_bytes > 1.1 * verdict.bytes:
            text += f" Before the kept events, it had {format_bytes(row.usage.dropped_peak_bytes)}."
    if verdict.failed and not row.usage.has_history:
        text += " Without more history, a leak or a spike would look the same."
    if verdict.possible_leak_bytes:
        text += (
            f" It rose steadily by {format_bytes(verdict.possible_leak_bytes)}, which may be a "
            "leak: record it on the pool, with stacks, to tell."
        )
    elif verdict.kind.is_problem and not where:
        text += " To see the lines, record it on the pool with `--stacks all`."
    elif verdict.kind in (VerdictKind.LEAK, VerdictKind.SPIKE) and _has_few_samples(row, verdict):
        text += " So few bytes have few samples: confirm the lines with `--stacks all`."
    return Statement(row, verdict, text, _CURES.get(verdict.kind, ""))


def most_important(rows: Sequence[Row], limit: int) -> tuple[list[Statement], str]:
    """The worst problems and the largest healthy rank, and a sentence about the other verdicts."""
    found = [(row, verdict) for row in rows for verdict in row.usage.verdicts if not row.is_stray]
    found += [(r, v) for r in rows for v in r.usage.verdicts if r.is_stray and v.failed]
    found.sort(key=lambda pair: _severity(pair[0].usage.verdicts[0]))  # stable within a rank
    problems = [pair for pair in found if pair[1].kind.is_problem]
    others = sorted(found[len(problems) :], key=lambda pair: -pair[1].bytes)
    shown = problems[:limit] + others[:1]
    left = len(found) - len(shown)
    rest = f"The table has {left:,} more verdict{'s' * (left > 1)}." if left else ""
    return [explain(*pair) for pair in shown], rest


def short_place(file: str, line: int, function: str) -> str:
    name = file.replace("\\", "/").rpartition("/")[2]
    return f"{name}:{line} in {function}" if file else "(no Python frame)"


def place(site: Site, *, whole_path: bool = False) -> str:
    if site.nodes and not site.file:
        return "(backward pass)"
    return site.place if whole_path else short_place(site.file, site.line, site.function)


def about(site: Site) -> str:
    """What else is known of a site's blocks."""
    blocks = f"{site.blocks:,} block{'s' * (site.blocks != 1)}" if site.blocks else "larger blocks"
    return ", ".join([site.library, blocks, *site.nodes[:2]])


def callers(site: Site) -> str:
    """The user's own frames that lead to a site, since the mistake is often in one of those."""
    own = [frame for frame in site.frames if package_of(frame.file) is None]
    outer = [f for f in dict.fromkeys(own) if f != (site.file, site.line, site.function)]
    return ", from ".join(short_place(*frame) for frame in outer[:_LISTED_CALLERS])


def _severity(verdict: Verdict) -> tuple[bool, int]:
    return not verdict.failed, list(VerdictKind).index(verdict.kind)


def _has_few_samples(row: Row, verdict: Verdict) -> bool:
    return verdict.holders.is_estimate and verdict.bytes < _FEW_SAMPLES * (row.capacity or 0)


def _leak(row: Row, verdict: Verdict, growth: Growth) -> str:
    elapsed = max(growth.end.time - growth.start.time, 1)
    per_second = growth.bytes / elapsed * 1e9
    is_timed = row.usage.is_timed
    rate = _rate(per_second) if is_timed else f"{format_bytes(per_second / 1e3)} in 1,000 events"
    text = (
        f"live memory grows by {rate}{_where(verdict)}. It rose by {format_bytes(growth.bytes)} "
        f"between {row.when(growth.start.time)} and {row.when(growth.end.time)}."
    )
    if verdict.failed:
        return f"{text} Then memory ran out."
    if not row.capacity:
        return text
    on_card = min(growth.top.bytes, growth.top.held or growth.top.bytes)  # without what is paused
    seconds = max(row.capacity - on_card, 0) / per_second
    left = duration(seconds, digits=1) if is_timed else f"{seconds * 1e6:,.0f} events"
    return f"{text} At this rate, its {format_bytes(row.capacity)} will be full within {left}."


def _rate(per_second: float) -> str:
    for unit, seconds in (("a second", 1), ("a minute", 60)):
        if per_second * seconds >= 10 << 20:
            return f"{format_bytes(per_second * seconds)} {unit}"
    return f"{format_bytes(per_second * 3600)} an hour"


def _notable_sites(verdict: Verdict) -> list[Site]:
    """Drops sampling noise. A line comes before an autograd node unless that holds far more."""
    sites = verdict.holders.sites
    kept = [site for site in sites if site.bytes >= sites[0].bytes / 50]
    return sorted(kept, key=lambda site: -site.bytes * (4 if site.file else 1))


def _where(verdict: Verdict) -> str:
    def share(site: Site) -> str:
        return f"{site.bytes / max(verdict.holders.bytes, verdict.bytes):.0%}"

    sites = _notable_sites(verdict)
    if not (site := next((site for site in sites if site.file or site.nodes), None)):
        return ""
    where = f"at {place(site)}" if site.file else f"in autograd's {site.nodes[0]}"
    nameless = "" if site is sites[0] else f" ({share(sites[0])} has no stack)"
    return f", {share(site)} of it {where}{nameless}"


def _room_at_peak(row: Row) -> str:
    peak = row.usage.peak
    if row.capacity and peak.live_bytes > row.capacity:
        elsewhere = peak.live_bytes - min(peak.held_bytes, row.capacity)
        return f" ({format_bytes(elsewhere)} of it paused or on the host)"
    return _of_capacity(row)


def _of_capacity(row: Row) -> str:
    return f" (of {format_bytes(row.capacity)})" if row.capacity else ""
