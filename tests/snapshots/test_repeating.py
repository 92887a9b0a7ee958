"""How one recorded step becomes the steps that would follow it."""

import numpy as np
import pytest

from rmm_ext._trace.snapshot import estimate
from rmm_ext._trace.snapshot.repeating import FREE, numbered, repeated
from snapshots.snapshots import GIB, entry, note, segment, trace_of


def live_bytes(before, step):
    """After each request of two further turns. A request is an address, a size and its phase."""
    rows = np.array([(a, size, 0, "pass" in phase) for a, size, *phase in before + step])
    live, totals = {}, []
    for block, size, *_ in repeated(numbered(rows), len(before), 2).tolist():
        if size == FREE:
            del live[block]
        else:
            assert block not in live
            live[block] = size
        totals.append(sum(live.values()))
    return totals[len(rows) :]


CASES = {
    "weights are made once": ([], [(1, 100), (2, 5), (2, FREE)], [105, 100]),
    "a new loss replaces the old": ([(1, 7)], [(2, 7), (1, FREE)], [14, 7]),
    "old gradients go first": ([(1, 7)], [(1, FREE), (1, 7, "pass")], [0, 7]),
    "gradients go between steps": ([], [(1, 5), (1, FREE), (2, 7, "pass")], [0, 5, 0, 7]),
    "state is replaced before gradients": (
        [(1, 7)],
        [(2, 7, "pass"), (3, 7), (1, FREE)],
        [7, 14, 21, 14],
    ),
}


@pytest.mark.parametrize(("before", "step", "turn"), CASES.values(), ids=CASES)
def test_each_turn_is_like_the_last(before, step, turn):
    assert live_bytes(before, step) == 2 * turn


@pytest.mark.parametrize(("growing_turns", "is_rising"), [(5, False), (70, False), (999, True)])
def test_the_replay_goes_on_while_the_pool_grows(tmp_path, monkeypatch, growing_turns, is_rising):
    class Growing(estimate.DryRun):
        turns = 0

        def deallocate(self, block):
            super().deallocate(block)
            self.turns = min(self.turns + 1, growing_turns)

        def stats(self):
            return {"peak_held_bytes": self.turns * GIB, "driver_calls": self.turns}

    monkeypatch.setattr(estimate, "DryRun", Growing)
    step = [entry("alloc", GIB, GIB), entry("free_completed", GIB, GIB)]
    trace = trace_of(tmp_path, [segment(GIB, GIB)], step)
    assert ("still growing" in note(trace, "replay")) == is_rising
    assert is_rising or trace.usages[0].would_hold_bytes == growing_turns * GIB
