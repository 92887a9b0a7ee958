"""Finds what the live memory is for, as near to the peak as time allows.

A peak is only known when it is over, and a survey takes tens of milliseconds. So a survey is made
when a step comes back to the most that earlier steps held, and otherwise at ever wider intervals.
"""

import time
from collections import Counter

import torch

from rmm_ext import _kinds
from rmm_ext._base.sites import Frame
from rmm_ext._fit.job.reporting import place
from rmm_ext._fit.messages import Contents

_NEAR = 0.995
_TROUGH = 0.75  # of the most so far: such a fall ends a step, in a job that has no optimizer
_FREE_SECONDS = 5
_LISTED = 10


class Surveyor:
    def __init__(self) -> None:
        self._contents: dict[int, Contents] = {}
        self._most: Counter[int] = Counter()
        self._most_in_earlier_steps: Counter[int] = Counter()
        self._start, self._spent = time.process_time(), 0.0

    def contents(self, device: int) -> Contents:
        return self._contents.get(device) or Contents()

    def end_step(self) -> None:
        self._most_in_earlier_steps = self._most.copy()

    def consider(self, device: int, *, is_last: bool = False) -> None:
        live = torch._C._cuda_memoryStats(device)["allocated_bytes"]["all"]["current"]
        self._most[device] = max(self._most[device], live)
        if live < _TROUGH * self._most[device]:
            self.end_step()
        surveyed = self.contents(device).total
        if surveyed >= _NEAR * live:
            return
        start = time.process_time()
        is_back = surveyed < _NEAR * self._most_in_earlier_steps[device] <= live
        share_spent = self._spent / (start - self._start + _FREE_SECONDS)
        if is_last or is_back or live > surveyed * (1 + 4 * share_spent):
            self._contents[device] = _survey(device, live)
            self._spent += time.process_time() - start


def _survey(device: int, live: int) -> Contents:
    blocks = _kinds.blocks_of_torch(device)
    found = _kinds.survey(live, blocks)
    by_stack = Counter[tuple[Frame, ...]]()
    for block in blocks:
        by_stack[block.frames] += block.bytes
    lines = Counter[str]()
    for frames, size in by_stack.items():
        lines[place(list(frames)) if frames else "a backward pass"] += size
    modules = dict(list(found.modules.items())[:_LISTED])
    return Contents(live, dict(found.kinds), modules, dict(lines.most_common(_LISTED)))
