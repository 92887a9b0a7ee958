"""What the analysis reads, whether it comes from a trace or from PyTorch's snapshot."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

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


@dataclass
class InMemory:
    """Trusted events, with the attributes of a `TraceReader`."""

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
