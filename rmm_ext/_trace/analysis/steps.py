"""Finds a job's steps in what was recorded: its optimizer steps, or else its backward passes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from rmm_ext._trace.analysis import envelope, phases
from rmm_ext._trace.analysis.blocks import DeviceBatch, Indices
from rmm_ext._trace.analysis.envelope import Numbers
from rmm_ext._trace.analysis.phases import Phase
from rmm_ext._trace.analysis.timeline import Points, first_highest
from rmm_ext._trace.analysis.trend import LEAST_STEPS
from rmm_ext._trace.format import Kind
from rmm_ext._trace.format.events import STRETCH, TOTALS, Origin, Stretches, joined


@dataclass(frozen=True)
class Steps:
    """`levels` is an envelope that counts steps: `low` is a step's end, and `high` is its peak."""

    unit: str = "optimizer step"
    count: int = 0
    levels: Stretches = field(default_factory=lambda: np.empty(0, STRETCH))
    is_count_exact: bool = True  # sampling can miss a small backward pass

    def before(self, allocation: int) -> Stretches:
        ended: Stretches = self.levels[self.levels["low"]["allocation"] < allocation]
        return ended


class StackTable:
    """What is known of each origin of a recording, as arrays. It grows with the origins."""

    def __init__(self) -> None:
        self.phases = self.callers = self.places = np.empty(0, np.int64)
        self._numbers: dict[object, int] = {}

    def update(self, origins: Sequence[Origin]) -> None:
        new = origins[len(self.phases) :]
        callers = [self._number(phases.caller_of(origin)) for origin in new]
        places = map(self._number, zip(callers, map(phases.line_in_model, new), strict=True))
        self.phases = np.append(self.phases, np.fromiter(map(phases.phase_of, new), np.int64))
        self.callers = np.append(self.callers, np.fromiter(callers, np.int64))
        self.places = np.append(self.places, np.fromiter(places, np.int64))

    def _number(self, key: object) -> int:
        return self._numbers.setdefault(key, len(self._numbers))


class StepFinder:
    """Follows the events of one device."""

    def __init__(self, stacks: StackTable, first_allocation: int) -> None:
        self._stacks = stacks
        self._allocations = first_allocation
        self._optimizer, self._passes = _Levels(), _Levels()
        self._direction = Phase.FORWARD.value
        self._samples_all = True
        self._latest_place = -1
        self._places: set[int] = set()
        # Whether the program came back to a line of its own or of its model's outermost forward.
        self.has_repeated = False

    def play(self, matched: DeviceBatch, points: Points, blocks: Numbers) -> None:
        """`points` and `blocks` are the totals before the first event, and after each."""
        events, allocations = matched.events, matched.allocations
        origins = events["origin"][allocations]
        found = self._stacks.phases[origins]
        self._samples_all &= bool(events["weight"][allocations].all())
        self._note_places(origins[np.isin(found, (Phase.FORWARD, Phase.OTHER))])

        # A backward pass is over when the model is called again.
        is_pass = np.isin(found, (Phase.FORWARD, Phase.BACKWARD))
        directions = np.append(self._direction, found[is_pass])
        self._direction = int(directions[-1])
        pass_ends = allocations[is_pass][np.diff(directions) < 0]

        def totals_at(places: Indices) -> Stretches:
            totals = np.zeros(len(places), TOTALS)
            made = self._allocations + np.searchsorted(allocations, places)
            totals["allocation"], totals["blocks"] = np.maximum(made - 1, 0), blocks[places]
            for name in ("time", "torch", "other", "held"):
                totals[name] = points[name][places]
            return totals

        live = envelope.live(points)
        step_ends = np.flatnonzero(events["kind"] == Kind.STEP) + 1
        for levels, ends in ((self._optimizer, step_ends), (self._passes, pass_ends)):
            # The last point is there twice, so that the step still under way is never empty.
            peaks = first_highest(np.append(live, live[-1]), np.append(0, ends + 1))
            levels.extend(totals_at(ends), totals_at(np.minimum(peaks, len(live) - 1)))
        self._allocations += len(allocations)

    def finish(self) -> Steps:
        steps = envelope.length(self._optimizer.envelope)
        passes = envelope.length(self._passes.envelope) + (self._direction == Phase.BACKWARD)
        if steps >= min(passes, LEAST_STEPS):
            return Steps("optimizer step", steps, self._optimizer.envelope)
        return Steps("backward pass", passes, self._passes.envelope, self._samples_all)

    def _note_places(self, origins: Numbers) -> None:
        if len(origins) and not self.has_repeated:
            places = self._stacks.places[origins]
            # One line of a model can stand for all its layers, so it must be left and come again.
            is_entry = np.diff(places, prepend=self._latest_place) != 0
            entered = places[is_entry | (self._stacks.phases[origins] == Phase.OTHER)].tolist()
            self._latest_place, known = int(places[-1]), len(self._places)
            self._places.update(entered)
            self.has_repeated = len(self._places) < known + len(entered)


class _Levels:
    def __init__(self) -> None:
        self.envelope: Stretches = np.empty(0, STRETCH)
        self._peak = np.zeros(1, TOTALS)  # of the step that is under way

    def extend(self, ends: Stretches, peaks: Stretches) -> None:
        """There is one more peak than there are ends."""
        if envelope.live(self._peak)[0] > envelope.live(peaks)[0]:
            peaks[0] = self._peak[0]
        self._peak = peaks[-1:].copy()
        if len(ends):
            added = np.zeros(len(ends), STRETCH)
            added["start"] = envelope.length(self.envelope) + np.arange(len(ends))
            added["end"], added["low"], added["high"] = added["start"] + 1, ends, peaks[:-1]
            self.envelope = envelope.thinned(joined(self.envelope, added))
