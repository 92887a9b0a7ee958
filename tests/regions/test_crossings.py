"""Pauses and overflow where they meet MemPools, graphs, replaced pools and settings."""

import ctypes

import pytest
import torch

import rmm_ext
import simcuda
from pytorch.helpers import MIB, block, use_ours
from regions.helpers import during_next_wait, is_mapped, mark_of, marked
from support.driver import in_thread

pytestmark = pytest.mark.simulated(devices=1, gib=4)


def in_pool(pool, size):
    with torch.cuda.use_mem_pool(pool):
        return block(size)


@pytest.mark.parametrize("replaced", [False, True])
def test_the_gaps_of_a_paused_segment_serve_nobody(replaced):
    use_ours(maximum_pool_size=100 * MIB)
    pool = torch.cuda.MemPool(use_on_oom=True)
    with rmm_ext.region("a"):
        in_pool(pool, 90 * MIB)
    rmm_ext.pause("a", keep=False)
    if replaced:
        rmm_ext.reinitialize(maximum_pool_size=100 * MIB)
        with rmm_ext.region("a"):
            assert is_mapped(in_pool(pool, 10 * MIB))
    _filler = block(60 * MIB)
    with pytest.raises(torch.OutOfMemoryError):
        block(80 * MIB)


def test_a_mem_pool_returns_to_the_gpu_once_there_is_room():
    use_ours(maximum_pool_size=100 * MIB, overflow=100 * MIB)
    filler, pool = block(100 * MIB), torch.cuda.MemPool()
    with pytest.warns(RuntimeWarning, match="host memory"):
        assert simcuda.on_host(in_pool(pool, 40 * MIB).data_ptr())
    del filler
    assert not simcuda.on_host(in_pool(pool, 40 * MIB).data_ptr(), 40 * MIB)


@pytest.mark.parametrize("trimmed", [False, True])
def test_overflow_gives_the_initial_size_back_unless_it_was_trimmed(trimmed):
    use_ours(initial_pool_size=80 * MIB, maximum_pool_size=100 * MIB, overflow=100 * MIB)
    with pytest.warns(RuntimeWarning, match="host memory"):
        block(150 * MIB)
    if trimmed:
        rmm_ext.trim()
    assert rmm_ext.stats().held_bytes == (0 if trimmed else 80 * MIB)


@pytest.mark.simulated(devices=1, gib=4, lazy=True)
def test_the_accounts_are_right_while_a_paused_graph_dies():
    use_ours()
    weights, graph = block(100 * MIB), torch.cuda.CUDAGraph()
    with rmm_ext.region("a"), torch.cuda.graph(graph):
        block(300 * MIB).zero_()
    rmm_ext.pause("a", keep=False)
    weights.zero_()
    del graph
    found = rmm_ext.explain()
    assert (found.live_bytes["torch"], found.graph_bytes) == (100 * MIB, 0)
    assert torch.cuda.memory_reserved() == 100 * MIB


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_the_host_forgets_dead_graphs():
    class Heap(ctypes.Structure):
        _fields_ = tuple((name, ctypes.c_size_t) for name in "abcdefghij")

    def capture(count):
        for _ in range(count):
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                block(8 * MIB)
        return heap().e + heap().h  # mapped, and in use

    heap = ctypes.CDLL(None).mallinfo2
    heap.restype = Heap
    use_ours()
    assert -capture(150) + capture(150) < 150 * 5000


def test_the_error_is_about_the_segment_that_a_mem_pool_needed():
    use_ours(maximum_pool_size=40 * MIB)
    _filler = block(30 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match="Raise maximum_pool_size to more than 50"):
        in_pool(torch.cuda.MemPool(), 3 * MIB)


@pytest.mark.parametrize("recording", [False, True])
def test_recording_changes_no_wait(recording):
    use_ours()
    torch.cuda.memory._record_memory_history("all" if recording else None)
    pool = torch.cuda.MemPool()
    in_pool(pool, 100 * MIB)
    _survivor = in_pool(pool, 2 * MIB)
    before = simcuda.calls("cuCtxSynchronize")
    del pool
    torch.cuda.empty_cache()
    assert simcuda.calls("cuCtxSynchronize") - before == 2


@pytest.mark.simulated(devices=1, gib=4, compute=True)
def test_other_threads_allocate_and_free_while_a_pause_and_a_resume_copy():
    use_ours()
    with rmm_ext.region("a"):
        tensors = [marked(6 * MIB, mark) for mark in range(8)]
    served = []

    def meanwhile():
        served.append(in_thread(lambda: is_mapped(block(30 * MIB))))
        del tensors[1:4]

    for change, waits_before_the_copy in (rmm_ext.pause, 2), (rmm_ext.resume, 1):
        with during_next_wait(meanwhile, after=waits_before_the_copy):
            change("a")
    assert served == [True, True]
    assert [mark_of(tensor) for tensor in tensors] == [0, 7]
