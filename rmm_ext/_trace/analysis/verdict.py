"""Decides whether a device's memory leaks, spikes, is simply too much, or fits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rmm_ext._base.sites import package_of
from rmm_ext._trace.analysis import attribution, trend
from rmm_ext._trace.analysis.attribution import Amount, Attribution, Source, break_down
from rmm_ext._trace.analysis.envelope import length, live
from rmm_ext._trace.analysis.reread import CallerQuery, LiveQuery, Queries
from rmm_ext._trace.analysis.usage import Verdict, VerdictKind
from rmm_ext._trace.format.events import Origin, Stretches

# A call of one of these is a pass through a model's layers, in which memory rises as in a leak.
_FORWARD = ("forward", "_call_impl")
_OTHER_PASSES = ("__init__", "_apply", "from_pretrained", "load", "backward", "grad", "step")
_MODEL_LIBRARIES = ("torch", "transformers")
_TURNOVER = 20  # allocations for each live block; a single pass makes fewer
_MOST_LAYERS = 10_000


@dataclass(frozen=True)
class Evidence:
    """What the first reading saw. `worst` is at the last failed request, or else at the peak."""

    envelope: Stretches
    envelopes_to_failures: Sequence[Stretches]
    first_kept: int  # earlier allocations were dropped
    worst_bytes: int
    worst: Attribution
    has_stacks: bool
    has_blocks: bool  # False if the trace has only samples of the totals


class Diagnosis:
    """Has `queries` for a second reading, and then gives its `verdicts`."""

    def __init__(self, evidence: Evidence, origins: Sequence[Origin]) -> None:
        self._evidence, self._origins = evidence, origins
        self._failed = bool(evidence.envelopes_to_failures)
        self._growth, self._growth_failed = self._find_growth()
        kept = evidence.envelope[evidence.envelope["start"] >= evidence.first_kept]
        self._usual = trend.usual_peak(kept, evidence.worst_bytes, failed=self._failed)
        self._is_level = self._usual is not None
        if (growth := self._growth) and not growth.explains(evidence.worst_bytes):
            if self._failed and not growth.amplitude:
                self._growth = None  # the job ran out during start-up, before its first step
            elif growth.amplitude and growth.usual.allocation >= evidence.first_kept:
                self._usual = self._usual or growth.usual

        self._at_usual = [LiveQuery(self._usual.allocation, after=True)] if self._usual else []
        self._during_growth: list[LiveQuery] = []
        self._caller_queries: list[CallerQuery] = []
        if self._growth and evidence.has_stacks:
            self._query_growth(self._growth, kept)
        live_queries = (
            self._during_growth + self._at_usual if evidence.has_stacks or len(origins) > 1 else []
        )
        self.queries = Queries(evidence.first_kept, live_queries, self._caller_queries)

    def verdicts(self) -> tuple[Verdict, ...]:
        leak = self._leak()
        spike = self._spike() if leak or self._is_level else None
        if leak and spike and leak.bytes < spike.bytes / 2:
            return spike, leak
        if verdict := leak or spike:
            return (verdict,)
        kind = VerdictKind.TOO_LARGE if self._failed else VerdictKind.FITS
        holders = break_down(self._evidence.worst, self._origins)
        suspected = self._growth.bytes if self._growth and not self._evidence.has_stacks else 0
        size = self._evidence.worst_bytes
        verdict = Verdict(kind, size, holders, failed=self._failed, possible_leak_bytes=suspected)
        return (replace(verdict, ended_growth=self._ended_growth()),)

    def _ended_growth(self) -> trend.Growth | None:
        if self._failed or self._growth or not self._evidence.has_blocks:
            return None
        growth = trend.find_ended_growth(self._evidence.envelope)
        return growth if growth and _has_high_turnover(growth) else None

    def _find_growth(self) -> tuple[trend.Growth | None, bool]:
        last = trend.find_growth(self._evidence.envelope, failed=False)
        for envelope in self._evidence.envelopes_to_failures:
            # A job may run out and start again, as in a search for the largest batch.
            went_on = last and last.amplitude and last.middle.allocation > length(envelope)
            if (growth := trend.find_growth(envelope, failed=True)) and (
                growth.amplitude or not went_on
            ):
                return growth, True
        return last, False

    def _query_growth(self, growth: trend.Growth, kept: Stretches) -> None:
        if growth.start.allocation >= self._evidence.first_kept:
            self._during_growth = [
                LiveQuery(point.allocation) for point in (growth.start, growth.middle, growth.end)
            ]
            numbers: dict[object, int] = {}
            callers = [numbers.setdefault(_caller(o), len(numbers)) for o in self._origins]
            self._caller_queries = [CallerQuery(growth.start.allocation, np.array(callers))]
        elif len(kept):
            # --keep dropped the events of the growth, so find its blocks by their times.
            early = kept["low"][kept["start"] <= (kept["start"][0] + kept["end"][-1]) // 2]
            at = max(int(early["allocation"][live(early).argmin()]), growth.end.allocation)
            last_times = growth.end.time, np.iinfo(np.int64).max
            self._during_growth = [
                LiveQuery(at, made_between=(growth.start.time, last)) for last in last_times
            ]

    def _leak(self) -> Verdict | None:
        if not (growth := self._growth):
            return None
        found = [query.found for query in self._during_growth]
        if self._caller_queries:
            grown = attribution.increase(found[0], found[-1])
        else:  # blame the old blocks, unless one block is reallocated ever larger
            grown = next((c for c in found if _total(c) >= growth.bytes / 2), {})
        if not self._spans_steps(growth, grown):
            return None
        holders = break_down(grown, self._origins)
        return Verdict(VerdictKind.LEAK, growth.bytes, holders, growth, failed=self._growth_failed)

    def _spans_steps(self, growth: trend.Growth, grown: Attribution) -> bool:
        """Whether the growth lasted for many steps, and is not one pass or the start-up."""
        if not self._evidence.has_blocks:
            return growth.amplitude >= growth.bytes / 8
        added_blocks = growth.end.blocks - growth.start.blocks
        if (
            _has_high_turnover(growth)
            or added_blocks > _MOST_LAYERS
            or growth.start.allocation < self._evidence.first_kept
        ):
            return True
        if not _total(grown):
            return growth.outgrows_steps or growth.amplitude >= growth.bytes / 4
        top = max(grown, key=lambda source: grown[source].bytes)
        # Compiled code has a line for each layer, so one pass repeats none of its stacks.
        if growth.outgrows_steps and grown[top].blocks > 2:
            return self._recurs(top) or self._pass_of(top) not in _OTHER_PASSES

        start, middle, end = (query.found for query in self._during_growth)
        lasting = (
            attribution.increase(start, middle).keys() & attribution.increase(middle, end).keys()
        )
        if _total({source: grown[source] for source in lasting}) < _total(grown) / 2:
            return False
        top = max(lasting, key=lambda source: grown[source].bytes)
        if self._recurs(top):
            return True
        if (function := self._pass_of(top)) is None:
            return not self._origins[top.origin].node
        # One pass repeats a stack at most once a layer, and each layer has a block of weights.
        weights = growth.start.blocks + sum(
            -start.get(source, Amount()).blocks
            if self._pass_of(source) in _FORWARD
            else more.blocks
            for source, more in grown.items()
        )
        return function in _FORWARD and grown[top].blocks > max(weights, 4)

    def _recurs(self, source: Source) -> bool:
        [query] = self._caller_queries
        return query.entries[int(query.caller_ids[source.origin])] >= 3

    def _pass_of(self, source: Source) -> str | None:
        origin = self._origins[source.origin]
        inside = _outermost_pass(origin)
        return None if inside is None else origin.frames[inside].function

    def _spike(self) -> Verdict | None:
        if not self._usual:
            return None
        worst = self._evidence.worst
        above = {  # a long batch has larger blocks, and not more of them
            source: more._replace(blocks=worst[source].blocks)
            for source, more in attribution.increase(self._at_usual[0].found, worst).items()
        }
        return Verdict(
            VerdictKind.SPIKE,
            self._evidence.worst_bytes - self._usual.bytes,
            break_down(above, self._origins),
            usual_bytes=self._usual.bytes,
            failed=self._failed,
        )


def _has_high_turnover(growth: trend.Growth) -> bool:
    return growth.end.allocation - growth.start.allocation > _TURNOVER * growth.end.blocks


def _total(found: Attribution) -> float:
    return sum(amount.bytes for amount in found.values())


def _outermost_pass(origin: Origin) -> int | None:
    """The index of the outermost frame that is a pass through a model."""
    in_optimizer = any("/torch/optim/" in frame.file for frame in origin.frames)
    passes = (
        depth
        for depth, frame in enumerate(origin.frames)
        if frame.function in _FORWARD
        or (frame.function == "step" and in_optimizer)
        or (frame.function in _OTHER_PASSES and package_of(frame.file) in _MODEL_LIBRARIES)
    )
    return max(passes, default=None)


def _caller(origin: Origin) -> object:
    """A key that is equal for all allocations of one call of a model, or one backward pass."""
    if origin.node:
        return "backward"
    inside = _outermost_pass(origin)
    return origin.frames if inside is None else origin.frames[inside + 1 :]
