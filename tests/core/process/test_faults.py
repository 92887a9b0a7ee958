"""What a long job meets: failures, threads, forks and wear."""

import gc
import multiprocessing
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import rmm
import torch

import rmm_ext
import simcuda
from core.helpers import GiB, MiB, new_pool, on, spying_resource, tensor, use_with_torch
from rmm_ext._adaptor import builder
from rmm_ext.allocators.torch import rmm_torch_allocator
from support import driver

pytestmark = [pytest.mark.simulated, pytest.mark.timeout(200)]


def resident_bytes():
    """Without the pages of libraries, which come in as their code first runs."""
    with open("/proc/self/statm") as file:
        _, resident, from_files, *_ = map(int, file.read().split())
    return (resident - from_files) * os.sysconf("SC_PAGESIZE")


def marked(size, mark):
    block = tensor(size)
    block[:4].copy_(torch.tensor([mark] * 4, dtype=torch.uint8))
    return block


def has_mark(block, mark):
    return block[:4].cpu().tolist() == [mark] * 4


@pytest.mark.simulated(devices=1, mib=256)
def test_ten_thousand_failures_beside_another_user_leak_nothing():
    use_with_torch()
    kept, chance = marked(16 * MiB, 7), random.Random(0)
    for attempt in range(10_000):
        if attempt == 1000:
            resident = resident_bytes()
        free = 256 * MiB - simcuda.used(0)
        taken = chance.randrange(free + 1)
        simcuda.take(0, taken)
        with pytest.raises(torch.OutOfMemoryError):
            tensor(240 * MiB - taken + chance.choice([1, MiB, GiB]))
        simcuda.take(0, -taken)
        if attempt % 100 == 0:
            tensor(chance.randrange(240 * MiB))
    assert has_mark(kept, 7)
    assert resident_bytes() - resident < MiB // 2
    assert tensor(240 * MiB).data_ptr()
    rmm_ext.trim()
    assert simcuda.used(0) == rmm_ext.stats().live_bytes == 16 * MiB
    assert simcuda.mappings() <= 16 * MiB // (2 * MiB)


def test_swaps_and_trims_while_eight_threads_allocate():
    use_with_torch()
    tensor(1)
    stop, rounds = threading.Event(), [0] * 8

    def work(mark):
        chance, blocks = random.Random(mark), []
        with torch.cuda.stream(torch.cuda.Stream() if mark % 2 else None):
            while not stop.is_set():
                blocks.append(marked(chance.choice([100, 70_000, 3 * MiB]), mark))
                rounds[mark] += 1
                if len(blocks) > 20:
                    assert has_mark(blocks.pop(chance.randrange(20)), mark)
        return all(has_mark(block, mark) for block in blocks)

    kinds = [
        {},
        {"pool_allocator": False},
        {"initial_pool_size": "8MiB"},
        {"resource_factory": lambda: spying_resource([])[0]},
    ]
    across = []
    with ThreadPoolExecutor(8) as threads:
        jobs = [threads.submit(work, mark) for mark in range(8)]
        try:
            for swap in range(60):
                rmm_ext.reinitialize(**kinds[swap % len(kinds)])
                across.append(marked(1000, swap))
                rmm_ext.trim()
                for mark, before in enumerate(rounds.copy()):  # each thread meets each resource
                    while rounds[mark] == before and not jobs[mark].done():
                        time.sleep(0.001)
        finally:
            stop.set()
    assert [job.result() for job in jobs] == [True] * 8
    assert all(has_mark(block, swap) for swap, block in enumerate(across))
    across.clear()
    rmm_ext.reinitialize()
    assert (torch.cuda.memory_allocated(), simcuda.used(0)) == (0, 0)


def test_a_python_resource_that_is_replaced_while_a_thread_waits_for_the_gil_is_not_used():
    def swap():
        rmm_ext.reinitialize(resource_factory=lambda: spying_resource([])[0])

    def work():
        while not stop.is_set():
            tensor(100)

    use_with_torch()
    tensor(1)
    stop = threading.Event()
    with ThreadPoolExecutor(3) as threads:
        jobs = [threads.submit(work) for _ in range(3)]
        try:
            for _ in range(500):
                swap()
        finally:
            stop.set()
    assert [job.result() for job in jobs] == [None] * 3
    assert simcuda.used(0) == 0


def test_a_collection_in_the_middle_of_a_free_frees_more_without_deadlock():
    log = []
    use_with_torch(resource_factory=lambda: spying_resource(log)[0])
    first = tensor(512)
    gc.collect(0)
    gc.disable()
    cycle = [tensor(1024)]
    cycle.append(cycle)
    del cycle, log[:], first
    assert [(action, size) for action, _, size in log] == [("free", 512), ("free", 1024)]


def exit_status(child):
    deadline = time.monotonic() + 30
    while time.monotonic() < deadline:
        if (result := os.waitpid(child, os.WNOHANG))[0]:
            return os.waitstatus_to_exitcode(result[1])
        time.sleep(0.002)
    os.kill(child, signal.SIGKILL)
    return "hung"


def test_a_fork_exits_cleanly_while_other_threads_hold_our_locks():
    use_with_torch()
    blocks = [marked(MiB, 9), rmm.DeviceBuffer(size=MiB)]
    pool, stop = rmm.mr.get_per_device_resource(0), threading.Event()

    def churn():  # mapping and unmapping keep the pool's lock for most of the time
        while not stop.is_set():
            tensor(400 * MiB)
            pool.trim()

    with ThreadPoolExecutor(2) as threads:
        churning = [threads.submit(churn) for _ in range(2)]
        try:
            statuses = []
            for _ in range(10):
                if not (child := os.fork()):
                    status = 1
                    try:
                        blocks.clear()
                        for use in (lambda: pool.allocate(1), rmm_ext.trim, rmm_ext.reinitialize):
                            with pytest.raises(RuntimeError, match="forked child.*spawn"):
                                use()
                        status = 0
                    finally:
                        os._exit(status)
                statuses.append(exit_status(child))
        finally:
            stop.set()
    assert [job.result() for job in churning] == [None, None]
    assert statuses == [0] * 10
    assert has_mark(blocks[0], 9)


def test_a_fork_can_load_the_allocator_while_another_thread_is_compiling_it(monkeypatch):
    parent, load = os.getpid(), builder.load
    compiling, forked = threading.Event(), threading.Event()

    def load_slowly():
        if os.getpid() == parent:
            compiling.set()
            forked.wait()
        return load()

    monkeypatch.setattr(builder, "load", load_slowly)
    builder.build()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(rmm_torch_allocator.allocator)
        compiling.wait()
        if not (child := os.fork()):
            status = 1
            try:
                use_with_torch()
                status = int(not has_mark(marked(MiB, 4), 4))
            finally:
                os._exit(status)
        forked.set()
    assert exit_status(child) == 0


@pytest.mark.gpu
def test_data_loader_workers_leave_the_pool_alone():
    use_with_torch()
    kept = marked(MiB, 3)
    options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 60}
    batches = iter(torch.utils.data.DataLoader(range(8), batch_size=4, **options))
    workers = multiprocessing.active_children()
    assert [batch.cuda().cpu().tolist() for batch in batches] == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert [worker.exitcode for worker in workers] == [0, 0]
    assert has_mark(kept, 3)


def test_abuse_of_torchs_raw_interface_is_an_error_and_corrupts_nothing():
    use_with_torch()
    allocate, delete = torch.cuda.caching_allocator_alloc, torch.cuda.caching_allocator_delete
    kept, theirs = marked(MiB, 5), rmm.DeviceBuffer(size=MiB)
    delete(allocate(0))
    for size in (2**62, 2**63 - 512, 2**63 - 1):
        with pytest.raises(torch.OutOfMemoryError):
            allocate(size)
    delete(freed := allocate(MiB))
    for pointer in (freed, theirs.ptr, kept.data_ptr() + 512, 12345):
        with pytest.raises((RuntimeError, ValueError), match="not a live PyTorch block"):
            delete(pointer)
    assert has_mark(kept, 5)
    assert (rmm_ext.stats().live_bytes, allocate(MiB)) == (2 * MiB, freed)


def test_abuse_of_rmms_raw_interface_is_an_error_and_corrupts_nothing(capfd):
    pool = new_pool()
    kept = pool.allocate(MiB)
    for size in (2**63 - 1, 2**63, 2**64 - 1):
        with pytest.raises(MemoryError, match="cannot allocate .* EiB"):
            pool.allocate(size)
    pool.deallocate(freed := pool.allocate(MiB), MiB)
    for pointer in (freed, kept + 512, 12345):
        with pytest.raises(ValueError, match="not a live block"):
            pool.deallocate(pointer, MiB)
    rmm.mr.LimitingResourceAdaptor(pool, GiB).deallocate(freed, 0)  # C++ frees cannot throw
    assert "This free is ignored" in capfd.readouterr().err
    assert (pool.stats().live_bytes, pool.allocate(MiB)) == (MiB, freed)


def test_a_sticky_error_is_reported_and_frees_still_return():
    use_with_torch()
    blocks = [tensor(4 * MiB), tensor(4 * MiB)]
    blocks[0].record_stream(torch.cuda.Stream())
    pool = rmm.mr.get_per_device_resource(0)
    simcuda.sticky_error()
    blocks.clear()
    assert torch.cuda.memory_allocated() == 0
    for use in (lambda: tensor(GiB), lambda: pool.allocate(GiB), rmm_ext.trim):
        with pytest.raises(RuntimeError, match="(?i)illegal"):
            use()
    with pytest.raises(rmm_ext.CudaError, match="must be restarted") as raised:
        rmm_ext.trim()
    assert (raised.value.status, raised.value.device) == (simcuda.ILLEGAL_ADDRESS, 0)
    assert torch.cuda.memory_reserved() == simcuda.used(0) > 0


@pytest.mark.simulated(devices=1, lazy=True)
def test_a_hundred_thousand_steps_leave_no_wear():
    use_with_torch()
    driver.select(0)
    pool, chance = rmm.mr.get_per_device_resource(0), random.Random(1)
    lingering, readings, touched = [None] * 8, [], set()
    for step in range(100_000):
        handle = simcuda.create_stream()
        stream = on(handle)
        sizes = [chance.randrange(1, limit) for limit in (MiB, 40 * MiB, 400 * MiB)]
        blocks = [(pool.allocate(size, stream), size) for size in sizes]
        simcuda.enqueue(handle)
        if step == 0:
            origin = blocks[0][0]  # so that the count does not depend on where the range lies
        for pointer, size in blocks:
            touched |= {(pointer - origin) // GiB, (pointer + size - origin) // GiB}
            pool.deallocate(pointer, size, stream)
        if step % 10 == 0:
            block = lingering[chance.randrange(8)] = tensor(chance.randrange(1, 200 * MiB))
            block.record_stream(torch.cuda.ExternalStream(handle))
        simcuda.destroy_stream(handle)
        if step % 4 == 0:
            simcuda.finish()
        if step % 100 == 0:
            counts = simcuda.live_events(), simcuda.mappings(), simcuda.reserved_addresses()
            readings.append((*counts, resident_bytes(), len(touched)))
    early, late = (
        [max(column) for column in zip(*part, strict=True)]
        for part in (readings[:500], readings[500:])
    )
    assert pool.stats().page_moves > 1000
    assert pool.stats().peak_held_bytes < 4 * pool.stats().peak_live_bytes  # the GPU lags 4 steps
    assert late[0] <= early[0] + 2
    assert late[1] <= 16_384  # old addresses stay mapped up to this bound
    assert late[2] == early[2]
    assert late[3] - early[3] < MiB
    assert late[4] * GiB < late[2] / 4  # the moves would go through all of it if none were reused
