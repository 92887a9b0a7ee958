"""With room on the card, a step that repeats costs nothing."""

import random

import pytest

import simcuda
from core.helpers import GiB, MiB, new_pool, on

pytestmark = pytest.mark.simulated(devices=1, gib=80)


def play_step(pool, seed, streams, blocks=300, live_bytes=4 * GiB):
    """Mixed sizes and lifetimes, mostly on the first stream, which no layout packs well."""
    draw, live = random.Random(seed), []
    for _ in range(blocks):
        size = int(2 ** draw.uniform(23, 29))
        while live and (size + sum(b[1] for b in live) > live_bytes or draw.random() < 0.3):
            pool.deallocate(*live.pop(draw.randrange(len(live))))
        handle = streams[0] if draw.random() < 0.9 else draw.choice(streams)
        live.append((pool.allocate(size, on(handle)), size, on(handle)))
        simcuda.enqueue(handle)
    for block in live:
        pool.deallocate(*block)
    simcuda.finish()


def costs(pool):
    return simcuda.memory_calls(), simcuda.host_waits(), pool.stats().stream_waits


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("stream_count", "lazy"), [(1, "0"), (3, "0"), (3, "1")])
def test_after_ten_steps_there_is_no_call_and_no_wait(seed, stream_count, lazy, monkeypatch):
    monkeypatch.setenv("SIMCUDA_LAZY", lazy)
    pool = new_pool()
    streams = [0, *(simcuda.create_stream() for _ in range(stream_count - 1))]
    for _ in range(10):
        play_step(pool, seed, streams)
    before = costs(pool)
    for _ in range(3):
        play_step(pool, seed, streams)
    assert costs(pool) == before
    assert pool.stats().page_moves > 0
    if stream_count == 1:
        assert pool.pool_size() < 1.35 * pool.stats().peak_live_bytes


@pytest.mark.parametrize("seed", range(3))
def test_a_step_that_keeps_a_large_block_remaps_less_and_less(seed):
    pool, moves = new_pool(), []
    for _ in range(14):
        play_step(pool, seed, [0])
        pool.allocate(6 * MiB)
        moves.append(pool.stats().page_moves)
    assert moves[-1] - moves[-5] < moves[3] / 5
    # PyTorch's default holds twice what is live here.
    assert pool.pool_size() < 1.7 * pool.stats().peak_live_bytes


def test_a_loop_that_only_fills_the_pool_is_not_taken_for_steps():
    pool = new_pool()
    for pointer in [pool.allocate(400 * MiB) for _ in range(40)][::2]:
        pool.deallocate(pointer, 400 * MiB)
    for _ in range(32):
        pool.allocate(250 * MiB)
    # Without remapping, each gap would take one block and the pool would hold 1.19 times as much.
    assert pool.pool_size() < 1.1 * pool.stats().peak_live_bytes


@pytest.mark.simulated(devices=1, gib=8)
def test_a_program_that_keeps_emptying_the_cache_gets_larger_pages():
    pool, calls = new_pool(), []
    for _ in range(4):
        before = simcuda.memory_calls()
        for pointer in [pool.allocate(200 * MiB) for _ in range(20)]:
            pool.deallocate(pointer, 200 * MiB)
        assert pool.trim() >= 4000 * MiB
        calls.append(simcuda.memory_calls() - before)
    in_pages_of_20_mib = 4 * 4000 // 20
    assert calls[-1] < in_pages_of_20_mib < calls[0]


def test_a_long_stitch_gives_its_pages_up_when_they_are_missed():
    pool = new_pool()
    gaps = [pool.allocate(40 * MiB) for _ in range(200)][::2]
    for pointer in gaps:
        pool.deallocate(pointer, 40 * MiB)
    held, rows = pool.pool_size(), set()
    for _ in range(3):
        for _ in range(2):
            rows.add(row := pool.allocate(3900 * MiB))
            pool.deallocate(row, 3900 * MiB)
        calls = simcuda.memory_calls()
        refilled = [pool.allocate(40 * MiB) for _ in gaps]
        assert sorted(refilled) == sorted(gaps)
        for pointer in refilled:
            pool.deallocate(pointer, 40 * MiB)
    assert (len(rows), pool.pool_size(), simcuda.memory_calls()) == (1, held, calls)
