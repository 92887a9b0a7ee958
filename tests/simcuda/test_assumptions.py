"""What the pool takes for granted of the driver. On a real GPU these check the simulator too."""

import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest
from cuda.bindings import driver

from support.driver import (
    PAGE,
    PER_THREAD,
    Mode,
    create,
    event,
    grant,
    in_thread,
    map_anywhere,
    new_stream,
    ok,
    pool_flags,
    read,
    reserve,
    select,
    status,
    write,
)
from support.lagging import Hold

pytestmark = pytest.mark.gpu(lazy=True)


@pytest.fixture(autouse=True)
def context(_simulated_gpus):
    return select(0)


@pytest.fixture
def page(context):
    """Makes pages with the flags that the pool gives its own."""
    return functools.partial(create, **pool_flags())


def filled(handle):
    """Also has the driver load its kernel for fills, which could wait for a held stream."""
    address = map_anywhere(handle)
    for offset in (0, 2):
        ok(driver.cuMemsetD8(address + offset, 0, PAGE - offset))
    ok(driver.cuMemsetD8(address, 0, 4))
    ok(driver.cuCtxSynchronize())
    return address


def test_unequal_pages_in_a_row_take_one_grant_fill_and_copy(page):
    sizes = [PAGE, 2 * PAGE, PAGE]
    total = sum(sizes)
    start = reserve(4 * ok(driver.cuDeviceTotalMem(0)) // PAGE * PAGE) + PAGE
    for offset, size in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False):
        ok(driver.cuMemMap(start + offset, size, 0, page(size), 0))
    ok(grant(start, total, 0))
    ok(driver.cuMemsetD8(start, 7, total))
    write(start + PAGE - 2, b"edge")
    ok(driver.cuMemcpyDtoD(start + 3 * PAGE - 2, start + PAGE - 2, 4))
    data = read(start, total)
    assert data.count(7) == total - 8
    assert (data.find(b"edge"), data.rfind(b"edge")) == (PAGE - 2, 3 * PAGE - 2)
    ok(driver.cuMemUnmap(start + PAGE, 2 * PAGE))
    assert read(start + PAGE - 2, 2) + read(start + 3 * PAGE, 2) == b"edge"


def test_one_unmap_takes_several_whole_pages_and_gives_their_memory_back(page):
    """CUDA only promises that a range can be unmapped just as it was mapped."""
    sizes = [PAGE, 32 * PAGE, 64 * PAGE, 32 * PAGE, PAGE]
    start = reserve(sum(sizes))
    *addresses, end = itertools.accumulate(sizes, initial=start)
    for address, size in zip(addresses, sizes, strict=True):
        handle = page(size)
        ok(driver.cuMemMap(address, size, 0, handle, 0))
        ok(driver.cuMemRelease(handle))
    ok(grant(start, end - start, 0))
    write(addresses[1] - 4, b"left")
    write(addresses[4], b"right")
    ok(driver.cuCtxSynchronize())
    free_before, middle = ok(driver.cuMemGetInfo())[0], sum(sizes[1:4])
    ok(driver.cuMemUnmap(addresses[1], middle))
    mapped = [status(driver.cuMemRetainAllocationHandle(at)) == "SUCCESS" for at in addresses]
    assert mapped == [True, False, False, False, True]
    assert ok(driver.cuMemGetInfo())[0] - free_before > 0.9 * middle
    ok(driver.cuMemMap(addresses[1], middle, 0, page(middle), 0))
    assert read(addresses[1] - 4, 4) + read(addresses[4], 5) == b"leftright"


def test_the_range_of_an_address_is_that_of_its_own_page(page):
    """So a transport that exports this range sees only a part of a block on several pages."""
    start = reserve(3 * PAGE)
    ok(driver.cuMemMap(start, PAGE, 0, page(), 0))
    ok(driver.cuMemMap(start + PAGE, 2 * PAGE, 0, page(2 * PAGE), 0))
    ok(grant(start, 3 * PAGE, 0))
    base, size = ok(driver.cuMemGetAddressRange(start + 2 * PAGE))
    assert (int(base), size) == (start + PAGE, 2 * PAGE)


def test_a_page_is_mapped_again_under_queued_work_and_outlives_its_old_address(page):
    handle, queue = page(), new_stream()
    old = filled(handle)
    hold = Hold(queue)
    ok(driver.cuMemsetD8Async(old, 1, PAGE, queue))
    assert hold.is_running()
    new = map_anywhere(handle)
    ok(driver.cuMemsetD8Async(new + 2, 2, PAGE - 2, queue))
    ok(driver.cuStreamSynchronize(queue))
    ok(driver.cuMemUnmap(old, PAGE))
    assert read(new, 4) == bytes([1, 1, 2, 2])


def test_a_held_stream_holds_up_no_other():
    """Or the tests of waits would pass without the waits."""
    first, second = new_stream(), new_stream()
    address = filled(create())
    hold = Hold(first)
    ok(driver.cuMemsetD8Async(address, 2, 4, second))
    ok(driver.cuStreamSynchronize(second))
    assert hold.is_running()


@pytest.fixture
def mark_context(context):
    if ok(driver.cuDriverGetVersion()) < 12050:
        pytest.skip("needs a driver for CUDA 12.5")
    return lambda marker: ok(driver.cuCtxRecordEvent(context, marker))


@pytest.mark.parametrize("kind", ["live", "destroyed", "legacy", "another thread's"])
def test_a_contexts_event_orders_a_pages_second_address_after_any_stream(kind, page, mark_context):
    handle, second, marker = page(), new_stream(), event()
    old, new = filled(handle), map_anywhere(handle)

    def queue_work(first):
        select(0)
        hold = Hold(first)
        ok(driver.cuMemsetD8Async(old, 1, PAGE, first))
        if kind == "destroyed":
            ok(driver.cuStreamDestroy(first))
        return hold

    with ThreadPoolExecutor(1) as thread:  # it lives on, as its end may wait for its stream
        first = {"legacy": 0, "another thread's": PER_THREAD}.get(kind, new_stream())
        hold = thread.submit(queue_work, first).result()
        mark_context(marker)
        ok(driver.cuStreamWaitEvent(second, marker, 0))
        ok(driver.cuMemsetD8Async(new, 2, 4, second))
        assert status(driver.cuEventQuery(marker)) == "NOT_READY"
        assert hold.is_running()  # so the host was not made to wait
        ok(driver.cuStreamSynchronize(second))
        assert not hold.is_running()
    assert read(new, 5) == bytes([2, 2, 2, 2, 1])


def test_a_contexts_event_leaves_out_later_work(mark_context):
    queue, marker = new_stream(), event()
    mark_context(marker)
    hold = Hold(queue)
    ok(driver.cuEventSynchronize(marker))
    assert hold.is_running()


def test_stream_ids_are_never_reused_and_tell_threads_apart():
    def of_per_thread_stream():
        select(0)
        return int(ok(driver.cuStreamGetId(PER_THREAD)))

    ids = [of_per_thread_stream(), in_thread(of_per_thread_stream), in_thread(of_per_thread_stream)]
    for _ in range(3):
        made = new_stream()
        ids.append(int(ok(driver.cuStreamGetId(made))))
        ok(driver.cuStreamDestroy(made))
    assert len(set(ids)) == 6


def test_relaxed_mode_lets_memory_be_mapped_and_events_queried_during_a_capture(page):
    queue, marker = new_stream(), event()
    ok(driver.cuEventRecord(marker, queue))
    ok(driver.cuStreamSynchronize(queue))
    ok(driver.cuStreamBeginCapture(queue, Mode.CU_STREAM_CAPTURE_MODE_GLOBAL))
    before = ok(driver.cuThreadExchangeStreamCaptureMode(Mode.CU_STREAM_CAPTURE_MODE_RELAXED))
    ok(driver.cuMemGetInfo())
    ok(driver.cuEventQuery(marker))
    ok(driver.cuStreamGetId(new_stream()))
    address = map_anywhere(page())
    ok(driver.cuThreadExchangeStreamCaptureMode(before))
    ok(driver.cuMemsetD8Async(address, 9, 4, queue))
    graph = ok(driver.cuStreamEndCapture(queue))
    ok(driver.cuGraphLaunch(ok(driver.cuGraphInstantiate(graph, 0)), queue))
    ok(driver.cuStreamSynchronize(queue))
    assert read(address, 4) == bytes([9] * 4)
