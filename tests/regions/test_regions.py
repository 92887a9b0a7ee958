"""What belongs to a region, and how regions share a GPU and its caps."""

import asyncio
import contextlib
import ctypes
import enum
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import rmm
import torch

import rmm_ext
import simcuda
from pytorch.helpers import GIB, MIB, block, in_fork, runtime, span, use_ours
from regions.helpers import is_mapped, pages_of
from rmm_ext import region
from support import run

one_gpu = pytest.mark.simulated(devices=1, gib=1)


def paused_by(name, *tensors):
    rmm_ext.pause(name, keep=False)
    found = [not is_mapped(tensor) for tensor in tensors]
    rmm_ext.resume(name)
    return found


@one_gpu
def test_the_innermost_region_wins_and_a_name_can_be_entered_again():
    use_ours()
    with region("a"):
        first = block(100)
        with region("b"):
            inner = block(100)
        second = block(30 * MIB)
    outside = block(100)
    with region("a"):
        third = block(3 * MIB)
    assert paused_by("a", first, second, third, inner, outside) == [True] * 3 + [False] * 2
    assert paused_by("b", first, inner, outside) == [False, True, False]


@one_gpu
@pytest.mark.parametrize("wrapped", [False, True])
def test_no_page_serves_two_regions_whichever_library_allocates(wrapped):
    use_ours()
    if wrapped:
        rmm.statistics.enable_statistics()
    chance, live = random.Random(1), {"a": [], "b": []}
    for _ in range(300):
        name, size = chance.choice("ab"), chance.choice([300, MIB, 3 * MIB + 1, 11 * MIB])
        with region(name):
            if chance.random() < 0.5:
                live[name].append((*span(tensor := block(size)), tensor))
            else:
                live[name].append(((buffer := rmm.DeviceBuffer(size=size)).ptr, size, buffer))
        if len(live[name]) > 12:
            live[name].pop(chance.randrange(12))
    a, b = (set().union(*(pages_of(p, size) for p, size, _ in live[name])) for name in "ab")
    assert not a & b
    rmm_ext.pause("a", keep=False)
    assert {simcuda.owner(pointer) for pointer, *_ in live["a"]} == {-1}
    assert {simcuda.owner(pointer) for pointer, *_ in live["b"]} == {0}


@one_gpu
def test_regions_need_no_torch():
    script = """
import sys, rmm, rmm_ext, simcuda
rmm_ext.reinitialize()
with rmm_ext.region("frame"):
    inside = rmm.DeviceBuffer.to_device(b"kept")
outside = rmm.DeviceBuffer(size=10)
assert rmm_ext.pause("frame") == 2 << 20
assert (simcuda.owner(inside.ptr), simcuda.owner(outside.ptr)) == (-1, 0)
rmm_ext.resume("frame")
assert inside.tobytes() == b"kept" and "torch" not in sys.modules
"""
    run([sys.executable, "-c", script])


@one_gpu
def test_other_threads_are_not_affected():
    use_ours()
    made = []
    with region("a"):
        thread = threading.Thread(target=lambda: made.append(block(100)))
        thread.start()
        thread.join()
        made.append(block(100))
    assert paused_by("a", *made) == [False, True]


class Spy(torch.autograd.Function):
    made = None

    @staticmethod
    def forward(_, tensor):
        return tensor.clone()

    @staticmethod
    def backward(_, gradient):
        with region("nested"):
            nested = block(100)
        Spy.made = threading.get_ident(), rmm.DeviceBuffer(size=100), nested
        return gradient * 2


@one_gpu
@pytest.mark.parametrize("set_up_inside", [False, True])
def test_a_backward_pass_follows_its_caller(set_up_inside):
    if not set_up_inside:
        use_ours()
    with region("step"):
        if set_up_inside:
            use_ours()
        weight = torch.ones(1000, device="cuda", requires_grad=True)
        Spy.apply(weight).sum().backward()
    (thread, buffer, nested), inside = Spy.made, weight.grad
    assert thread != threading.get_ident()
    weight.grad = None
    with region("step"):
        loss = Spy.apply(weight).sum()
    loss.backward()
    assert paused_by("step", inside, nested, weight.grad) == [True, False, False]
    rmm_ext.pause("step")
    assert (simcuda.owner(buffer.ptr), simcuda.owner(Spy.made[1].ptr)) == (-1, 0)


@one_gpu
def test_a_backward_pass_follows_a_generator_only_while_that_runs():
    use_ours()
    weights = [torch.ones(10, device="cuda", requires_grad=True) for _ in range(3)]
    losses, one = [(weight * 2).sum() for weight in weights], torch.ones((), device="cuda")

    def steps():
        with region("a"):
            yield
            losses[1].backward(one)
            engine = torch.autograd.Variable._execution_engine  # as pipeline schedules call it
            yield engine.run_backward((losses[2],), (one,), False, False, (), True, True)

    next(generator := steps())
    losses[0].backward(one)
    ThreadPoolExecutor(1).submit(next, generator).result()
    assert paused_by("a", *(weight.grad for weight in weights)) == [False, True, True]


@one_gpu
def test_a_context_manager_lends_through_torch_s_decorators():
    @contextlib.contextmanager
    @torch.no_grad()
    def wrapper():
        with region("a"):
            yield

    use_ours()
    with wrapper():
        inside = block(100)
    assert paused_by("a", inside, block(100)) == [True, False]


@one_gpu
@pytest.mark.slow
def test_a_compiled_function_may_enter_regions():
    @contextlib.contextmanager
    def wrapper():
        with region("a"):
            yield

    @torch.compile(backend="eager")
    def step(x):
        with region("a"):
            first = x + 1
        between = first * 2
        with wrapper():
            second = between + 1
            second.sum().backward()
        return first, between, second, second * 2

    use_ours()
    x = torch.ones(10, device="cuda", requires_grad=True)
    assert paused_by("a", *step(x), x.grad) == [True, False, True, False, True]


@one_gpu
def test_torch_pays_only_while_a_region_is_open_or_paused():
    def is_observed():
        return ctypes.CDLL("libtorch_cpu.so")["_ZN2at18hasGlobalCallbacksEv"]() & 1

    engine = torch.autograd.Variable._execution_engine
    use_ours()
    assert torch.autograd.Variable._execution_engine is engine
    with region("a"):
        assert is_observed()
        _tensor = block(100)
    assert not is_observed()
    rmm_ext.pause("a")
    assert is_observed()
    rmm_ext.resume("a")
    assert not is_observed()


@one_gpu
def test_a_profiler_may_start_outside_a_region_and_stop_inside():
    use_ours()
    profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    profiler.start()
    with region("a"):
        profiler.stop()
        tensor = block(100)
    assert paused_by("a", tensor) == [True]


@one_gpu
def test_regions_may_end_out_of_order():
    use_ours()

    async def task(name):
        with region(name):
            await asyncio.sleep(0)

    async def both():
        await asyncio.gather(task("a"), task("b"))

    with region("outer"):
        asyncio.run(both())
        tensor = block(100)
    assert paused_by("outer", tensor, block(100)) == [True, False]


@one_gpu
def test_regions_may_overlap_without_end():
    use_ours()
    older, newer = region("a"), region("b")
    with region("outer"):
        older.__enter__()
        for _ in range(1000):
            newer.__enter__()
            older.__exit__(None, None, None)
            older, newer = newer, older
        inner = block(100)
        older.__exit__(None, None, None)
        with region("c"):  # which lets go of the others
            pass
        outer = block(100)
    assert paused_by("a", inner, outer) == [True, False]
    assert paused_by("outer", inner, outer, block(100)) == [False, True, False]


@one_gpu
def test_one_object_can_be_entered_again_and_by_several_threads():
    use_ours()
    shared, entered, go_on, made = region("a"), threading.Event(), threading.Event(), []

    def outlast():
        with shared:
            entered.set()
            go_on.wait()
            made.append(block(100))

    with shared:
        with shared:
            (thread := threading.Thread(target=outlast)).start()
            entered.wait()
        made.append(block(100))
    made.append(block(100))
    go_on.set()
    thread.join()
    assert paused_by("a", *made) == [True, False, True]


def test_a_decorator_that_would_do_nothing_is_refused():
    def generator():
        yield

    async def coroutine():
        pass

    async def both():
        yield

    for function in (generator, coroutine, both):
        with pytest.raises(TypeError, match="runs only after the call"):
            region("a")(function)
    with pytest.raises(TypeError, match="name is text"):
        region(block)


@one_gpu
def test_one_graph_pool_or_mem_pool_keeps_regions_apart():
    use_ours()
    pool, made = torch.cuda.MemPool(), []
    graphs = [torch.cuda.CUDAGraph() for _ in "ab"]
    shared = torch.cuda.graph_pool_handle()
    for name, graph in zip("ab", graphs, strict=True):
        with region(name):
            with torch.cuda.graph(graph, pool=shared):
                made += [block(100).zero_(), block(3 * MIB)]
            with torch.cuda.use_mem_pool(pool):
                made.append(block(100))
    assert paused_by("b", *made) == [False] * 3 + [True] * 3


@pytest.mark.simulated(devices=1, gib=8)
def test_a_region_that_frees_blocks_holds_what_the_main_pool_would():
    def churn():
        block(2 << 20)
        chance, live = random.Random(2), []
        for _ in range(1500):
            live.append(block(int(2 ** chance.uniform(9, 27))))
            if len(live) > 60:
                live.pop(chance.randrange(60))
        return rmm_ext.stats().peak_held_bytes

    def under(work):
        use_ours()
        return work()

    assert in_fork(under, region("a")(churn)) == in_fork(under, churn)


@one_gpu
def test_stats_snapshots_and_empty_cache_cover_regions():
    use_ours()
    kept = [block(10 * MIB)]
    with region("a"):
        kept += [block(20 * MIB), rmm.DeviceBuffer(size=30 * MIB)]
        block(100 * MIB)
    block(50 * MIB)
    stats = rmm_ext.stats()
    assert (stats.live_bytes, stats.torch_live_bytes) == (60 * MIB, 30 * MIB)
    assert stats.peak_live_bytes == 160 * MIB
    assert stats.held_bytes == stats.peak_held_bytes == simcuda.used(0)
    assert sum(segment["total_size"] for segment in torch.cuda.memory_snapshot()) == simcuda.used(0)
    torch.cuda.empty_cache()
    rmm_ext.reset_peak()
    assert rmm_ext.stats().peak_held_bytes == simcuda.used(0) == 60 * MIB


CAPS = {
    "card": lambda: (use_ours(), simcuda.take(0, GIB // 2)),
    "maximum": lambda: use_ours(maximum_pool_size=GIB // 2),
    "fraction": lambda: (use_ours(), torch.cuda.set_per_process_memory_fraction(0.5)),
    "initial": lambda: use_ours(initial_pool_size=GIB // 2, maximum_pool_size=GIB // 2),
}


@one_gpu
@pytest.mark.parametrize("cap", CAPS)
@pytest.mark.parametrize("allocate", [block, lambda size: rmm.DeviceBuffer(size=size)])
@pytest.mark.parametrize("legacy_ipc", [False, True])
def test_regions_share_one_cap_and_each_other_s_idle_pages(cap, allocate, legacy_ipc):
    CAPS[cap]()
    in_a, in_b = region("a", legacy_ipc=legacy_ipc)(allocate), region("b")(allocate)
    for each in (in_a, in_b, allocate, in_a, allocate, in_b):
        each(400 * MIB)
    kept = in_a(300 * MIB)
    for each in (in_b, allocate, in_a):
        with pytest.raises((MemoryError, torch.OutOfMemoryError)):
            each(300 * MIB)
    assert simcuda.peak(0) <= GIB // 2
    assert rmm_ext.stats().failed_requests == 3
    del kept


@one_gpu
def test_a_new_maximum_counts_and_binds_regions():
    rmm_ext.setup()
    with region("a"):
        kept = block(200 * MIB)
        with pytest.raises(ValueError, match="in use"):
            rmm_ext.setup(maximum_pool_size=100 * MIB)
        rmm_ext.setup(maximum_pool_size=300 * MIB)
        with pytest.raises(torch.OutOfMemoryError, match="maximum_pool_size"):
            block(200 * MIB)
    del kept


@one_gpu
def test_the_regions_of_a_replaced_pool_go_with_their_last_tensor():
    use_ours()
    with region("a"):
        old = block(100 * MIB)
        block(100 * MIB)
        rmm_ext.reinitialize()
        assert simcuda.used(0) == 100 * MIB
        new = block(10 * MIB)
    assert paused_by("a", old, new) == [True, True]
    del old
    assert simcuda.used(0) == rmm_ext.stats().held_bytes == 10 * MIB


def has_legacy_handle(pointer):
    capable, attribute = ctypes.c_uint(), 10  # CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE
    driver = ctypes.CDLL("libcuda.so.1")
    assert not driver.cuPointerGetAttribute(
        ctypes.byref(capable), attribute, ctypes.c_void_p(pointer)
    )
    return bool(capable.value)


@pytest.mark.gpu
@pytest.mark.parametrize("wrapped", [False, True])
def test_legacy_ipc_gives_every_library_memory_from_cuda_malloc(wrapped):
    use_ours()
    if wrapped:
        rmm.statistics.enable_statistics()
    with region("shared", legacy_ipc=True):
        tensor, buffer = block(20 * MIB), rmm.DeviceBuffer(size=4 * MIB)
    assert has_legacy_handle(tensor.data_ptr())
    assert has_legacy_handle(buffer.ptr)
    handle = ctypes.create_string_buffer(64)
    assert runtime().cudaIpcGetMemHandle(handle, ctypes.c_void_p(tensor.data_ptr())) == 0
    assert rmm_ext.stats().live_bytes == rmm_ext.stats().held_bytes == 24 * MIB
    assert sum(segment["total_size"] for segment in torch.cuda.memory_snapshot()) == 24 * MIB
    with pytest.raises(ValueError, match="legacy_ipc"):
        rmm_ext.pause("shared")
    assert rmm_ext.pause() == 0
    rmm_ext.resume()
    assert not has_legacy_handle(block(MIB).data_ptr())
    del tensor, buffer
    torch.cuda.empty_cache()
    assert rmm_ext.stats().held_bytes == torch.cuda.memory_reserved() == 0


@one_gpu
def test_legacy_ipc_caches_tensors_and_respects_captures():
    use_ours()
    with region("shared", legacy_ipc=True):
        buffer = rmm.DeviceBuffer(size=MIB)
        block(5 * MIB)
        calls = simcuda.memory_calls()
        block(5 * MIB)
        assert simcuda.memory_calls() == calls
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            tensor = block(5 * MIB).zero_()
            del buffer
        graph.replay()
    assert has_legacy_handle(tensor.data_ptr())
    del tensor, graph
    torch.cuda.empty_cache()
    assert simcuda.used(0) == 0


@pytest.mark.simulated(devices=2)
def test_a_region_spans_devices_and_peers_reach_it():
    use_ours()
    with region("a"):
        first, second = block(MIB, "cuda:0"), block(MIB, "cuda:1")
    rmm_ext.pause("a", device=1)
    assert (is_mapped(first), is_mapped(second)) == (True, False)
    rmm_ext.resume("a", device="cuda:1")
    assert simcuda.can_access(first.data_ptr(), 1)
    assert simcuda.can_access(second.data_ptr(), 0)


@pytest.mark.simulated(devices=1)
def test_names_are_checked_and_limited():
    class Part(str, enum.Enum):  # noqa: UP042
        WEIGHTS = "0"

    use_ours()
    for name, error in [(3, TypeError), ("", ValueError), ("a\n", ValueError)]:
        with pytest.raises(error, match="name"), region(name):
            pass
    with pytest.raises(TypeError, match="legacy_ipc"), region("0", legacy_ipc="no"):
        pass
    kept = [region(str(number))(block)(1) for number in range(1024)]
    assert paused_by(Part.WEIGHTS, *kept[:2]) == [True, False]
    with pytest.raises(ValueError, match="first entered with"), region("0", legacy_ipc=True):
        pass
    with pytest.raises(ValueError, match="1024 regions"), region("one more"):
        pass
    assert simcuda.reserved_addresses() < 2**44
