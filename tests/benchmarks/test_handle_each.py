"""The peer that a pause is measured against."""

import pytest
import torch

import simcuda
from benchmarks.measure import handle_each

GIB = 1 << 30


@pytest.mark.simulated(devices=1, clock="overlapping")
@pytest.mark.parametrize(("keep", "calls"), [(True, 9), (False, 5)])
def test_it_pays_for_one_handle_and_the_copies_of_each_segment(keep, calls):
    torch.cuda.synchronize()  # opens the context
    cost, copy_seconds = handle_each.cycle([GIB, 2 * GIB], keep=keep)
    assert cost.calls == 2 * calls
    assert copy_seconds == pytest.approx(keep * 6 * GIB / 50e9, rel=0.01)
    assert cost.seconds - copy_seconds == pytest.approx(
        keep * 3 * 0.62 + 1375e-6, rel=0.01
    )  # pinning
    assert simcuda.used(0) == simcuda.host_used() == 0
