"""The pool's use of memory, on one stream."""

import dataclasses
import os
import random

import pytest
import rmm
import torch
from cuda.bindings import driver as cuda

import rmm_ext
import simcuda
from core.helpers import GiB, MiB, new_pool, on, tensor, use_with_torch
from support import driver

pytestmark = pytest.mark.simulated


def fragment(pool, size=200 * MiB, count=4):
    """Leaves `count` gaps of `size`, kept apart by small live blocks, which it returns."""
    # Cut from one block, since a pool that grows for them keeps the small ones apart.
    pool.deallocate(pool.allocate(whole := count * (size + 2 * MiB)), whole)
    pairs = [(pool.allocate(size), pool.allocate(2 * MiB)) for _ in range(count)]
    for index, (gap, pin) in enumerate(pairs):
        driver.write(pin, bytes([index + 1]) * 64)
        pool.deallocate(gap, size)
    return [pin for _, pin in pairs]


def intact(pins):
    return all(driver.read(pin, 64) == bytes([index + 1]) * 64 for index, pin in enumerate(pins))


def test_it_is_an_rmm_resource_that_starts_empty():
    pool = new_pool()
    assert (pool.pool_size(), simcuda.used(0), pool.allocate(0)) == (0, 0, 0)
    counted = rmm.mr.StatisticsResourceAdaptor(pool)
    buffer = rmm.DeviceBuffer(size=1000, mr=counted)
    assert (counted.allocation_counts.current_bytes, pool.stats().live_bytes) == (1000, 1024)
    assert (buffer.ptr % 512, simcuda.used(0)) == (0, 2 * MiB)
    del pool, counted, buffer
    assert (simcuda.used(0), simcuda.reserved_addresses()) == (0, 0)


def test_neighbours_merge():
    pool = new_pool()
    blocks = [pool.allocate(10 * MiB) for _ in range(5)]
    for index in (1, 3, 0, 4, 2):
        pool.deallocate(blocks[index], 10 * MiB)
    before = simcuda.memory_calls()
    assert pool.allocate(50 * MiB) == min(blocks)
    assert simcuda.memory_calls() == before


def test_stats_and_trim():
    rmm_ext.reinitialize(initial_pool_size="1GiB", maximum_pool_size="2GiB")
    kept, dropped = rmm.DeviceBuffer.to_device(b"kept"), rmm.DeviceBuffer(size=GiB)
    del dropped
    before = rmm_ext.stats()
    assert (before.live_bytes, before.peak_live_bytes) == (512, GiB + 512)
    assert (before.held_bytes, before.maximum_bytes) == (simcuda.used(0), 2 * GiB)
    released = rmm_ext.trim()
    after = rmm_ext.stats()
    assert after.held_bytes == before.held_bytes - released == simcuda.used(0) <= 24 * MiB
    assert after.peak_held_bytes == simcuda.peak(0)
    assert (kept.tobytes(), rmm_ext.trim()) == (b"kept", 0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        after.live_bytes = 0


def test_other_resources_tell_what_they_can():
    assert rmm_ext.stats(3) == rmm_ext.Stats(device=3, resource="CudaMemoryResource")
    assert (rmm_ext.trim("cuda:3"), simcuda.contexts()) == (0, set())


@pytest.mark.simulated(lazy=True)
def test_idle_pages_move_under_a_request_without_a_wait():
    pool = new_pool()
    pins = fragment(pool)
    held, waits = simcuda.used(0), simcuda.host_waits()
    block = pool.allocate(700 * MiB)
    assert (simcuda.used(0), simcuda.host_waits()) == (held, waits)
    assert pool.stats().page_moves > 0
    assert all(simcuda.can_access(block + at, 0) for at in range(0, 700 * MiB, MiB))
    assert intact(pins)
    pool.deallocate(block, 700 * MiB)
    pool.trim()
    assert simcuda.used(0) == pool.pool_size() <= len(pins) * 24 * MiB
    assert intact(pins)


@pytest.mark.parametrize("move_pages", [True, False])
@pytest.mark.parametrize("limit", ["maximum", "device"])
def test_a_request_fails_only_if_live_pages_do_not_fit(move_pages, limit):
    if limit == "device":
        simcuda.take(0, 80 * GiB - 820 * MiB)
    pool = new_pool(None, "820MiB" if limit == "maximum" else None, move_pages=move_pages)
    pins = fragment(pool)
    assert pool.allocate(812 * MiB)
    with pytest.raises(MemoryError, match="820.00 MiB live"):
        pool.allocate(1)
    assert (pool.stats().page_moves > 0) == move_pages
    assert pool.stats().peak_held_bytes == 820 * MiB
    assert intact(pins)


def test_moves_can_be_turned_off():
    pool = new_pool(move_pages=False)
    fragment(pool)
    pool.allocate(700 * MiB)
    assert (pool.stats().page_moves, pool.pool_size() > 1400 * MiB) == (0, True)


@pytest.mark.parametrize("size", [200 * MiB, 3 * GiB])
def test_a_step_that_repeats_stops_calling_the_driver(size):
    pool = new_pool()
    calls = []
    for _ in range(8):
        pins = fragment(pool, size, count=3)
        block = pool.allocate(5 * size // 2)
        driver.write(block + size, b"in the middle")
        assert intact(pins)
        pool.deallocate(block, 5 * size // 2)
        for pin in pins:
            pool.deallocate(pin, 2 * MiB)
        calls.append(simcuda.memory_calls())
    assert pool.stats().page_moves > 0
    assert len(set(calls[1:])) == 1
    assert pool.pool_size() <= pool.stats().peak_live_bytes + 24 * MiB
    assert (pool.trim(), simcuda.used(0), simcuda.mappings()) == (
        pool.stats().peak_held_bytes,
        0,
        0,
    )


def test_sizes_that_never_recur_do_not_borrow_pages_for_ever():
    pool, chance = new_pool(), random.Random(0)
    fragment(pool)
    for _ in range(300):
        size = chance.randrange(300 * MiB, 700 * MiB)
        pool.deallocate(pool.allocate(size), size)
    assert 0 < pool.stats().page_moves < 15 * 700 // 16


def fragment_with_tensors():
    tensor(808 * MiB)
    pairs = [(tensor(200 * MiB), tensor(2 * MiB)) for _ in range(4)]
    return [pin for _, pin in pairs]


def test_a_snapshot_shows_all_of_a_borrowed_page():
    use_with_torch()
    _kept = fragment_with_tensors(), tensor(601 * MiB)
    assert rmm_ext.stats().page_moves > 0
    segments = torch.cuda.memory_snapshot()
    assert sum(segment["total_size"] for segment in segments) == torch.cuda.memory_reserved()


def test_a_step_that_sends_a_tensor_stops_calling_the_driver():
    use_with_torch()
    sent, calls = tensor(MiB), []
    for _ in range(12):
        pins = fragment_with_tensors()
        tensor(700 * MiB)
        sent.untyped_storage()._share_cuda_()
        del pins
        calls.append(rmm_ext.stats().page_moves)
    assert 0 < calls[0] == calls[-1]


@pytest.mark.simulated(lazy=True)
def test_another_stream_gets_the_rest_of_a_borrowed_page_rather_than_fail():
    pool = new_pool(None, 808 * MiB)
    fragment(pool)
    work = simcuda.enqueue(0)
    borrowed = pool.allocate(799 * MiB)
    stream = simcuda.create_stream()
    assert pool.allocate(MiB, on(stream)) == borrowed + 799 * MiB
    assert simcuda.ordered(0, work, stream)
    assert pool.stats().host_waits == 0


@pytest.mark.parametrize("earlier", [3, 4])
def test_a_full_pool_serves_a_request_from_the_rest_of_a_page_borrowed_long_ago(earlier):
    pool, sizes = new_pool(None, 816 * MiB), iter(range(450 * MiB, GiB, MiB))
    fragment(pool, 100 * MiB, count=8)

    def borrow_and_return(rows):
        for _, size in zip(range(rows), sizes, strict=False):
            for _ in range(2):
                pool.deallocate(pool.allocate(size), size)

    borrow_and_return(earlier)
    pool.allocate(108 * MiB + 512)
    borrow_and_return(3)
    pool.allocate(690 * MiB)
    pool.allocate(3 * MiB // 2)
    assert pool.pool_size() - pool.stats().live_bytes < MiB


@pytest.mark.parametrize(("rows", "uses"), [(6, 1), (6, 2), (100, 2)])
def test_a_step_with_more_rows_than_are_kept_stops_calling_the_driver(rows, uses):
    pool, calls = new_pool(), []
    for _ in range(12):
        pins = fragment(pool)
        for size in [500 * MiB + row * 200 * MiB // rows for row in range(rows)]:
            for _ in range(uses):
                pool.deallocate(pool.allocate(size), size)
        for pin in pins:
            pool.deallocate(pin, 2 * MiB)
        calls.append(simcuda.memory_calls())
    assert len(set(calls[6:])) == 1


@pytest.mark.parametrize("context_events", ["1", "0"])
def test_vacated_addresses_do_not_pile_up(context_events, monkeypatch):
    monkeypatch.setenv("SIMCUDA_CONTEXT_EVENTS", context_events)
    pool, chance = new_pool(None, GiB), random.Random(0)
    live = []
    for _ in range(3000):
        size = chance.randrange(8 * MiB, 400 * MiB)
        while size + sum(size for _, size in live) > 960 * MiB:
            pool.deallocate(*live.pop(chance.randrange(len(live))))
        live.append((pool.allocate(size), size))
    assert pool.stats().page_moves > 20_000
    assert simcuda.mappings() <= 16_384 + GiB // (2 * MiB)
    assert simcuda.reserved_addresses() <= 40 * GiB


def test_a_peer_reaches_borrowed_pages_wherever_they_go():
    pool = new_pool()
    fragment(pool)
    borrowed = pool.allocate(700 * MiB)
    driver.select(1)
    other = rmm_ext.mr.VirtualPoolMemoryResource()
    other.allocate(1)
    driver.select(0)
    assert simcuda.can_access(borrowed, 1)
    pool.deallocate(borrowed, 700 * MiB)
    assert all(simcuda.can_access(pool.allocate(20 * MiB), 1) for _ in range(36))


def test_a_row_of_growing_blocks_rolls_through_the_pool_without_moves():
    pool = new_pool()
    size = 150 * MiB
    blocks = [pool.allocate(size) for _ in range(64)]
    for _ in range(10):
        size += MiB // 4
        for index, old in enumerate(blocks):
            blocks[index] = pool.allocate(size)
            pool.deallocate(old, size - MiB // 4)
    assert pool.stats().page_moves == 0
    assert pool.pool_size() < 70 * size


@pytest.mark.simulated(refuse_rdma=True)
def test_a_flag_that_the_system_advertises_but_refuses_is_dropped():
    pool = new_pool()
    assert simcuda.can_access(pool.allocate(MiB), 0)
    assert simcuda.used(0) == 2 * MiB


def test_devices_that_a_process_allocates_on_reach_each_other_and_no_third_does():
    rmm_ext.reinitialize(devices=[1, 2, 3])
    first, second = (rmm.mr.get_per_device_resource(device).allocate(MiB) for device in (1, 2))
    later = rmm.mr.get_per_device_resource(1).allocate(50 * MiB)
    assert simcuda.can_access(first, 2) and simcuda.can_access(later, 2)
    assert simcuda.can_access(second, 1)
    assert not simcuda.can_access(first, 3)


def test_many_small_blocks_take_over_the_pages_of_large_ones():
    pool = new_pool()
    pool.deallocate(pool.allocate(GiB), GiB)
    for _ in range(900):
        pool.allocate(MiB)
    assert pool.pool_size() <= 1.04 * GiB


def test_a_device_that_is_full_for_a_moment_costs_no_flag():
    pool = new_pool()
    simcuda.fail("cuMemCreate")
    pointer = pool.allocate(MiB)
    properties = driver.ok(
        cuda.cuMemGetAllocationPropertiesFromHandle(
            driver.ok(cuda.cuMemRetainAllocationHandle(pointer))
        )
    )
    assert properties.allocFlags.gpuDirectRDMACapable


def test_nccls_registration_is_off_unless_asked_for_and_then_warned_of(monkeypatch):
    monkeypatch.delenv("NCCL_GRAPH_REGISTER", raising=False)
    monkeypatch.setenv("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "True")
    with pytest.warns(RuntimeWarning, match="no effect.*MemPool"):
        new_pool()
    assert os.environ["NCCL_GRAPH_REGISTER"] == "0"


def test_small_blocks_draw_on_a_large_idle_pool_rather_than_grow_it():
    pool = new_pool()
    pool.deallocate(pool.allocate(32 * GiB), 32 * GiB)
    for _ in range(600):
        pool.allocate(MiB)
    assert pool.pool_size() <= 32 * GiB + 130 * MiB


@pytest.mark.gpu
def test_none_means_the_default_stream():
    pool = rmm_ext.mr.VirtualPoolMemoryResource()
    pool.deallocate(pool.allocate(512, stream=None), 512, stream=None)
    assert (pool.stats().live_bytes, pool.stats().peak_live_bytes) == (0, 512)
