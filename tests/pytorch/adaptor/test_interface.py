"""The allocator interface as torch's C++ sees it."""

import ctypes
import pickle

import pytest
import torch

import rmm_ext._native._hooks
from pytorch.helpers import GIB, MIB, block, same_under_both, use_ours
from pytorch.interface import unaccounted_functions
from rmm_ext._adaptor import core
from rmm_ext.allocators.torch import rmm_torch_allocator
from support.driver import in_thread

POINTER, SIZE = ctypes.c_void_p, ctypes.c_size_t
SEGMENT_ALLOC, SEGMENT_FREE = 3, 4


def test_every_virtual_function_is_implemented_or_knowingly_left_to_torch():
    assert unaccounted_functions() == set()


@pytest.mark.gpu
def test_every_allocation_and_free_passes_through_the_cython_hooks(monkeypatch):
    hooks, calls = ctypes.CDLL(rmm_ext._native._hooks.__file__), []
    Allocate = ctypes.CFUNCTYPE(POINTER, SIZE, ctypes.c_int, POINTER)
    Deallocate = ctypes.CFUNCTYPE(None, POINTER, SIZE, ctypes.c_int, POINTER)

    def allocate(size, device, stream):
        pointer = Allocate(("allocate", hooks))(size, device, stream)
        calls.append(("allocate", pointer))
        return pointer

    def deallocate(pointer, *rest):
        calls.append(("deallocate", pointer))
        Deallocate(("deallocate", hooks))(pointer, *rest)

    # Spies take the place of exactly the addresses that the Cython module exports.
    spies = {
        ctypes.cast(hooks.allocate, POINTER).value: Allocate(allocate),
        ctypes.cast(hooks.deallocate, POINTER).value: Deallocate(deallocate),
    }
    address = core.address
    monkeypatch.setattr(core, "address", lambda n: ctypes.cast(spies[address(n)], POINTER).value)
    use_ours()

    pointers = [block(100).data_ptr(), torch.cuda.caching_allocator_alloc(MIB)]
    torch.cuda.caching_allocator_delete(pointers[1])
    torch.cuda.memory._record_memory_history(stacks="python")
    pointers.append(block(100).data_ptr())
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        pointers.append(block(100).data_ptr())
    del pool
    assert calls == [(hook, pointer) for pointer in pointers for hook in ("allocate", "deallocate")]


@pytest.mark.simulated(devices=1, gib=1)
def test_the_workspace_that_cudnn_is_told_of_can_be_had(probe, resource):
    def scenario():
        _kept = block(300 * MIB)
        largest = probe.largest_block(0)
        return 600 * MIB < largest <= GIB - 300 * MIB, block(largest).numel() == largest

    assert same_under_both(scenario, **resource) == (True, True)


@pytest.mark.simulated(devices=1, gib=1)
def test_the_workspace_counts_idle_pages_and_respects_the_cap(probe):
    use_ours(initial_pool_size=900 * MIB, maximum_pool_size=900 * MIB)
    _kept = block(100 * MIB)
    assert probe.largest_block(0) == 800 * MIB


@pytest.mark.real_gpu
def test_cudnn_benchmark():
    def scenario():
        torch.backends.cudnn.benchmark = True
        images, kernels = (torch.ones(8, 16, 32, 32).cuda(), torch.ones(16, 16, 3, 3).cuda())
        return torch.nn.functional.conv2d(images, kernels).mean().item()

    assert same_under_both(scenario) == pytest.approx(144)


@pytest.mark.gpu
def test_trackers_hear_of_a_pools_segments_as_nccl_needs(probe, resource):
    def scenario():
        heard = []
        tracker = ctypes.CFUNCTYPE(None, ctypes.c_int, SIZE, SIZE, SIZE)(lambda *e: heard.append(e))
        torch.cuda.init()
        probe.track(tracker)
        pool = torch.cuda.MemPool()
        with torch.cuda.use_mem_pool(pool):
            tensors = [block(size) for size in (40 * MIB, 100, 30 * MIB)]
        segments = sorted((s["address"], s["total_size"], pool.id[1]) for s in pool.snapshot())
        del tensors, pool
        for action in (SEGMENT_ALLOC, SEGMENT_FREE):
            assert sorted(entry[1:] for entry in heard if entry[0] == action) == segments
        return len(segments)

    assert same_under_both(scenario, **resource) == 3


@pytest.mark.gpu
def test_the_base_allocation_holds_the_block(probe, either_allocator):
    _first, tensor, size = block(100), block(1000), SIZE()
    base = probe.base_allocation(POINTER(tensor.data_ptr()), ctypes.byref(size))
    assert base <= tensor.data_ptr() <= base + size.value - 1000


@pytest.mark.gpu
def test_clone_copies_the_data(probe, either_allocator):
    source, copy = torch.arange(100).cuda(), torch.zeros(100, dtype=torch.int64)
    probe.clone_to_host(POINTER(source.data_ptr()), SIZE(source.nbytes), POINTER(copy.data_ptr()))
    assert copy.tolist() == list(range(100))


@pytest.mark.gpu
def test_a_threads_first_tensor_gives_it_a_current_context(either_allocator):
    def context_after_allocating():
        _kept, context = block(30 * MIB), POINTER()
        assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
        return context.value

    block(1)
    assert in_thread(context_after_allocating) is not None


def test_the_allocator_is_pickled_by_name_as_ray_needs():
    assert pickle.loads(pickle.dumps(rmm_torch_allocator)) is rmm_torch_allocator


@pytest.mark.gpu
def test_a_backend_named_in_the_settings_gives_way(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:native,per_process_memory_fraction:0.5")
    use_ours()
    _kept = block(512), torch.empty(8).pin_memory()
    assert torch.cuda.memory_allocated() == 512
    assert torch.cuda.get_per_process_memory_fraction() == 0.5
