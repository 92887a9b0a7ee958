"""What the analysis reads, whether it comes from a trace or from PyTorch's snapshot."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from rmm_ext._base.sites import Frame
from rmm_ext._trace.format import Process

# docs/trace-format.md explains the fields.
EVENT = np.dtype(
    [
        ("time", "<u8"),
        ("address", "<u8"),
        ("bytes", "<u8"),
        ("stream", "<u8"),
        ("device", "<u2"),
        ("kind", "u1"),
        ("is_torch", "u1"),
        ("origin", "<u4"),
        ("weight", "<f4"),
    ]
)
Events = npt.NDArray[np.void]

# A device's totals just before or after an allocation, which is counted from 0.
TOTALS = np.dtype([(n, "<i8") for n in ("allocation", "time", "torch", "other", "held", "blocks")])
# Allocations `start` to `end`, with the lowest live bytes before any, and the highest after any.
STRETCH = np.dtype(
    [("device", "<i8"), ("start", "<i8"), ("end", "<i8"), ("low", TOTALS), ("high", TOTALS)]
)
Stretches = npt.NDArray[np.void]


class Origin(NamedTuple):
    """Where blocks come from."""

    frames: tuple[Frame, ...] = ()  # innermost first
    node: str = ""  # of autograd
    region: str = ""


class Recording(Protocol):
    """One process's events. The attributes are final once `batches()` is exhausted."""

    path: Path
    process: Process
    complete: bool
    origins: list[Origin]  # indexed by the events' `origin`, and set before use; 0 is `Origin()`
    past: Stretches  # the envelope of the events that --keep dropped, set by the first batch

    def batches(self, size: int) -> Iterator[Events]:
        """Yields all events in order, about `size` at a time, and no empty batch. Each call
        starts over."""


@dataclass
class InMemory:
    """A `Recording` of events that are trusted to be within the format's limits."""

    path: Path
    process: Process
    origins: list[Origin]
    events: Events
    complete: bool = True
    past: Stretches = field(default_factory=lambda: np.empty(0, STRETCH))

    def batches(self, size: int) -> Iterator[Events]:
        return (self.events[start : start + size] for start in range(0, len(self.events), size))


def joined(first: npt.NDArray[np.void], second: npt.NDArray[np.void]) -> npt.NDArray[np.void]:
    # NumPy copies records field by field, and plain bytes several times faster.
    return np.concatenate([first.view(np.uint8), second.view(np.uint8)]).view(first.dtype)
