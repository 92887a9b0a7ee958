"""Puts verdicts into words, for the terminal and the page alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from rmm_ext._base.sites import Site, package_of
from rmm_ext._base.sizes import format_bytes
from rmm_ext._trace.analysis.phases import Phase
from rmm_ext._trace.analysis.steps import Steps
from rmm_ext._trace.analysis.trend import Growth
from rmm_ext._trace.analysis.usage import MemoryState, Verdict, VerdictKind
from rmm_ext._trace.report.row import Row, duration

_LISTED_CALLERS = 3
_NOTABLE_SHARE = 0.1
_FEW_SAMPLES = 10 / 4096  # of the capacity: fewer bytes than this have under ten samples
_LEAK_CURES = {
    Phase.LOADING: "A model is loaded again and again. Load it once, or delete the old one.",
    Phase.OPTIMIZER: "An optimizer keeps making new state. Create it once, and reuse it.",
    Phase.FORWARD: "Find what keeps these blocks: a list, a cache, a hook, or a result that "
    "still has its graph. Keep .item() or .detach().cpu() instead, and evaluate under "
    "torch.no_grad().",
}
_CURES = {
    VerdictKind.LEAK: "Find what keeps these blocks: a list, a cache or a hook. In the job, "
    "rmm_ext.explain(holders=True) names the variable.",
    VerdictKind.SPIKE: "Limit or split the largest batches, and evaluate under torch.no_grad().",
    VerdictKind.TOO_LARGE: "Use a smaller batch, activation checkpointing, a lower precision or "
    "sharding, and torch.no_grad() wherever no gradient is needed.",
}
_CURES_BY_KIND = {
    "parameters": "Store the parameters in a smaller type, or spread them over more GPUs.",
    "gradients": "Shard the gradients with FSDP or ZeRO, or train fewer parameters with LoRA.",
    "optimizer": "Shard the optimizer's state with FSDP or ZeRO, use an optimizer that keeps less, "
    "or train fewer parameters with LoRA.",
    "activations": "Use a smaller batch, shorter inputs or activation checkpointing, and "
    "torch.no_grad() wherever no gradient is needed.",
}
_MORE_STEPS = "Record several steps to see whether it grows."
# What a rise that is not known to repeat means, by the phase that made it.
_RISES = {
    Phase.LOADING: "while a model was built or loaded",
    Phase.FORWARD: "inside the model, in one long call or in calls whose results are kept",
    Phase.BACKWARD: "in a backward pass",
    Phase.OPTIMIZER: "while an optimizer made its state",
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
    text = _SENTENCES[verdict.kind](row, verdict)
    if verdict.failed and not row.usage.has_history:
        text += " Without more history, a leak or a spike would look the same."
    if (verdict.kind.is_problem or verdict.growth) and not _where(verdict):
        text += " To see the lines, record it on the pool with `--stacks all`."
    elif verdict.kind in (VerdictKind.LEAK, VerdictKind.SPIKE) and _has_few_samples(row, verdict):
        text += " So few bytes have few samples: confirm the lines with `--stacks all`."
    cure = _CURES.get(verdict.kind, "")
    if verdict.kind is VerdictKind.LEAK:
        cure = _LEAK_CURES.get(verdict.phase, cure)
    if verdict.kind is VerdictKind.TOO_LARGE and (kinds := row.usage.worst.kinds):
        cure = _CURES_BY_KIND.get(_kind_to_shrink(kinds, verdict.bytes), cure)
    return Statement(row, verdict, text, cure)


def _kind_to_shrink(kinds: Mapping[str, int], needed_bytes: int) -> str:
    """Activations are the easiest to shrink, so they come first if there are enough of them."""
    if kinds["activations"] >= _NOTABLE_SHARE * needed_bytes:
        return "activations"
    return "optimizer" if kinds["optimizer"] else max(kinds, key=lambda kind: kinds[kind])


def makeup(state: MemoryState) -> list[str]:
    """Sentences on the kinds and the modules of what was live."""
    names = {"optimizer": "optimizer state"}
    parts = {
        "By kind": [(names.get(kind, kind), size) for kind, size in state.kinds.items() if size],
        "Activations by module": list(state.modules.items()),
    }
    return [
        f"{title}: {', '.join(f'{name} {format_bytes(size)}' for name, size in sizes)}."
        for title, sizes in parts.items()
        if sizes
    ]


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


def _spike(row: Row, verdict: Verdict) -> str:
    return (
        f"at {row.when(row.usage.worst.time)} it {'failed to get' if verdict.failed else 'took'} "
        f"{format_bytes(verdict.bytes)} more than its usual peak of "
        f"{format_bytes(verdict.usual_bytes)}{_where(verdict)}."
    )


def _too_large(row: Row, verdict: Verdict) -> str:
    text = f"it needed at least {format_bytes(verdict.bytes)}{_of_capacity(row)}{_where(verdict)}."
    if verdict.growth and verdict.growth.steps:
        text += f" Before that, {_rise(row, verdict, verdict.growth)}, which may be a leak."
    if row.capacity and verdict.bytes < 0.85 * row.capacity:
        text += " That alone would fit: look for other processes, or memory kept for graphs."
    return text


def _fits(row: Row, verdict: Verdict) -> str:
    ended, steps = verdict.ended_growth, row.usage.steps
    opening = "it"
    if verdict.is_settled and not ended:
        opening = f"no lasting growth{f' in {_counted(steps)}' * (steps.count > 1)}. It"
    text = f"{opening} peaked at {format_bytes(verdict.bytes)}{_room_at_peak(row)}"
    text += f"{_where(verdict)}."
    if ended:
        text += (
            f" It rose steadily by at least {format_bytes(ended.bytes)} and then stayed level: "
            "a cache that filled, or a leak in a phase that ended."
        )
    if row.usage.dropped_peak_bytes > 1.1 * verdict.bytes:
        text += f" Before the kept events, it had {format_bytes(row.usage.dropped_peak_bytes)}."
    return text


def _unknown(row: Row, verdict: Verdict) -> str:
    size, steps = format_bytes(verdict.bytes) + _room_at_peak(row), row.usage.steps
    if not row.usage.has_history:
        return f"one moment cannot tell whether it grows. It had {size}{_where(verdict)}."
    if growth := verdict.growth:
        doubt = _MORE_STEPS
        if growth.steps or verdict.phase not in _RISES:
            doubt = "That may be a leak or a warm-up: record a longer run to tell."
        return f"{_rise(row, verdict, growth)}{_where(verdict)}. It peaked at {size}. {doubt}"
    seen = f"only {_counted(steps)}" if steps.count else "nothing that repeats"
    return f"the recording shows {seen}. It peaked at {size}{_where(verdict)}. {_MORE_STEPS}"


def _rise(row: Row, verdict: Verdict, growth: Growth) -> str:
    text, steps = f"live memory rose by {format_bytes(growth.bytes)}", row.usage.steps
    if growth.steps:
        each = f" ({_per_step(growth, steps)})" * (growth.steps > 1 and steps.is_count_exact)
        return f"{text}{each} in a recording of {_counted(steps)}"
    when = f"between {row.when(growth.start.time)} and {row.when(growth.end.time)}"
    return f"{text} {_RISES.get(verdict.phase, when)}"


def _counted(steps: Steps) -> str:
    plural = "es" if steps.unit.endswith("s") else "s"
    return f"{steps.count:,} {steps.unit}{plural * (steps.count != 1)}"


def _per_step(growth: Growth, steps: Steps) -> str:
    unit = steps.unit.removeprefix("optimizer ")
    return f"{format_bytes(growth.bytes / growth.steps)} a {unit}"


def _leak(row: Row, verdict: Verdict) -> str:
    growth, steps, is_timed = verdict.growth, row.usage.steps, row.usage.is_timed
    assert growth
    per_second = growth.bytes_per_second
    rate = _rate(per_second) if is_timed else f"{format_bytes(per_second / 1e3)} in 1,000 events"
    is_by_step = growth.steps and steps.is_count_exact
    if is_by_step:
        rate = _per_step(growth, steps) + f" ({rate})" * is_timed
    text = (
        f"live memory grows by {rate}{_where(verdict)}. It rose by {format_bytes(growth.bytes)} "
        f"between {row.when(growth.start.time)} and {row.when(growth.end.time)}."
    )
    if verdict.failed:
        return f"{text} Then memory ran out."
    if not row.capacity:
        return text
    on_card = min(growth.top.bytes, growth.top.held or growth.top.bytes)  # without what is paused
    room = max(row.capacity - on_card, 0)
    seconds = room / per_second
    left = duration(seconds, digits=1) if is_timed else f"{seconds * 1e6:,.0f} events"
    if is_by_step:
        more = replace(steps, count=room * growth.steps // growth.bytes + 1)
        left = _counted(more) + f" ({left})" * is_timed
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
        return f"{site.bytes / max(verdict.holders.bytes, whole):.0%}"

    is_of_growth = verdict.growth and verdict.kind is VerdictKind.UNKNOWN
    whole = verdict.growth.bytes if verdict.growth and is_of_growth else verdict.bytes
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


_SENTENCES = {
    VerdictKind.LEAK: _leak,
    VerdictKind.SPIKE: _spike,
    VerdictKind.TOO_LARGE: _too_large,
    VerdictKind.FITS: _fits,
    VerdictKind.UNKNOWN: _unknown,
}
