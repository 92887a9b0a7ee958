import gc

import pytest
import rmm
import torch
from rmm.pylibrmm.stream import Stream

import rmm_ext
import simcuda
from pytorch.helpers import MIB, block, overlap, requested, same_under_both, span, use_ours
from support.driver import in_thread

pytestmark = pytest.mark.gpu


def capture_scratch(size, **options):
    """A graph that uses `size` bytes and frees them, and where they are."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, **options):
        scratch = span(block(size).zero_())
    return graph, scratch


def is_given_out(scratch, stream=None):
    with torch.cuda.stream(stream):
        tensors = [block(scratch[1]) for _ in range(4)]
    return any(overlap(span(tensor), scratch) for tensor in tensors)


@pytest.mark.parametrize("size", [512, 32 * MIB])
def test_a_graphs_memory_is_its_own_until_it_dies_and_then_comes_back(resource, size):
    def scenario():
        stream = torch.cuda.Stream()
        graph, scratch = capture_scratch(size, stream=stream)
        torch.cuda.empty_cache()
        given_out = is_given_out(scratch), is_given_out(scratch, stream)
        graph.replay()
        del graph
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        pools = {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()}
        return given_out, pools - {(0, 0)}, torch.cuda.memory_reserved() < 32 * MIB

    assert same_under_both(scenario, **resource) == ((False, False), set(), True)


def test_graphs_that_share_a_pool_share_its_memory_until_the_last_dies(either_allocator):
    first, scratch = capture_scratch(32 * MIB)
    second, shared = capture_scratch(32 * MIB, pool=first.pool())
    _third, apart = capture_scratch(32 * MIB)
    assert shared == scratch
    assert not overlap(apart, scratch)
    del first
    torch.cuda.empty_cache()
    assert not is_given_out(scratch)
    second.replay()


@pytest.mark.parametrize("idle_mib", [0, 1000])
def test_graphs_of_rising_size_share_one_segment_that_grows(idle_mib):
    use_ours()
    stream, pool, graphs = torch.cuda.Stream(), torch.cuda.graph_pool_handle(), []
    block(idle_mib * MIB)
    with torch.cuda.stream(stream):
        block(2 * MIB)  # its fence settles the idle pages
        for batch in range(1, 21):
            graphs.append(torch.cuda.CUDAGraph())
            graphs[-1].capture_begin(pool=pool)
            scratch = block(batch * 30 * MIB)
            scratch[-4:].zero_()
            del scratch
            graphs[-1].capture_end()
    [segment] = [
        s
        for s in torch.cuda.memory_snapshot()
        if s["segment_pool_id"] == pool and s["total_size"] > 2 * MIB
    ]
    assert 600 * MIB <= segment["total_size"] <= 620 * MIB
    assert torch.cuda.max_memory_reserved() <= max(idle_mib, 620) * MIB + 8 * MIB
    torch.cuda.empty_cache()
    for graph in graphs:
        graph.replay()
    del graphs, graph
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= 2 * MIB


def test_a_thread_that_prefetches_during_a_capture_gets_its_memory_back():
    use_ours()
    copying, reading, static = torch.cuda.Stream(), torch.cuda.Stream(), block(MIB)

    def prefetch():
        for _ in range(20):
            with torch.cuda.stream(copying):
                block(50 * MIB).record_stream(reading)
            reading.synchronize()

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        static.zero_()
        in_thread(prefetch)
    graph.replay()
    assert 50 * MIB < torch.cuda.max_memory_reserved() < 110 * MIB


@pytest.mark.simulated(devices=1)
def test_frees_that_a_capture_holds_up_cost_later_allocations_nothing():
    use_ours()
    side, calls = torch.cuda.Stream(), []
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        block(512).zero_()
        side.wait_stream(torch.cuda.current_stream())
        for _ in range(50):
            before = simcuda.driver_calls()
            block(512).record_stream(side)
            calls.append(simcuda.driver_calls() - before)
        torch.cuda.current_stream().wait_stream(side)
    assert calls[-1] == calls[5]


def test_an_output_outlives_its_graph(either_allocator):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = block(32 * MIB).zero_()
    del graph
    torch.cuda.empty_cache()
    assert not is_given_out(span(output))
    assert requested() == 32 * MIB
    del output
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


def test_frees_with_recorded_streams_do_not_break_a_capture(either_allocator):
    side, earlier = torch.cuda.Stream(), block(MIB)
    earlier.record_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        del earlier
        shared = block(4 * MIB).zero_()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            shared.zero_()
        shared.record_stream(side)
        old = span(shared)
        del shared
        assert not overlap(span(block(4 * MIB).zero_()), old)
        torch.cuda.current_stream().wait_stream(side)
    graph.replay()
    del graph
    torch.cuda.empty_cache()
    assert torch.cuda.memory_stats()["active.all.current"] == 0


def test_a_capture_can_be_followed_by_work_after_running_out_of_memory(either_allocator):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(torch.OutOfMemoryError):
            block(2**42)
        output = block(MIB).zero_()
    graph.replay()
    assert not is_given_out(span(output))


@pytest.mark.simulated(devices=1, gib=1)
def test_a_program_goes_on_after_a_capture_that_failed(resource):
    use_ours(**resource)
    capture = torch.cuda.graph(torch.cuda.CUDAGraph())
    with simcuda.expect_violation("being captured"), pytest.raises(RuntimeError), capture:
        block(MIB).zero_()
        torch.cuda.synchronize()
    torch.cuda.set_stream(torch.cuda.default_stream())
    side = torch.cuda.Stream()
    for _ in range(30):
        block(100 * MIB).record_stream(side)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() < 100 * MIB
    _graph, scratch = capture_scratch(32 * MIB)
    assert not is_given_out(scratch, torch.cuda.graph.default_capture_stream)


def test_nothing_is_given_back_in_mid_capture():
    use_ours()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        idle = block(256 * MIB)
        graph.capture_begin()
        del idle
        torch.rand(4, device="cuda")
        assert rmm_ext.trim() == 0
        graph.capture_end()
    assert rmm_ext.trim() >= 128 * MIB


def test_what_another_library_takes_during_a_capture_is_the_graphs_too():
    use_ours()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=stream):
        block(512).zero_()
        buffer = rmm.DeviceBuffer(size=32 * MIB, stream=Stream(stream))
        scratch = buffer.ptr, buffer.size
        del buffer
    rmm_ext.trim()
    assert not is_given_out(scratch, stream)
    buffers = [rmm.DeviceBuffer(size=32 * MIB, stream=Stream(stream)) for _ in range(4)]
    assert not any(overlap((buffer.ptr, buffer.size), scratch) for buffer in buffers)
    del graph, buffers
    rmm_ext.trim()
    assert rmm_ext.stats().held_bytes == 0


def train_graphed():
    torch.manual_seed(0)
    layers = [torch.nn.Linear(256, 256).cuda() for _ in range(2)]
    samples = [(torch.randn(32, 256, device="cuda", requires_grad=bool(i)),) for i in range(2)]
    first, second = torch.cuda.make_graphed_callables(tuple(layers), tuple(samples))
    for _ in range(3):
        second(first(torch.randn(32, 256, device="cuda"))).sum().backward()
    gc.collect()
    return layers[0].weight.grad


def test_make_graphed_callables_asks_for_the_same_bytes():
    def scenario():
        train_graphed()
        return torch.cuda.memory_stats()["requested_bytes.all.allocated"]

    assert same_under_both(scenario) > 0


@pytest.mark.gpu(compute=True)
def test_make_graphed_callables_computes_the_same_gradients():
    assert any(same_under_both(lambda: train_graphed().flatten().tolist()))


@pytest.mark.gpu(compute=True)
def test_replays_and_eager_work_do_not_overwrite_each_other(either_allocator):
    source, graph = torch.ones(MIB, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = (source * 2 + 1) * 3
    bystanders = [torch.full((MIB,), 7.0, device="cuda") for _ in range(16)]
    source.fill_(2)
    graph.replay()
    assert result.eq(15).all()
    assert all(tensor.eq(7).all() for tensor in bystanders)
