"""Decides whether a device's memory leaks, spikes, is simply too much, or fits."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from rmm_ext._trace.analysis import attribution, phases
from rmm_ext._trace.analysis.attribution import Attribution, Source, break_down
from rmm_ext._trace.analysis.envelope import length, live
from rmm_ext._trace.analysis.phases import Phase
from rmm_ext._trace.analysis.reread import CallerQuery, LiveQuery, Queries
from rmm_ext._trace.analysis.steps import StackTable, Steps
from rmm_ext._trace.analysis.trend import LEAST_STEPS, Curve, Growth, Totals
from rmm_ext._trace.analysis.usage import Verdict, VerdictKind
from rmm_ext._trace.format.events import Origin, Stretches

_TURNOVER = 20  # allocations for each live block; a single pass makes fewer
_MOST_BLOCKS_OF_A_LINE = 8  # that it keeps when it runs once
_START_UP = Phase.LOADING, Phase.OPTIMIZER  # what these make is made once, and stays


@dataclass(frozen=True)
class Evidence:
    """What the first reading saw. `worst` is at the last failed request, or else at the peak."""

    envelope: Stretches
    envelopes_to_failures: Sequence[Stretches]
    steps: Steps
    first_kept: int  # earlier allocations were dropped
    worst_bytes: int
    worst: Attribution
    has_stacks: bool
    has_blocks: bool  # False if the trace has only samples of the totals
    has_repeated: bool  # by its stacks
    is_whole_job: bool


class Diagnosis:
    """Has `queries` for a second reading, and then gives its `verdicts`."""

    def __init__(self, evidence: Evidence, origins: Sequence[Origin], stacks: StackTable) -> None:
        self._evidence, self._origins, self._stacks = evidence, origins, stacks
        self._failed = bool(evidence.envelopes_to_failures)
        self._kept = evidence.envelope[evidence.envelope["start"] >= evidence.first_kept]
        # The steps, if there are enough to compare; else the allocations.
        self._has_steps = len(evidence.steps.levels) > 1
        self._may_repeat = not evidence.steps.count and (
            evidence.has_repeated or not evidence.has_stacks
        )
        levels = evidence.steps.levels if self._has_steps else self._kept
        self._curve = Curve(levels, counts_steps=self._has_steps) if len(levels) else None

        self._growth, self._growth_failed = self._find_growth()
        self._is_steady = self._growth is not None
        if self._curve and not self._growth:
            self._growth = self._curve.unsettled_rise()
        self._usual, self._is_level = self._find_usual_peak()

        self._at_usual = [LiveQuery(self._usual.allocation, after=True)] if self._usual else []
        self._during_growth: list[LiveQuery] = []
        self._callers: list[CallerQuery] = []
        if self._growth and evidence.has_stacks:
            self._query_growth(self._growth)
        live_queries = self._during_growth + self._at_usual if len(origins) > 1 else []
        self.queries = Queries(evidence.first_kept, live_queries, self._callers)

    def verdicts(self) -> tuple[Verdict, ...]:
        grown = self._grown()
        leak = self._leak(grown)
        spike = self._spike() if leak or self._is_level else None
        if leak and spike and leak.bytes < spike.bytes / 2:
            return spike, leak
        return (leak or spike or self._plain_verdict(grown),)

    def _find_growth(self) -> tuple[Growth | None, bool]:
        last = self._growth_until(self._evidence.envelope, failed=False)
        for envelope in self._evidence.envelopes_to_failures:
            # A job may run out and start again, as in a search for the largest batch.
            went_on = last and last.amplitude and last.middle.allocation > length(envelope)
            growth = self._growth_until(envelope, failed=True)
            if growth and (growth.steps or not went_on):
                return growth, True
        return last, False

    def _growth_until(self, envelope: Stretches, *, failed: bool) -> Growth | None:
        """Growth from step to step, or else in what follows the steps, such as an evaluation."""
        if not len(envelope):
            return None
        steps, since = self._evidence.steps.before(length(envelope)), 0
        if len(steps) > 1 and not self._evidence.first_kept:
            if growth := Curve(steps, counts_steps=True).lasting_growth(failed=failed):
                return growth
            before, since = steps["low"]["allocation"][-2:].tolist()
            if length(envelope) - since <= since - before:  # only the next step has begun
                return None
        curve = Curve(envelope, counts_steps=False)
        growth = curve.lasting_growth(since=since, failed=failed)
        return growth or curve.before_release().lasting_growth(since=since, failed=failed)

    def _find_usual_peak(self) -> tuple[Totals | None, bool]:
        """Also whether it comes from a level run, and so holds even if nothing leaks."""
        evidence, growth = self._evidence, self._growth
        if growth and growth.steps and growth.explains(evidence.worst_bytes):
            return None, False
        curve = self._curve if self._has_steps or self._may_repeat else None
        if curve and (usual := curve.usual_peak(evidence.worst_bytes, failed=self._failed)):
            return usual, True
        if growth and not growth.explains(evidence.worst_bytes):
            is_kept = growth.usual.allocation >= evidence.first_kept
            return growth.usual if is_kept else None, False
        return None, False

    def _query_growth(self, growth: Growth) -> None:
        if growth.start.allocation >= self._evidence.first_kept:
            points = growth.start, growth.middle, growth.end
            self._during_growth = [LiveQuery(p.allocation, bool(growth.steps)) for p in points]
            self._callers = [CallerQuery(growth.start.allocation, self._stacks.callers)]
        elif len(kept := self._kept):
            # --keep dropped the events of the growth, so find its blocks by their times.
            early = kept["low"][kept["start"] <= (kept["start"][0] + kept["end"][-1]) // 2]
            at = max(int(early["allocation"][live(early).argmin()]), growth.end.allocation)
            last_times = growth.end.time, np.iinfo(np.int64).max
            self._during_growth = [
                LiveQuery(at, made_between=(growth.start.time, last)) for last in last_times
            ]

    def _grown(self) -> Attribution:
        found = [query.found for query in self._during_growth]
        if self._callers:
            return attribution.increase(found[0], found[-1])
        # Blame the old blocks, unless one block is reallocated ever larger.
        half = self._growth.bytes / 2 if self._growth else 0
        return next((blocks for blocks in found if _total(blocks) >= half), {})

    def _grown_twice(self, grown: Attribution) -> Attribution:
        """The stacks that grew in both halves, unless most of the growth is others'."""
        if not self._callers:
            return {}
        start, middle, end = (query.found for query in self._during_growth)
        both = attribution.increase(start, middle).keys() & attribution.increase(middle, end).keys()
        lasting = {source: amount for source, amount in grown.items() if source in both}
        return lasting if 2 * _total(lasting) >= _total(grown) else {}

    def _leak(self, grown: Attribution) -> Verdict | None:
        growth = self._growth
        if not growth or not self._is_steady or not self._spans_repeats(growth, grown):
            return None
        return Verdict(
            VerdictKind.LEAK,
            growth.bytes,
            break_down(grown, self._origins),
            self._with_steps(growth),
            self._main_phase(grown),
            failed=self._growth_failed,
        )

    def _with_steps(self, growth: Growth) -> Growth:
        """The steps that --keep dropped are taken to be as long as those that it kept."""
        steps, kept = self._evidence.steps, self._evidence.first_kept
        if not kept or not self._has_steps:
            return growth
        first, last = steps.levels["low"]["allocation"][[0, -1]].tolist()
        allocations = growth.end.allocation - growth.start.allocation
        return replace(growth, steps=allocations * (steps.count - 1) // max(last - first, 1))

    def _spans_repeats(self, growth: Growth, grown: Attribution) -> bool:
        """Whether the growth took several steps or turns of a loop, and is not one pass."""
        if growth.steps or growth.start.allocation < self._evidence.first_kept:
            return True
        if self._failed and not (growth.amplitude or growth.explains(self._evidence.worst_bytes)):
            return False  # it only allocated, and then asked for far more: that was its start-up
        has_turnover = self._evidence.has_blocks and _has_high_turnover(growth)
        if not _total(grown):  # no stack to go by
            return has_turnover or LEAST_STEPS * growth.amplitude >= growth.bytes
        if not (lasting := self._grown_twice(grown)):
            return False
        [callers] = self._callers
        top = max(lasting, key=lambda source: lasting[source].bytes)
        phase = self._phase(top)
        if phase in _START_UP:  # a leak only if the model was used in between
            used = set(self._stacks.callers[self._stacks.phases == Phase.FORWARD].tolist())
            return sum(callers.entries[caller] for caller in used) >= LEAST_STEPS - 1
        if callers.entries[int(self._stacks.callers[top.origin])] >= LEAST_STEPS - 1:
            return True
        if phase is Phase.FORWARD:
            return any(self._took_many_calls(source, lasting, growth) for source in lasting)
        # One line in a loop. If it only allocates blocks of many sizes, it may be loading weights.
        return phase is not Phase.BACKWARD and (has_turnover or len(callers.sizes) == 1)

    def _took_many_calls(self, source: Source, grown: Attribution, growth: Growth) -> bool:
        origin, most = self._origins[source.origin], _MOST_BLOCKS_OF_A_LINE
        if phases.is_in_layer_loop(origin):
            most = max(most, growth.start.blocks)  # each layer has a block of weights
        return grown[source].blocks > most and not phases.may_loop_in_model(origin)

    def _spike(self) -> Verdict | None:
        if not self._usual:
            return None
        worst = self._evidence.worst
        above = {  # a long batch has larger blocks, and not more of them
            source: more._replace(blocks=worst[source].blocks)
            for source, more in attribution.increase(self._at_usual[0].found, worst).items()
        }
        if self._main_phase(above) is Phase.OPTIMIZER:  # its state, after accumulated passes
            return None
        return Verdict(
            VerdictKind.SPIKE,
            self._evidence.worst_bytes - self._usual.bytes,
            break_down(above, self._origins),
            usual_bytes=self._usual.bytes,
            failed=self._failed,
        )

    def _plain_verdict(self, grown: Attribution) -> Verdict:
        evidence = self._evidence
        holders = break_down(evidence.worst, self._origins)
        verdict = Verdict(VerdictKind.FITS, evidence.worst_bytes, holders, failed=self._failed)
        if self._is_suspect(grown):
            verdict = replace(verdict, growth=self._growth, phase=self._main_phase(grown))
        if self._failed:
            return replace(verdict, kind=VerdictKind.TOO_LARGE)
        if verdict.growth:
            lines = break_down(grown, self._origins)
            return replace(verdict, kind=VerdictKind.UNKNOWN, holders=lines)
        is_settled = self._has_steps or (self._may_repeat and not self._growth)
        if is_settled and self._curve:
            return replace(verdict, is_settled=True, ended_growth=self._ended_growth(self._curve))
        if evidence.is_whole_job and not evidence.steps.count:
            return verdict
        return replace(verdict, kind=VerdictKind.UNKNOWN)

    def _is_suspect(self, grown: Attribution) -> bool:
        """Whether a rise that is not shown to be a leak could still be one."""
        if not (growth := self._growth):
            return False
        evidence = self._evidence
        if self._has_steps and not growth.steps:  # after the steps, it must outgrow them
            return growth.end.bytes > int(live(evidence.steps.levels["high"]).max())
        if self._has_steps:
            has_few_repeats = evidence.steps.count < LEAST_STEPS
        elif evidence.steps.count:
            return False  # a single step, which is unknown whatever it did
        else:
            has_few_repeats = not evidence.is_whole_job
        if self._is_steady or has_few_repeats:
            return True
        return bool(self._grown_twice(grown)) if _total(grown) else growth.middle != growth.start

    def _ended_growth(self, curve: Curve) -> Growth | None:
        growth = curve.ended_growth()
        return growth if growth and (growth.steps or _has_high_turnover(growth)) else None

    def _phase(self, source: Source) -> Phase:
        return Phase(self._stacks.phases[source.origin]) if source.is_torch else Phase.OTHER

    def _main_phase(self, found: Attribution) -> Phase:
        totals: Counter[Phase] = Counter({Phase.UNKNOWN: 0})
        for source, amount in found.items():
            totals[self._phase(source)] += round(amount.bytes)
        return totals.most_common(1)[0][0]


def _has_high_turnover(growth: Growth) -> bool:
    return growth.end.allocation - growth.start.allocation > _TURNOVER * growth.end.blocks


def _total(found: Attribution) -> float:
    return sum(amount.bytes for amount in found.values())
