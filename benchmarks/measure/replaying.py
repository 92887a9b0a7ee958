"""Gives a recorded sequence to whichever allocator is installed."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import rmm
import torch

from benchmarks.measure import native
from benchmarks.workloads.sequence import Action, Sequence

_IN_PYTHON = (
    Action.END_STEP,
    Action.ALLOCATE_BUFFER,
    Action.FREE_BUFFER,
    Action.BEGIN_CAPTURE,
    Action.END_CAPTURE,
)


def replay(sequence: Sequence, function: str, argument: Any) -> Iterator[Action]:
    """Yields after each step, device buffer and capture. The C++ function replays the rest."""
    events, start = sequence.events, 0
    buffers: dict[int, rmm.DeviceBuffer] = {}
    pools: dict[int, Any] = defaultdict(torch.cuda.graph_pool_handle)
    graphs: list[torch.cuda.CUDAGraph] = []
    native.call("prepare", sequence.block_count, sequence.stream_count)
    for index in np.flatnonzero(sequence.where(*_IN_PYTHON)).tolist():
        action, _, block, size = events[index].tolist()
        end = index + (action == Action.BEGIN_CAPTURE)  # C++ selects the stream
        native.call(function, events[start:end], end - start, argument)
        start = index + 1
        if action == Action.FREE_BUFFER:
            del buffers[block]
        elif action == Action.ALLOCATE_BUFFER:
            buffers[block] = rmm.DeviceBuffer(size=size)
        elif action == Action.BEGIN_CAPTURE:
            graphs.append(torch.cuda.CUDAGraph())
            graphs[-1].capture_begin(pools[block])
        elif action == Action.END_CAPTURE:
            with warnings.catch_warnings(action="ignore"):  # it is empty: its work is replayed
                graphs[-1].capture_end()
        yield Action(action)
