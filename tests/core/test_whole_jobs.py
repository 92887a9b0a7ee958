"""What the pool holds and maps stays bounded, however long the job."""

import random

import pytest
import torch

import simcuda
from core.helpers import GiB, MiB, new_pool, tensor, use_with_torch
from rmm_ext._native._dry_run import RULES, DryRun

MOST_SECOND_MAPPINGS = 16384


def churn(pool, seed, blocks, live_bytes, after_each=lambda: None):
    """Large blocks that are freed in random order."""
    draw, live = random.Random(seed), {}
    for block in range(blocks):
        size = int(2 ** draw.uniform(24, 31))
        while size + sum(live.values()) > live_bytes:
            pool.deallocate(gone := draw.choice(list(live)))
            del live[gone]
        pool.allocate(block, size)
        live[block] = size
        after_each()
    for block in live:
        pool.deallocate(block)


@pytest.mark.parametrize("repeats", [False, True])
def test_mappings_are_bounded_on_a_full_card(repeats):
    pool, seen = DryRun(26 * GiB), []
    for step in range(6):
        churn(
            pool,
            0 if repeats else step,
            1000,
            24 * GiB,
            lambda: seen.append(pool.second_mappings()),
        )
    assert pool.stats()["page_moves"] > MOST_SECOND_MAPPINGS
    assert max(seen) <= MOST_SECOND_MAPPINGS


def test_an_inner_loop_is_not_taken_for_a_step_that_repeats():
    def held(turns):
        def inner_loop():
            for _ in range(turns):
                pool.allocate(-1, 4 * MiB)
                pool.deallocate(-1)

        pool = DryRun(140 * GiB)
        churn(pool, 0, 200, 24 * GiB, inner_loop)
        return pool.stats()["peak_held_bytes"]

    assert held(100) < 1.02 * held(0)


def test_a_step_that_repeats_stops_growing():
    pool, held = DryRun(140 * GiB), []
    for _ in range(40):
        churn(pool, 1, 300, 24 * GiB)
        held.append(pool.stats()["held_bytes"])
    assert held[10] == held[-1] < 1.4 * 24 * GiB


def test_a_step_that_empties_the_cache_does_not_creep_upwards():
    pool = DryRun(140 * GiB)
    for _ in range(40):
        churn(pool, 1, 300, 24 * GiB)
        pool.trim()
    assert pool.stats()["peak_held_bytes"] < 1.4 * 24 * GiB


def test_steps_that_take_turns_on_streams_keep_sharing_their_memory():
    pool = DryRun(80 * GiB)
    pool.allocate(-1, 8 * GiB)
    for step in range(60):
        for block in range(100):
            pool.allocate(block, 70 * MiB, 1 + step % 3)
        for block in reversed(range(100)):
            pool.deallocate(block)
    assert pool.stats()["peak_held_bytes"] < 1.02 * (8 * GiB + 7000 * MiB)


@pytest.mark.parametrize("card_gib", [24, 80])
@pytest.mark.parametrize(("kept_mib", "freed_mib"), [(11, 33), (11, 65), (21, 65), (41, 101)])
def test_large_survivors_pin_less_than_a_page_of_expandable_segments(card_gib, kept_mib, freed_mib):
    pool, count = DryRun(card_gib * GiB), 100
    for pair in range(count):
        pool.allocate(2 * pair, freed_mib * MiB)
        pool.allocate(2 * pair + 1, kept_mib * MiB)
    for pair in range(count):
        pool.deallocate(2 * pair)
    pool.trim()
    assert pool.stats()["held_bytes"] <= count * (kept_mib + 20) * MiB


@pytest.mark.simulated(devices=1, gib=80)
def test_a_stream_that_has_finished_strands_nothing():
    use_with_torch()
    for _ in range(2):
        with torch.cuda.stream(torch.cuda.Stream()):
            blocks = [tensor(500 * MiB) for _ in range(6)]
        del blocks
        torch.cuda.synchronize()
    assert simcuda.peak(0) == 3000 * MiB


@pytest.mark.simulated(devices=1, gib=80)
def test_a_large_pool_takes_far_fewer_pages_than_expandable_segments():
    pool = new_pool()
    for _ in range(64):
        pool.allocate(512 * MiB)
    assert simcuda.mappings() < 32 * GiB // (20 * MiB) // 3


def test_only_a_rule_of_the_policy_can_be_switched_off():
    assert 0 < len(RULES) <= 12
    with pytest.raises(ValueError, match="no rule steady"):
        DryRun(GiB, rule_off="steady")
