"""What a replay finds out about one process."""

import enum
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rmm_ext._trace.analysis.attribution import Breakdown
from rmm_ext._trace.analysis.phases import Phase
from rmm_ext._trace.analysis.steps import Steps
from rmm_ext._trace.analysis.timeline import POINT, Points
from rmm_ext._trace.analysis.trend import Growth
from rmm_ext._trace.format import Process


@dataclass(frozen=True)
class Group:
    """Live blocks of one size, owner and stream."""

    block_bytes: int
    count: int
    is_torch: bool
    stream: int
    oldest: int


@dataclass(frozen=True)
class MemoryState:
    time: int = 0
    torch_bytes: int = 0
    other_bytes: int = 0
    held_bytes: int = 0
    blocks: int = 0
    largest_groups: tuple[Group, ...] = ()
    holders: Breakdown = field(default_factory=Breakdown)
    kinds: dict[str, int] = field(default_factory=dict)  # empty if no stack tells of any
    modules: dict[str, int] = field(default_factory=dict)  # by the activations that they made

    @property
    def live_bytes(self) -> int:
        return self.torch_bytes + self.other_bytes


@dataclass(frozen=True)
class Failure:
    requested_bytes: int
    is_torch: bool
    state: MemoryState


class VerdictKind(enum.StrEnum):
    LEAK = "leak"
    SPIKE = "spike"
    TOO_LARGE = "too large"
    FITS = "fits"
    UNKNOWN = "unknown"  # too little evidence to tell

    @property
    def is_problem(self) -> bool:
        return self not in (VerdictKind.FITS, VerdictKind.UNKNOWN)


@dataclass(frozen=True)
class Verdict:
    """`bytes` is a leak's growth, a spike's height above the usual peak, or else all that was
    needed. `holders` has who took them, or who took the growth of an unknown verdict."""

    kind: VerdictKind
    bytes: int
    holders: Breakdown
    growth: Growth | None = None  # a leak's, or a rise that may be one
    phase: Phase = Phase.UNKNOWN  # in which most of the growth was made
    usual_bytes: int = 0  # of a spike
    failed: bool = False  # it ended in a failed request
    is_settled: bool = False  # the job went on, and the level did not rise
    ended_growth: Growth | None = None  # a cache that filled, or a leak that stopped


@dataclass
class Usage:
    """What one process did on one device."""

    device: int
    allocations: int = 0
    steps: Steps = field(default_factory=Steps)
    peak: MemoryState = MemoryState()
    peak_held_bytes: int = 0
    failures: int = 0
    failure_times: list[int] = field(default_factory=list)  # the latest few
    last_failure: Failure | None = None
    first_time: int = 0
    timeline: Points = field(default_factory=lambda: np.empty(0, POINT))
    verdicts: tuple[Verdict, ...] = ()  # the most severe first
    # If earlier events were dropped: when the rest begin, and the peak before that.
    kept_from: int | None = None
    dropped_peak_bytes: int = 0
    # A snapshot may lack these.
    is_timed: bool = True  # if not, an event's time is its number, in microseconds
    has_history: bool = True
    would_hold_bytes: int | None = None  # by our pool, if a snapshot's job repeats its last step
    would_be_live_bytes: int | None = None  # at that peak

    @property
    def worst(self) -> MemoryState:
        return self.last_failure.state if self.last_failure else self.peak

    @property
    def final_live_bytes(self) -> int:
        return int(self.timeline["torch"][-1] + self.timeline["other"][-1])


@dataclass(frozen=True)
class Trace:
    path: Path
    process: Process
    complete: bool
    events: int
    usages: tuple[Usage, ...]
    notes: tuple[tuple[str, str], ...] = ()  # further findings, each a mark and a text
