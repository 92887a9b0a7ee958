"""torch.compile, and the checkpoints and checks of graph pools that Inductor relies on."""

import pytest
import torch

from pytorch.helpers import (
    MIB,
    block,
    leaving_cuda_alone,
    overlap,
    requested,
    same_under_both,
    span,
)

with leaving_cuda_alone():
    from torch._inductor import config, cudagraph_trees

pytestmark = pytest.mark.gpu


def live_in(pool):
    return set(cudagraph_trees.get_block_addrs(pool))


def test_a_checkpoint_revives_the_blocks_that_were_live(resource):
    def scenario():
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        with torch.cuda.graph(graph, stream=stream):
            tensors = [block(size).zero_() for size in (100, 700, 512, 3 * MIB, 5 * MIB, 30 * MIB)]
            del tensors[3], tensors[0]
        pool, spans = graph.pool(), [span(tensor) for tensor in tensors]
        pointers = {pointer for pointer, _ in spans}
        state = torch._C._cuda_getCheckpointState(0, pool)
        del tensors
        assert torch._C._cuda_checkPoolLiveAllocations(0, pool, set())

        later = torch.cuda.CUDAGraph()
        with torch.cuda.graph(later, pool=pool, stream=stream):
            stale = block(40 * MIB).zero_()
        torch._C._cuda_setCheckpointPoolState(0, state, [stale.untyped_storage()._cdata], [])
        del stale
        assert live_in(pool) == pointers
        assert torch._C._cuda_checkPoolLiveAllocations(0, pool, pointers)
        assert not torch._C._cuda_checkPoolLiveAllocations(0, pool, set(list(pointers)[1:]))
        assert not torch._C._cuda_checkPoolLiveAllocations(0, pool, pointers | {512})

        last = torch.cuda.CUDAGraph()
        with torch.cuda.graph(last, pool=pool, stream=stream):
            fresh = [block(size).zero_() for size in (512, 700, 5 * MIB, 30 * MIB)]
        assert not any(overlap(span(tensor), old) for tensor in fresh for old in spans)
        del fresh
        for pointer in pointers:
            torch.cuda.caching_allocator_delete(pointer)
        return live_in(pool)

    assert same_under_both(scenario, **resource) == set()


def test_an_unknown_pool_is_refused(either_allocator):
    block(1)
    with pytest.raises(RuntimeError):
        torch._C._cuda_getCheckpointState(0, (0, 999))
    with pytest.raises(RuntimeError):
        torch._C._cuda_checkPoolLiveAllocations(0, (0, 999), set())


def test_inductors_graph_trees_branch_through_checkpoints():
    """The manager behind mode="reduce-overhead", over kernels that need no compiler."""

    def graphed(function, outputs=1):
        def model(inputs):
            results = function(*inputs)
            inputs.clear()
            return results

        return cudagraph_trees.cudagraphify_impl(
            model,
            [block(MIB)],
            (),
            device_index=0,
            is_backward=False,
            is_inference=True,
            stack_traces=[None] * outputs,
        )

    def scenario():
        config.triton.slow_path_cudagraph_asserts = True
        root = graphed(lambda x: [x + 1, (x + 2).repeat(3)], outputs=2)
        branches = graphed(lambda x: [x * 2]), graphed(lambda x: [x.repeat(5) + 1])
        for branch in (0, 0, 0, 1, 1, 1, 0, 1):
            torch.compiler.cudagraph_mark_step_begin()
            first, second = root([block(MIB)])
            if branch:
                del second
            (result,) = branches[branch]([first])
            assert not overlap(span(result), span(first))
            first = second = result = None
        manager = cudagraph_trees.get_container(0).tree_manager
        return manager.debug_checkpointing_counter, manager.new_graph_id().id

    checkpoints, graphs = same_under_both(scenario)
    assert checkpoints > 0
    assert graphs == 3


def train_compiled(**options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 8))
    compiled = torch.compile(model.cuda(), **options)
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        model.zero_grad()
        compiled(torch.randn(16, 64, device="cuda")).sum().backward()
    return model[0].weight.grad


@pytest.mark.parametrize(
    "options", [{"backend": "cudagraphs"}, {"mode": "reduce-overhead"}], ids=["aten", "triton"]
)
def test_torch_compile_records_forward_and_backward_graphs(options, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    config.compile_threads = 1
    config.triton.slow_path_cudagraph_asserts = True

    def scenario():
        _gradient = train_compiled(**options)
        return cudagraph_trees.get_container(0).tree_manager.new_graph_id().id, requested()

    assert same_under_both(scenario)[0] == 2


@pytest.mark.real_gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_computes_the_same_gradients(mode):
    assert any(same_under_both(lambda: train_compiled(mode=mode).flatten().tolist()))
