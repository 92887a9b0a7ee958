"""Memory changes stream only after everything that was queued at its free."""

import pytest
import torch
from cuda.bindings import driver as cuda

import rmm_ext
import simcuda
from core.helpers import MiB, new_pool, on, tensor, use_with_torch
from support.driver import PER_THREAD, Mode, in_thread, ok, select

pytestmark = pytest.mark.simulated(lazy=True)

SIZE = 64 * MiB


def use_and_free(pool, stream, reader=None):
    pointer = pool.allocate(SIZE, on(stream))
    work = simcuda.enqueue(stream if reader is None else reader, pointer, SIZE)
    pool.deallocate(pointer, SIZE, on(stream))
    return pointer, work


def streams(count):
    return [simcuda.create_stream() for _ in range(count)]


def test_a_stream_reuses_its_own_memory_without_waiting():
    pool, [stream] = new_pool(), streams(1)
    pointer, _ = use_and_free(pool, stream)
    assert pool.allocate(SIZE, on(stream)) == pointer
    assert simcuda.calls("cuStreamWaitEvent") == 0


def test_finished_work_needs_no_wait():
    pool, [first, second] = new_pool(), streams(2)
    pointer, _ = use_and_free(pool, first)
    simcuda.finish()
    assert pool.allocate(SIZE, on(second)) == pointer
    assert pool.stats().stream_waits == 0


def test_a_reader_that_was_never_recorded_is_waited_for_as_fsdp2_needs():
    pool, [owner, reader, taker] = new_pool(None, SIZE), streams(3)
    pointer, work = use_and_free(pool, owner, reader)
    assert pool.allocate(SIZE, on(taker)) == pointer
    assert simcuda.ordered(reader, work, taker)
    assert (simcuda.finished(work), simcuda.host_waits()) == (False, 0)


def test_a_pool_with_room_grows_rather_than_wait_for_an_unrelated_stream():
    pool, [first, second, unrelated] = new_pool(), streams(3)
    long_job = simcuda.enqueue(unrelated)
    pointer, _ = use_and_free(pool, first)
    assert pool.allocate(SIZE, on(second)) != pointer
    assert not simcuda.ordered(unrelated, long_job, second)


@pytest.mark.parametrize("maximum", [None, 6 * SIZE])
def test_a_pipeline_sends_while_a_receive_is_open_on_a_stream_that_we_never_heard_of(maximum):
    """The receive waits for our send, so to order the send after it is to hang."""
    use_with_torch(maximum_pool_size=maximum)
    side, [nccl] = torch.cuda.Stream(), streams(1)
    with torch.cuda.stream(side):
        tensor(SIZE).zero_()
    pieces = [tensor(SIZE) for _ in range(4)]
    receive = simcuda.enqueue(nccl)
    del pieces[::2]
    for _ in range(3):
        tensor(2 * SIZE).zero_()  # under the cap, only the stream's own idle pages can serve
        tensor(512).zero_()
    assert not simcuda.ordered(nccl, receive, 0)
    assert (rmm_ext.stats().page_moves > 0, simcuda.host_waits()) == (True, 0)


def test_a_side_stream_that_borrows_a_little_leaves_the_rest_in_its_owners_reach():
    pool, [side] = new_pool(), streams(1)
    pool.deallocate(pool.allocate(100 * SIZE), 100 * SIZE)
    simcuda.finish()
    for pointer in [pool.allocate(2 * MiB, on(side)) for _ in range(20)]:
        simcuda.enqueue(side, pointer, MiB)
        pool.deallocate(pointer, 2 * MiB, on(side))
    pool.allocate(99 * SIZE)
    assert pool.pool_size() == 100 * SIZE


def test_one_wait_covers_many_frees():
    pool, [first, second] = new_pool(None, 20 * SIZE), streams(2)
    for pointer in [pool.allocate(SIZE, on(first)) for _ in range(20)]:
        simcuda.enqueue(first, pointer, SIZE)
        pool.deallocate(pointer, SIZE, on(first))
    for _ in range(20):
        pool.allocate(SIZE, on(second))
    assert (pool.stats().stream_waits, pool.pool_size()) == (1, 20 * SIZE)


@pytest.mark.parametrize("cause", ["option", "old driver"])
def test_without_reuse_the_host_waits_only_to_avoid_failing(cause, monkeypatch):
    if cause == "old driver":
        monkeypatch.setenv("SIMCUDA_CONTEXT_EVENTS", "0")
    pool = new_pool(None, 2 * SIZE, cross_stream_reuse=cause != "option")
    first, second = streams(2)
    pointer, work = use_and_free(pool, first)
    assert pool.allocate(SIZE, on(second)) != pointer
    assert simcuda.host_waits() == 0
    assert pool.allocate(SIZE, on(second))
    assert simcuda.finished(work)
    assert (pool.stats().stream_waits, pool.stats().host_waits) == (0, 1)


def test_a_new_stream_with_a_dead_ones_handle_is_another_stream():
    pool, [dead] = new_pool(None, SIZE), streams(1)
    pointer, work = use_and_free(pool, dead)
    simcuda.destroy_stream(dead)
    [reborn] = streams(1)
    assert reborn == dead
    assert pool.allocate(SIZE, on(reborn)) == pointer
    simcuda.finish(reborn)
    assert simcuda.finished(work)


def test_a_block_can_be_freed_after_its_blocking_stream_is_destroyed():
    pool, stream = new_pool(), simcuda.create_stream(blocking=True)
    view = on(stream)
    pointer = pool.allocate(SIZE, view)
    simcuda.destroy_stream(stream)
    pool.deallocate(pointer, SIZE, view)
    assert pool.allocate(SIZE) == pointer


def test_a_block_that_is_freed_on_the_heir_of_a_blocking_streams_handle_waits_for_the_heir():
    pool, dead = new_pool(), simcuda.create_stream(blocking=True)
    pointer = pool.allocate(SIZE, on(dead))
    simcuda.destroy_stream(dead)
    [heir] = streams(1)
    assert heir == dead
    pool.allocate(SIZE, on(heir))
    work = simcuda.enqueue(heir, pointer, SIZE)
    pool.deallocate(pointer, SIZE, on(heir))
    assert pool.allocate(SIZE) != pointer
    assert not simcuda.finished(work)


def test_each_threads_default_stream_is_its_own():
    pool = new_pool(None, SIZE)

    def other_thread():
        select(0)
        return use_and_free(pool, PER_THREAD)

    pointer, work = in_thread(other_thread)
    assert pool.allocate(SIZE, on(PER_THREAD)) == pointer
    assert not simcuda.finished(work)
    simcuda.finish(PER_THREAD)
    assert simcuda.finished(work)


def test_a_block_belongs_to_the_stream_that_frees_it():
    pool, [first, second] = new_pool(), streams(2)
    pointer = pool.allocate(SIZE, on(first))
    work = simcuda.enqueue(second, pointer, SIZE)
    pool.deallocate(pointer, SIZE, on(second))
    assert pool.allocate(SIZE, on(first)) != pointer or simcuda.ordered(second, work, first)


def test_trim_waits_for_queued_work():
    pool, [owner, reader] = new_pool(), streams(2)
    _, work = use_and_free(pool, owner, reader)
    assert pool.trim() == SIZE
    assert simcuda.finished(work)


def test_the_pool_grows_during_a_capture_that_nobody_told_it_of():
    pool, [busy, captured] = new_pool(), streams(2)
    pointer, _ = use_and_free(pool, busy)
    ok(cuda.cuStreamBeginCapture(captured, Mode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    grown = pool.allocate(SIZE, on(captured))
    ok(cuda.cuStreamEndCapture(captured))
    assert grown != pointer


def test_a_capture_gets_the_rest_of_a_borrowed_page_rather_than_fail():
    pool, [other, captured] = new_pool(None, 404 * MiB), streams(2)
    pool.deallocate(pool.allocate(404 * MiB), 404 * MiB)
    for gap, _ in [(pool.allocate(200 * MiB), pool.allocate(2 * MiB)) for _ in range(2)]:
        pool.deallocate(gap, 200 * MiB)
    pool.allocate(2 * MiB, on(other))  # its fence settles the gaps
    borrowed = pool.allocate(397 * MiB)
    ok(cuda.cuStreamBeginCapture(captured, Mode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    assert pool.allocate(MiB, on(captured)) == borrowed + 397 * MiB
    ok(cuda.cuStreamEndCapture(captured))
