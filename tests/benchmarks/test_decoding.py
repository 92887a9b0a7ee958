"""What the pool does with a real model's key-value cache."""

import pytest

import rmm_ext
from benchmarks.workloads import catalogue, real_jobs


@pytest.mark.simulated
@pytest.mark.parametrize("seed", [0, 1])
def test_a_large_cache_rolls_through_the_pool_with_no_page_moved(seed):
    rmm_ext.setup()
    (serving,) = (w for w in catalogue.workloads(seed) if w.kind.name == "serving")
    steps = real_jobs.start(serving, device_buffer=None)
    next(steps)
    after_prompts = rmm_ext.stats().page_moves
    for _ in range(30):
        next(steps)
    assert rmm_ext.stats().page_moves == after_prompts > 0
