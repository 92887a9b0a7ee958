"""Replays a sequence with its kernels and waits on the simulator's clock."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import allocators, machine
from benchmarks.allocators import Allocator
from benchmarks.measure import memory, native
from benchmarks.measure.replaying import replay
from benchmarks.workloads.catalogue import WARM_UP_STEPS
from benchmarks.workloads.sequence import Action, Sequence

_STREAM_WAITS = ("cudaStreamWaitEvent", "cuStreamWaitEvent", "cuCtxWaitEvent")
_AWAITS = (Action.AWAIT_RECORD, Action.AWAIT_STREAM, Action.AWAIT_DEVICE)


def _counters() -> np.ndarray[Any, Any]:
    """The time, driver memory calls, host waits and stream waits, once the GPU is idle."""
    torch.cuda.synchronize()
    simulator = machine.simulator()
    stream_waits = sum(map(simulator.calls, _STREAM_WAITS))
    return np.array(
        [simulator.clock(), simulator.memory_calls(), simulator.host_waits(), stream_waits]
    )


def measure(
    allocator: Allocator,
    path: Path,
    clock: str,
    cap: int | None = None,
    warm_up: int = WARM_UP_STEPS,
    card: int | None = None,
) -> dict[str, float]:
    """The mean step after warm-up: modelled seconds, driver calls and the allocator's own waits.

    With a cap, the GPU has only that many bytes free; raises MemoryError if they are too few.
    """
    sequence = Sequence.load(path, with_work=True)
    total = len(sequence.step_ends)
    if not 0 < warm_up < total:
        raise ValueError(f"{path} has {total} steps; warm up for at least one, and fewer than all")
    memory.shrink_card(card)
    machine.start_clock_for_replay(clock)
    if cap is not None:
        native.call("leave_free", cap)
    ballast = machine.simulator().used(0)
    allocators.install(allocator, cap=cap)
    marks, steps = [_counters()], 0
    for action in replay(sequence, "replay_work", machine.simulator_function("occupy")):
        steps += action == Action.END_STEP
        if action == Action.END_STEP and steps in (warm_up, total):
            marks.append(_counters())
    start, warm, end = marks
    after = Sequence(sequence.events[sequence.step_ends[warm_up - 1] :])
    # The program's own waits, and the one that ended the measurement.
    asked = [0, 0, after.where(*_AWAITS).sum() + 1, after.where(Action.WAIT_FOR_RECORD).sum()]
    means = ((end - warm - asked) / (total - warm_up)).tolist()
    return dict(
        zip(("step_seconds", "calls", "host_waits", "stream_waits"), means, strict=True)
    ) | {
        "warm_up_seconds": float(warm[0] - start[0]),
        "peak_held_bytes": machine.simulator().peak(0) - ballast,
    }
