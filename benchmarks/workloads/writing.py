"""Writes the sequence of a program of which only the allocations are known."""

import numpy as np

from benchmarks import machine
from benchmarks.workloads.sequence import EVENT, Action, Sequence


class Writer:
    """Each block gets one kernel that writes it, at the simulator's prices, so steps take time."""

    def __init__(self) -> None:
        self._rows: list[tuple[int, int, int, int]] = []
        self._live: dict[object, tuple[int, int, int]] = {}
        self._blocks = 0
        self._prices = machine.simulator().prices() if machine.simulated() else None

    def allocate(self, name: object, size: int, stream: int) -> None:
        """Frees the block that has this name, if there is one."""
        self.free(name)
        self._live[name] = stream, self._blocks, size
        self._rows.append((Action.ALLOCATE, *self._live[name]))
        self._blocks += 1
        if prices := self._prices:
            host = 1000 * (prices["dispatch"].value + prices["launch"].value)
            gpu = max(1000 * prices["least_kernel"].value, size / prices["memory"].value)
            self._rows.append((Action.WORK, stream, round(host), round(gpu)))

    def free(self, name: object) -> None:
        if block := self._live.pop(name, None):
            self._rows.append((Action.FREE, *block))

    def wait(self, stream: int, other: int) -> None:
        number = len(self._rows)
        self._rows += (Action.RECORD, other, number, 0), (Action.WAIT_FOR_RECORD, stream, number, 1)

    def end_step(self) -> None:
        self._rows += (Action.AWAIT_DEVICE, 0, 0, 0), (Action.END_STEP, 0, 0, 0)

    def sequence(self) -> Sequence:
        return Sequence(np.array(self._rows, dtype=EVENT))
