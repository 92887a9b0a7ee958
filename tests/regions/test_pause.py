"""Pausing and resuming."""

import ctypes
import gc
import random
import subprocess
import sys
import threading

import pytest
import rmm
import torch

import rmm_ext
import simcuda
from core.helpers import on
from pytorch.helpers import GIB, MIB, RESOURCES, block, use_ours
from regions.helpers import during_next_wait, is_mapped, mark_of, marked
from rmm_ext import pause, region, resume
from support.lagging import Hold

one_gpu = pytest.mark.simulated(devices=1, gib=1, compute=True)
no_values = pytest.mark.simulated(devices=1, gib=8)


@pytest.mark.gpu(compute=True)
@pytest.mark.parametrize("name", ["engine", None])
def test_tensors_views_buffers_and_graphs_work_again(name):
    use_ours()
    with region("engine"):
        weights = torch.arange(3 * MIB, device="cuda")
        view, buffer = weights[5:10], rmm.DeviceBuffer.to_device(b"frame")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = (weights + 1) * 2
    address, held = weights.data_ptr(), rmm_ext.stats().held_bytes

    released = pause(name)
    assert released >= 72 * MIB
    assert rmm_ext.stats().held_bytes == held - released
    assert pause(name) == 0
    resume(name)
    resume(name)

    assert rmm_ext.stats().paused_bytes == 0
    assert (weights.data_ptr(), view.tolist()) == (address, [5, 6, 7, 8, 9])
    assert buffer.tobytes() == b"frame"
    weights += 1
    graph.replay()
    assert torch.equal(result.cpu(), (torch.arange(3 * MIB) + 2) * 2)


@pytest.mark.gpu(compute=True, lazy=True)
def test_queued_work_is_waited_for():
    use_ours()
    with region("a"):
        tensor = torch.zeros(1000, device="cuda")
    torch.cuda.synchronize()
    stream = torch.cuda.Stream()
    hold = Hold(stream.cuda_stream)
    with torch.cuda.stream(stream):
        tensor += 7
    assert hold.is_running()
    pause("a")
    resume("a")
    assert tensor.cpu().tolist() == [7] * 1000


@pytest.mark.simulated(devices=2, lazy=True)
def test_so_is_a_peer_s():
    use_ours()
    tensor = block(MIB, "cuda:0")
    block(1, "cuda:1")
    stream = torch.cuda.Stream(1).cuda_stream
    with torch.cuda.device(1):
        work = simcuda.enqueue(stream, tensor.data_ptr(), MIB)
    pause(device=0, keep=False)
    assert simcuda.finished(work)


@one_gpu
def test_another_process_can_have_all_of_it_and_a_resume_can_be_tried_again():
    use_ours()
    trainer = marked(60 * MIB, 1)
    with region("a"):
        engine = marked(40 * MIB, 2)
    block(100 * MIB)
    assert pause() == 200 * MIB
    assert (simcuda.used(0), simcuda.mappings(), simcuda.host_used()) == (0, 0, 100 * MIB)

    simcuda.take(0, GIB - 80 * MIB)
    with pytest.raises(MemoryError, match=r"needs 100\.00 MiB.*80\.00 MiB free.*still paused"):
        resume()
    assert (simcuda.used(0), rmm_ext.stats().paused_bytes) == (0, 100 * MIB)
    resume("a")
    assert (mark_of(engine), is_mapped(trainer)) == (2, False)
    simcuda.take(0, -20 * MIB)
    resume()
    assert mark_of(trainer) == 1


@pytest.mark.simulated(devices=1, gib=1, host_mib=50, compute=True)
def test_a_host_without_room_changes_nothing():
    use_ours()
    first, second = marked(30 * MIB, 1), region("a")(marked)(30 * MIB, 2)
    block(100 * MIB)
    before = rmm_ext.stats()
    with pytest.raises(MemoryError, match=r"host has no room.*keep=False"):
        pause()
    assert (rmm_ext.stats(), simcuda.host_used()) == (before, 0)
    assert (mark_of(first), mark_of(second)) == (1, 2)
    assert pause(keep=False) == before.held_bytes


@no_values
@pytest.mark.parametrize("cap", ["maximum", "fraction", "initial"])
def test_paused_memory_leaves_its_room_under_a_cap_and_idle_pages_yield_to_a_resume(cap):
    use_ours(
        maximum_pool_size=None if cap == "fraction" else GIB,
        initial_pool_size=GIB if cap == "initial" else None,
    )
    if cap == "fraction":
        torch.cuda.set_per_process_memory_fraction(1 / 8)
    cache = region("cache")(block)(800 * MIB)
    pause("cache", keep=False)
    batch = block(800 * MIB)
    with pytest.raises(MemoryError, match="maximum_pool_size or the memory fraction leaves"):
        resume("cache")
    assert torch.cuda.memory_reserved() >= torch.cuda.memory_allocated() == 800 * MIB
    del batch
    resume("cache")
    assert is_mapped(cache)
    assert simcuda.peak(0) <= GIB


@one_gpu
def test_only_live_granules_are_copied_and_what_is_freed_meanwhile_does_not_come_back():
    use_ours()
    with region("a"):
        tensors = [marked(10 * MIB, mark) for mark in range(10)]
        buffer = rmm.DeviceBuffer(size=10 * MIB)
    del tensors[::2]
    pause("a")
    assert simcuda.host_used() == rmm_ext.stats().paused_bytes == 60 * MIB
    del tensors[1:-1], buffer
    assert rmm_ext.stats().paused_bytes == 20 * MIB
    assert sum(segment["total_size"] for segment in torch.cuda.memory_snapshot()) == 20 * MIB
    assert torch.cuda.memory_reserved() == torch.cuda.memory_allocated() == 0
    resume("a")
    assert torch.cuda.memory_reserved() == torch.cuda.memory_allocated() == 20 * MIB
    assert ([mark_of(tensor) for tensor in tensors], simcuda.used(0)) == ([1, 9], 20 * MIB)

    pause("a")
    tensors.clear()
    torch.cuda.empty_cache()
    assert simcuda.host_used() == torch.cuda.memory_reserved() == 0


@no_values
def test_a_free_that_waits_for_a_stream_and_a_mem_pool_s_spare_segments_are_not_saved():
    use_ours()
    pool, stream = torch.cuda.MemPool(), torch.cuda.Stream()
    with torch.cuda.use_mem_pool(pool):
        kept = block(20 * MIB)
        block(100 * MIB)
    block(50 * MIB).record_stream(stream)
    pause()
    assert (simcuda.used(0), simcuda.host_used()) == (0, 20 * MIB)
    del kept
    with torch.cuda.use_mem_pool(pool), pytest.raises(RuntimeError, match="is paused"):
        block(5 * MIB)


@no_values
def test_what_another_library_freed_in_a_capture_comes_back_for_the_graph():
    use_ours()
    graph = torch.cuda.CUDAGraph()
    with region("a"), torch.cuda.graph(graph):
        stream = torch.cuda.current_stream().cuda_stream
        scratch = rmm.DeviceBuffer(size=30 * MIB, stream=on(stream))
        simcuda.enqueue(stream, pointer := scratch.ptr, scratch.size)
        del scratch
    pause("a")
    assert simcuda.owner(pointer) == -1
    resume("a")
    graph.replay()
    assert simcuda.owner(pointer) == 0


@pytest.mark.gpu
def test_allocating_while_paused_is_refused():
    use_ours()
    with region("a"):
        kept = block(100)
    pause("a")
    before = rmm_ext.stats()
    for allocate in (block, lambda size: rmm.DeviceBuffer(size=size)):
        with region("a"), pytest.raises(RuntimeError, match=r'"a" is paused.*resume\("a"\)'):
            allocate(100)
    assert rmm_ext.stats() == before
    block(100)
    pause()
    with pytest.raises(RuntimeError, match=r"the pool is paused.*resume\(\)"):
        block(100)
    assert is_mapped(region("new")(block)(100))
    resume()
    assert region("a")(block)(100).data_ptr() != kept.data_ptr()


@pytest.mark.gpu
@pytest.mark.parametrize("wrapped", [False, True])
def test_so_is_it_in_a_region_that_was_empty(wrapped):
    use_ours()
    block(100)
    if wrapped:
        pool = rmm.mr.get_current_device_resource()
        rmm.mr.set_current_device_resource(rmm.mr.StatisticsResourceAdaptor(pool))
    with region("a"):
        assert pause("a") == 0
        with pytest.raises(RuntimeError, match='"a" is paused'):
            block(100)
        resume("a")
        block(100)


@pytest.mark.gpu
def test_an_unknown_name_and_a_capture_are_refused():
    use_ours()
    kept = region("weights")(block)(100), region("cache")(block)(100)
    for action in (pause, resume):
        with pytest.raises(ValueError, match=r'no region "optimizer".*"weights"'):
            action("optimizer")
    pause("cache")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kept[0].zero_()
        for action in (pause, resume):
            with pytest.raises(RuntimeError, match="being captured"):
                action()
    graph.replay()
    assert rmm_ext.stats().paused_bytes == 2 * MIB


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["rmm", "plain"])
def test_another_resource_is_refused(kind):
    use_ours(**RESOURCES[kind])
    region("a")(block)(100)
    for action in (pause, resume):
        with pytest.raises(RuntimeError, match="Only rmm_ext's pool"):
            action("a")


@no_values
def test_tensors_outside_the_pool_do_not_go_unmentioned():
    rmm_ext.reinitialize()
    block(100)
    with pytest.warns(RuntimeWarning, match="its own allocator"):
        pause()


@no_values
def test_a_pause_takes_all_but_what_came_from_cuda_malloc_and_says_so():
    use_ours()
    paged = block(64 * MIB)
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    plain, in_region = block(30 * MIB), region("a")(block)(100 * MIB)
    with pytest.warns(RuntimeWarning, match=r"30\S* MiB of live memory on GPU 0 was not paused"):
        assert pause(keep=False) == 164 * MIB
    assert simcuda.used(0) == 30 * MIB
    resume()
    assert all(map(is_mapped, (paged, plain, in_region)))


def tangle(seed, steps, live):
    """Blocks of every size on two streams, so that pages are stitched, moved and stranded."""
    chance, streams = random.Random(seed), [torch.cuda.current_stream(), torch.cuda.Stream()]
    for _ in range(steps):
        with torch.cuda.stream(chance.choice(streams)):
            mark = chance.randrange(256)
            live.append((marked(32 + int(2 ** chance.uniform(17, 24.5)), mark), mark))
        if len(live) > 8:
            live.pop(chance.randrange(8))


def is_intact(live):
    return all(mark_of(tensor) == mark for tensor, mark in live)


@pytest.mark.simulated(devices=1, mib=300, compute=True)
def test_a_tangled_pool_survives_and_gives_everything_back():
    use_ours()
    live = []
    for seed in range(8):
        tangle(seed, 40, live)
        rmm_ext.trim()
        simcuda.take(0, rest := 300 * MIB - simcuda.used(0) - 146 * MIB)
        row = [block(24 * MIB) for _ in range(6)]
        del row[::2]
        live.append((marked(50 * MIB, 1), 1))  # on a full card, out of those gaps
        simcuda.take(0, -rest)
        pause()
        assert simcuda.used(0) == simcuda.mappings() == 0
        del row, live[0]
        resume()
        assert is_intact(live)
        live.pop()
    assert rmm_ext.stats().page_moves > 0
    live.clear()
    rmm_ext.trim()
    assert simcuda.used(0) == 0


@pytest.mark.simulated(devices=1, mib=200, compute=True)
@pytest.mark.parametrize("status", [simcuda.OUT_OF_MEMORY, 999])
@pytest.mark.parametrize(
    ("action", "function"),
    [(pause, f"cu{name}") for name in ("MemHostAlloc", "CtxSynchronize", "MemcpyDtoHAsync")]
    + [(pause, "cuMemUnmap"), (resume, "cuMemcpyHtoDAsync"), (resume, "cuCtxSynchronize")]
    + [(resume, f"cuMem{name}") for name in ("GetInfo", "Create", "Map", "SetAccess")],
)
def test_a_fault_at_any_call_leaves_all_or_none(action, function, status):
    use_ours()
    live = [(marked(3 * MIB, 1), 1), (block(4 * MIB), None), (marked(MIB, 2), 2)]
    live += [(region("a")(marked)(3 * MIB, 3), 3)]
    del live[1]
    for nth in range(1, 100):
        if action is resume:
            pause()
        simcuda.fail(function, nth, status)
        try:
            action()
            is_paused = action is pause
        except (MemoryError, rmm_ext.CudaError):
            is_paused = action is resume
        was_reached = not simcuda.clear_failures()
        assert {is_mapped(tensor) for tensor, _ in live} == {not is_paused}
        assert (simcuda.used(0) == 0) == is_paused
        assert simcuda.host_used() == rmm_ext.stats().host_copy_bytes
        resume()
        rmm_ext.trim()  # so that the next pause pins again
        assert is_intact(live)
        if not was_reached:
            break
    assert 1 < nth < 99


@one_gpu
def test_pages_that_cannot_be_unmapped_go_later(capfd):
    use_ours()
    live = [(marked(MIB, 1), 1), (region("a")(marked)(MIB, 2), 2)]
    simcuda.fail("cuMemUnmap", nth=2, status=999, times=2)
    assert pause() == 2 * MIB
    assert "stay allocated" in capfd.readouterr().err
    assert pause() == 2 * MIB
    resume()
    assert is_intact(live)


@no_values
def test_a_pool_that_is_replaced_while_paused_can_resume_or_go():
    use_ours()
    first, second = marked(MIB, 1), region("a")(marked)(MIB, 2)
    pause()
    rmm_ext.reinitialize(pool_allocator=False)
    del first
    assert simcuda.host_used() == 2 * MIB
    resume()
    assert mark_of(second) == 2
    del second
    assert simcuda.used(0) == simcuda.reserved_addresses() == torch.cuda.memory_reserved() == 0


@no_values
def test_another_thread_goes_on_beside_a_region_that_pauses():
    use_ours()
    tensor, stop, made = region("a")(marked)(MIB, 1), threading.Event(), []

    def work():
        while not stop.is_set() or not made:
            made.append(mark_of(marked(3 * MIB, 2)))

    thread = threading.Thread(target=work)
    thread.start()
    for _ in range(50):
        pause("a")
        resume("a")
    stop.set()
    thread.join()
    assert (mark_of(tensor), set(made)) == (1, {2})


@no_values
def test_a_large_block_is_not_pinned_by_its_neighbours_after_a_resume():
    use_ours()
    before, large, after = block(13 * MIB + 512), block(GIB + 512), block(13 * MIB + 512)
    pause(keep=False)
    creates = simcuda.calls("cuMemCreate")
    resume()
    assert simcuda.calls("cuMemCreate") - creates == 2 + GIB // (128 * MIB)
    del large
    rmm_ext.trim()
    assert simcuda.used(0) <= before.nbytes + after.nbytes + 6 * MIB


@no_values
def test_a_process_may_end_while_paused():
    script = """
import rmm, torch, rmm_ext
rmm_ext.setup()
with rmm_ext.region("a"), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    tensor = torch.zeros(10, device="cuda")
buffer = rmm.DeviceBuffer(size=10)
assert rmm_ext.pause()
"""
    ended = subprocess.run([sys.executable, "-c", script], capture_output=True, check=False)
    assert (ended.returncode, ended.stderr) == (0, b"")


def heap_bytes():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = type(
        "Info", (ctypes.Structure,), {"_fields_": [("n", ctypes.c_size_t * 10)]}
    )
    counts = mallinfo().n
    return counts[4] + counts[7]  # mapped apart, and in use in the arenas


@no_values
def test_a_thousand_cycles_leak_nothing():
    use_ours()
    tensor = region("a")(marked)(MIB, 1)

    def cycle_and_count(cycles):
        for name in ["a", None] * (cycles // 2):
            region("a")(block)(3 * MIB)
            pause(name)
            resume(name)
        gc.collect()
        counts = (simcuda.mappings, simcuda.reserved_addresses, simcuda.live_events)
        return simcuda.used(0), simcuda.host_used(), *(count() for count in counts)

    before, heap = cycle_and_count(300), heap_bytes()
    assert cycle_and_count(700) == before
    assert heap_bytes() - heap < 700 * 16  # less than the smallest allocation a cycle
    assert mark_of(tensor) == 1


@pytest.mark.simulated(devices=1, lazy=True)
@pytest.mark.parametrize("action", [pause, resume])
def test_the_work_that_is_waited_for_may_itself_wait_for_a_thread_that_allocates(action):
    """As a receive waits for the answer to what another thread has yet to send."""
    use_ours()
    kept = region("a")(block)(100)
    if action is resume:
        pause("a")
    sender, was_sent = threading.Thread(target=block, args=[100]), []

    def receive():
        sender.start()
        sender.join(5)
        was_sent.append(not sender.is_alive())

    with during_next_wait(receive):
        action("a")
    assert (was_sent, is_mapped(kept)) == ([True], action is resume)


@pytest.mark.simulated(devices=1, lazy=True)
def test_a_resume_with_nothing_to_copy_does_not_wait_for_an_open_receive():
    use_ours()
    cache, nccl = region("cache")(block)(30 * MIB), torch.cuda.Stream()
    pause("cache", keep=False)
    receive = simcuda.enqueue(nccl.cuda_stream)
    block(MIB).record_stream(nccl)
    resume("cache")
    assert (is_mapped(cache), simcuda.finished(receive)) == (True, False)


@no_values
def test_after_a_resume_freed_tensors_give_their_memory_back():
    use_ours()
    tensors = [block(40 * MIB) for _ in range(160)]
    pause(keep=False)
    resume()
    del tensors[::2]
    torch.cuda.empty_cache()
    assert simcuda.used(0) == 80 * 40 * MIB


@no_values
@pytest.mark.parametrize("is_paused", [False, True])
def test_a_small_block_pins_little_of_a_huge_one_that_it_replaces(is_paused):
    use_ours()
    staging = region("a")(block)(4096 * MIB)
    if is_paused:
        pause(keep=False)
        resume()
    del staging
    _kept = region("a")(block)(4 * MIB)
    torch.cuda.empty_cache()
    assert simcuda.used(0) <= 128 * MIB
