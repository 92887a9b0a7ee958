import os

import pytest
import rmm
import torch

import rmm_ext
import simcuda
from pytorch.helpers import (
    GIB,
    MIB,
    OtherAllocator,
    block,
    in_fork,
    overlap,
    same_under_both,
    span,
    use_ours,
)
from rmm_ext.allocators.torch import rmm_torch_allocator
from support.driver import in_thread


def holds(pool, tensor):
    ranges = [(segment["address"], segment["total_size"]) for segment in pool.snapshot()]
    return any(overlap(span(tensor), extent) for extent in ranges)


@pytest.mark.gpu
def test_a_pool_takes_this_threads_allocations_and_counts_its_users(resource):
    def scenario():
        torch.cuda.init()
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            inside, users = block(MIB), pool.use_count()
            other = in_thread(lambda: block(MIB))
        held = [holds(pool, tensor) for tensor in (inside, other, block(MIB))]
        return users, pool.use_count(), held

    assert same_under_both(scenario, **resource) == (2, 1, [True, False, False])


@pytest.mark.gpu
def test_a_pool_with_another_allocator_takes_and_returns_its_memory_there(either_allocator):
    block(1)
    source = OtherAllocator()
    pool = torch.cuda.MemPool(source.allocator)
    with torch.cuda.use_mem_pool(pool):
        tensors = [block(size) for size in (100, 200, 30 * MIB)]
        with pytest.raises(torch.OutOfMemoryError):
            block(2**42)
    tensors[0].zero_()  # a launch raises any error that the runtime still holds
    assert {s["address"]: s["total_size"] for s in pool.snapshot()} == source.live
    assert len(source.live) == 2
    assert all(holds(pool, tensor) for tensor in tensors)
    del tensors
    torch.cuda.empty_cache()
    assert len(source.live) == 2
    del pool
    assert source.live == {}


@pytest.mark.simulated(devices=1, gib=1)
def test_frees_complete_while_a_pool_is_in_use(resource):
    def churn():
        for _ in range(30):
            block(100 * MIB).record_stream(side)

    use_ours(**resource)
    side = torch.cuda.Stream()
    with torch.cuda.use_mem_pool(_pool := torch.cuda.MemPool()):
        churn()
        in_thread(churn)  # as a backward pass does, outside the pool
    assert torch.cuda.max_memory_reserved() < 500 * MIB


@pytest.mark.simulated(devices=1, gib=1)
def test_idle_pages_are_given_up_for_another_allocator():
    use_ours()
    block(800 * MIB)
    source = OtherAllocator()
    with torch.cuda.use_mem_pool(_pool := torch.cuda.MemPool(source.allocator)):
        assert block(800 * MIB).data_ptr() in source.live


@pytest.mark.gpu
def test_a_forked_child_can_drop_a_pool():
    use_ours()
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        block(MIB)
    if (child := os.fork()) == 0:
        del pool
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.simulated(devices=1, gib=1)
def test_use_on_oom(either_allocator):
    torch.cuda.init()
    pool = torch.cuda.MemPool(use_on_oom=True)
    with torch.cuda.use_mem_pool(pool):
        block(600 * MIB)
    assert holds(pool, block(500 * MIB))


@pytest.mark.simulated(devices=1, gib=1)
@pytest.mark.parametrize("take", [block, lambda size: rmm.DeviceBuffer(size=size)])
def test_a_pool_keeps_its_empty_segments_until_a_request_would_fail(take):
    use_ours()
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        kept = block(MIB)
        block(600 * MIB)
    torch.cuda.empty_cache()
    assert len(pool.snapshot()) == 2
    take(500 * MIB)
    assert [segment["address"] for segment in pool.snapshot()] == [kept.data_ptr()]


@pytest.mark.simulated(devices=1, gib=1)
def test_a_pool_keeps_the_memory_of_a_dead_tensor_that_a_graph_uses(either_allocator):
    torch.cuda.init()
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        tensor = block(600 * MIB)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tensor.zero_()
    address = tensor.data_ptr()
    del tensor
    with pytest.raises(torch.OutOfMemoryError):
        block(500 * MIB)
    assert [segment["address"] for segment in pool.snapshot()] == [address]
    graph.replay()


@pytest.mark.simulated(devices=1, gib=1)
def test_a_graph_pins_no_later_segment_of_a_pool_and_none_once_it_is_dead():
    use_ours()
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        tensor = block(300 * MIB)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tensor[:8].zero_()
    with torch.cuda.use_mem_pool(pool):
        for size in range(100, 700, 50):
            block(size * MIB)
    block(700 * MIB)
    assert [segment["address"] for segment in pool.snapshot()] == [tensor.data_ptr()]
    del tensor, graph
    block(1000 * MIB)


@pytest.mark.simulated(devices=1, mib=256, compute=True)
@pytest.mark.parametrize("kind", ["pool", "dead pool", "dead graph"])
def test_survivors_do_not_pin_the_gaps_of_their_segment(kind):
    use_ours()
    scattered = [block(40 * MIB) for _ in range(6)][::2]  # so that the segment is put together
    torch.cuda.synchronize()
    del scattered[1]
    owner = torch.cuda.CUDAGraph() if kind == "dead graph" else torch.cuda.MemPool()
    with (torch.cuda.graph if kind == "dead graph" else torch.cuda.use_mem_pool)(owner):
        block(160 * MIB)[:8].zero_()
        row = [block(size) for size in (3 * MIB + 512, 70 * MIB, 5 * MIB, 70 * MIB, 4 * MIB)]
    survivors = [tensor.fill_(mark) for mark, tensor in enumerate(row[::2])]
    del row
    if kind != "pool":
        del owner
    block(140 * MIB).fill_(9)
    assert [tensor.cpu().unique().tolist() for tensor in survivors] == [[0], [1], [2]]
    segments = [s for s in torch.cuda.memory_snapshot() if s["segment_pool_id"] != (0, 0)]
    assert sum(segment["allocated_size"] for segment in segments) == 12 * MIB + 512
    assert sum(segment["total_size"] for segment in segments) < 32 * MIB
    survivors = scattered = owner = None
    torch.cuda.empty_cache()
    assert simcuda.used(0) == torch.cuda.memory_reserved() == 0


@pytest.mark.gpu
def test_a_tensor_that_grows_in_a_pool_leaves_no_trail_of_segments():
    use_ours()
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        for turn in range(1, 41):
            tensor = block(turn * 12 * MIB)
    assert holds(pool, tensor)
    assert torch.cuda.max_memory_reserved() < 3 * tensor.numel()


@pytest.mark.gpu
def test_no_split_gives_each_tensor_a_segment(either_allocator):
    torch.cuda.init()
    pool = torch.cuda.MemPool(no_split=True)
    with torch.cuda.use_mem_pool(pool):
        _kept = [block(4 * MIB) for _ in range(3)]
    assert [len(segment["blocks"]) for segment in pool.snapshot()] == [1, 1, 1]


@pytest.mark.gpu
def test_our_allocator_in_a_pool_while_we_are_the_global_one():
    use_ours()
    torch.cuda.init()
    pool = torch.cuda.MemPool(rmm_torch_allocator.allocator())
    with torch.cuda.use_mem_pool(pool):
        tensor = block(32 * MIB)
    assert holds(pool, tensor)
    assert torch.cuda.memory_allocated() == rmm_ext.stats().live_bytes == 32 * MIB


def pool_under_pytorchs_allocator(**options):
    """Our memory in a program that has already used PyTorch's allocator."""
    block(1)
    rmm_ext.reinitialize(devices=0, **options)
    return torch.cuda.MemPool(rmm_torch_allocator.allocator())


@pytest.mark.gpu
def test_under_pytorchs_allocator_a_pool_draws_on_ours():
    pool = pool_under_pytorchs_allocator()
    with torch.cuda.use_mem_pool(pool):
        tensor = block(32 * MIB)
    assert torch.cuda.get_allocator_backend() == "native"
    assert torch.accelerator.memory_allocated() == rmm_ext.stats().live_bytes == 32 * MIB
    del tensor, pool
    rmm_ext.trim()
    assert rmm_ext.stats().held_bytes == 0


@pytest.mark.gpu
def test_under_pytorchs_allocator_a_fork_that_sends_a_tensor_gets_an_error_and_lives():
    with torch.cuda.use_mem_pool(_pool := pool_under_pytorchs_allocator()):
        storage = block(MIB).untyped_storage()

    def send():
        with pytest.raises(RuntimeError) as caught:
            storage._share_cuda_()
        return str(caught.value)

    assert "CUDA" in in_fork(send)


@pytest.mark.simulated(devices=1, gib=1)
def test_under_pytorchs_allocator_running_out_is_pytorchs_own_error():
    pool = pool_under_pytorchs_allocator()
    with torch.cuda.use_mem_pool(pool):
        with pytest.raises(torch.OutOfMemoryError, match="reserved by PyTorch but unallocated"):
            block(2 * GIB)
        assert holds(pool, block(MIB))
    assert torch.cuda.memory_stats()["num_ooms"] == 1


@pytest.mark.simulated(devices=1, lazy=True)
def test_under_pytorchs_allocator_a_free_waits_for_every_stream_as_cuda_free_does():
    pool, side = pool_under_pytorchs_allocator(), torch.cuda.Stream().cuda_stream
    with torch.cuda.use_mem_pool(pool):
        old = span(block(32 * MIB))
    work = simcuda.enqueue(side, *old)
    del pool
    buffer = rmm.DeviceBuffer(size=32 * MIB)
    assert not overlap((buffer.ptr, buffer.size), old) or simcuda.ordered(side, work, 0)


@pytest.mark.gpu
def test_under_pytorchs_allocator_a_pool_can_grow_during_a_capture():
    pool, graph = pool_under_pytorchs_allocator(), torch.cuda.CUDAGraph()
    rmm.DeviceBuffer(size=64 * MIB)  # idle memory of another stream, which tempts a fence
    with torch.cuda.graph(graph, pool=pool.id):
        output = block(32 * MIB).zero_()
    graph.replay()
    assert holds(pool, output)
    assert rmm_ext.stats().live_bytes == 32 * MIB
