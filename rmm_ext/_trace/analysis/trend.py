"""Finds lasting growth and spikes in an envelope, which counts either steps or allocations.

The *baseline* at a point is the least that is live from there on: what is never given back.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rmm_ext._trace.analysis.envelope import Numbers, length, live
from rmm_ext._trace.format.events import Stretches

LEAST_STEPS = 4  # the first sets the level, and a leak must raise it in three more

_LEAST_BYTES = 1 << 20  # smaller growth is harmless, as when a job keeps each step's loss
_LEAST_SHARE = 0.001  # of the peak
_BATCH_SHARE = 0.1  # of the peak: how far a larger batch may lift the level between steps
_PARTS = 4  # a leak rises in each of them
_FAR = 2.5  # what "far more" means, of two rises or two lengths
_SPIKE = 1.5  # times the usual peak; batches of changing shapes stay below
_FAILED_SPIKE = 1.1  # lower, since a failed request cuts the spike short


class Totals(NamedTuple):
    allocation: int
    time: int
    torch: int
    other: int
    held: int
    blocks: int

    @property
    def bytes(self) -> int:
        return self.torch + self.other


@dataclass(frozen=True)
class Growth:
    """A rise of the baseline."""

    start: Totals
    middle: Totals
    end: Totals
    top: Totals  # the peak of its last part
    usual: Totals  # the median of the peaks of its last three parts
    amplitude: int  # the least that live bytes fall back within a part
    steps: int  # from start to end; 0 if it was found among allocations

    @property
    def bytes(self) -> int:
        return self.end.bytes - self.start.bytes

    @property
    def bytes_per_second(self) -> float:
        return self.bytes / max(self.end.time - self.start.time, 1) * 1e9

    def explains(self, demand: int) -> bool:
        return demand < _SPIKE * (self.usual.bytes + self.bytes)


class Curve:
    def __init__(self, envelope: Stretches, *, counts_steps: bool) -> None:
        self._envelope, self._counts_steps = envelope, counts_steps
        self._length = length(envelope)
        self._lows, self._highs = live(envelope["low"]), live(envelope["high"])
        self._baseline = np.minimum.accumulate(self._lows[::-1])[::-1]

    def lasting_growth(self, *, since: int = 0, failed: bool = False) -> Growth | None:
        """The longest steady growth that begins after `since` and lasts to the end."""
        for cuts in self._windows(since):
            if not self._is_steady(cuts) or not (growth := self._growth(cuts, failed=failed)):
                continue
            if not self._has_been_as_high(cuts, growth):
                return growth
            if not failed:  # a shorter window would mistake a record-size batch for growth
                break
        return None

    def before_release(self) -> "Curve":
        """Up to the highest level, if the job freed most of that just before it ended."""
        highest = _last_lowest(-self._lows)
        rest = self._length - self._envelope["end"][highest]
        if self._lows[highest] > _SPIKE * self._baseline[highest] and 8 * rest <= self._length:
            return Curve(self._envelope[: highest + 1], counts_steps=self._counts_steps)
        return self

    def ended_growth(self) -> Growth | None:
        """Steady growth that took half of the run and then stopped, as when a cache is full."""
        starts, lengths = self._plateaus(0, self._least_rise(0))
        until = int(starts[lengths.argmax()]) + 1
        if 2 * self._envelope["end"][until - 1] < self._length:
            return None
        return Curve(self._envelope[:until], counts_steps=self._counts_steps).lasting_growth()

    def unsettled_rise(self) -> Growth | None:
        """The rise across the longest plateaus of the baseline, unless one is far the longest."""
        starts, lengths = self._plateaus(0, self._least_rise(0))
        alike = starts[2 * lengths > lengths.max()]
        if len(alike) < 2:
            return None
        return self._growth(alike[np.linspace(0, len(alike) - 1, _PARTS + 1).astype(int)])

    def usual_peak(self, demand: int, *, failed: bool) -> Totals | None:
        """The peak of an ordinary step, if the job has steps and `demand` is a spike above it."""
        # The first step lacks the optimizer's state.
        first = int(self._envelope["start"][0]) + self._counts_steps
        for parts in (16, 8, 4, 2) if self._counts_steps else (16, 8):
            starts = self._cuts(first, self._length, parts)[:-1]
            if not np.diff(starts, append=len(self._lows)).all():
                continue
            tops = np.sort(np.maximum.reduceat(self._highs, starts))
            usual = int(tops[(parts - 1) * 3 // 4])
            if demand < max(usual * (_FAILED_SPIKE if failed else _SPIKE), usual + _LEAST_BYTES):
                return None
            if self._counts_steps or self._repeats(starts, usual):
                return Totals(*self._envelope["high"][np.argmax(self._highs == usual)].item())
        return None

    def _repeats(self, starts: Numbers, peak: int) -> bool:
        """Whether live bytes get half-way to the peak and back to one level, twice or more."""
        floors = np.minimum.reduceat(self._lows, starts)
        floor = int(np.median(floors))
        near = (peak - floor) / 4
        heights = np.column_stack([self._lows, self._highs]).ravel() - floor
        is_up = heights[(heights >= 2 * near) | (heights <= near)] > near
        is_level = np.quantile(abs(floors - floor), 3 / 4, method="lower") <= near
        return bool(is_level and (is_up[:-1] & ~is_up[1:]).sum() >= 2)

    def _windows(self, since: int) -> Iterator[Numbers]:
        """Ever shorter ends of the run, each cut into equal parts."""
        window = self._length - since
        while window >= LEAST_STEPS:
            # Allocations may end in the middle of a step, so their last part is left out.
            last = self._length - (1 if self._counts_steps else -(-window // (_PARTS + 1)))
            first = self._length - window
            cuts = self._cuts(first, last, min(_PARTS, last - first))
            if len(cuts) >= LEAST_STEPS and np.diff(cuts).all():
                yield cuts
            window = min(window - 1, -(-window * 3 // 4))

    def _cuts(self, first: int, last: int, parts: int) -> Numbers:
        bounds = first + np.arange(parts + 1) * (last - first) // parts
        return np.searchsorted(self._envelope["end"], bounds, side="right")

    def _least_rise(self, first: int) -> int:
        return int(max(_LEAST_BYTES, _LEAST_SHARE * self._highs[first:].max()))

    def _plateaus(self, first: int, height: int) -> tuple[Numbers, Numbers]:
        """Where the baseline has risen by another `height`, and how long it stays there."""
        below_end = (self._baseline[-1] - self._baseline[first:]) // max(height, 1)
        starts = first + np.flatnonzero(np.diff(below_end, prepend=-1))
        return starts, np.diff(self._envelope["start"][starts], append=self._length)

    def _is_steady(self, cuts: Numbers) -> bool:
        """Warm-up comes in a step or two, and a cache fills ever more slowly and then stops."""
        rises = np.diff(self._baseline[cuts])
        if _FAR * rises.min() < max(rises.mean(), 1):
            return False
        spans = np.diff(self._envelope["start"][cuts])
        if rises[0] > (rises / spans)[1:].max() * spans[0] + self._least_rise(int(cuts[0])):
            return False  # the first part has some of the start-up, which would falsify the rate
        starts, lengths = self._plateaus(int(cuts[0]), int(rises.sum()) // 64)
        is_late = np.append(starts[1:], len(self._lows)) > cuts[-1]
        if lengths[is_late].max() > _FAR * lengths[~is_late].max(initial=1):
            return False
        quarters = self._baseline[self._cuts(self._length // 8, self._length * 7 // 8, 3)]
        early, middle, late = np.diff(quarters).tolist()
        is_slowing = early > middle > late and early > _FAR * late
        return not is_slowing or bool(self._baseline[cuts[-1]] - quarters[-1] > late)

    def _has_been_as_high(self, cuts: Numbers, growth: Growth) -> bool:
        """Whether the level stood this high before and fell again, as it may in each epoch."""
        before, part = self._envelope[: cuts[0]], np.diff(self._envelope["start"][cuts]).min()
        if _PARTS * length(before) < self._length:
            return False
        side = "low" if self._counts_steps else "high"
        is_coarse = before["end"] - before["start"] > part
        levels = np.where(is_coarse, live(before[side]), live(before["low"]))
        is_above = levels > growth.end.bytes - growth.bytes // 2
        edges = np.flatnonzero(np.diff(is_above, prepend=False, append=False))
        return bool((before["end"][edges[1::2] - 1] - before["start"][edges[::2]] >= part).any())

    def _growth(self, cuts: Numbers, *, failed: bool = False) -> Growth | None:
        """None if it is too small to matter, or if larger batches would explain it."""
        lows, highs, first = self._lows, self._highs, int(cuts[0])
        # A step's end is where it is. Among allocations, take the lowest point that follows.
        places = [at + int(lows[at:].argmin()) for at in cuts[[0, len(cuts) // 2, -1]].tolist()]
        start, middle, end = (Totals(*self._envelope["low"][at].item()) for at in places)
        rise, tops = end.bytes - start.bytes, np.maximum.reduceat(highs, cuts)
        if rise < self._least_rise(first):
            return None
        if end.blocks <= start.blocks and not failed:
            wobbles = 2 * (lows - self._baseline)[first:].max() > rise
            peak_rise = tops[-1] - tops[1 if self._counts_steps else 0]
            if peak_rise > _FAR * rise or (wobbles and rise < _BATCH_SHARE * tops[-1]):
                return None
        usual = _last_lowest(abs(highs - np.median(tops[-3:])))
        falls = highs - self._baseline[np.minimum(np.arange(len(highs)) + 1, len(highs) - 1)]
        steps = self._envelope["start"][places[-1]] - self._envelope["start"][places[0]]
        return Growth(
            start,
            middle,
            end,
            top=Totals(*self._envelope["high"][cuts[-1] + highs[cuts[-1] :].argmax()].item()),
            usual=Totals(*self._envelope["high"][usual].item()),
            amplitude=int(np.maximum.reduceat(falls, cuts)[:-1].min()),
            steps=int(steps) if self._counts_steps else 0,
        )


def _last_lowest(values: Numbers) -> int:
    return len(values) - 1 - int(values[::-1].argmin())
