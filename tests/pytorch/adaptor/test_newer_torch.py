"""Features that torch 2.10 lacks. Simulated only, as GPU machines may have an older torch."""

import ctypes
import queue

import pytest
import torch
from torch.cuda import memory

from pytorch.helpers import MIB, block, functions, same_under_both, trace

pytestmark = pytest.mark.simulated(devices=1, gib=1)

SIZE = ctypes.c_size_t


def make_weights():
    return block(3 * MIB)


def test_actions_can_be_left_out_of_the_history(either_allocator):
    memory._record_memory_history(stacks="python", skip_actions=["alloc", "free_completed"])
    block(2)
    assert [entry["action"] for entry in trace()] == ["free_requested"]


def test_segments_are_numbered_in_the_order_taken(probe, either_allocator):
    torch.cuda.init()
    with torch.cuda.use_mem_pool(_pool := torch.cuda.MemPool()):
        tensors = [block(size) for size in (40 * MIB, 100, 30 * MIB)]
    first, second, third = (probe.registration_counter(SIZE(t.data_ptr())) for t in tensors)
    assert 0 <= first < second < third


def test_rejection_observers_hear_of_requests_that_cannot_fit(probe):
    def scenario():
        heard = queue.SimpleQueue()  # PyTorch calls the observer from a thread of its own
        observer = ctypes.CFUNCTYPE(None, SIZE)(heard.put)
        torch._C._accelerator_setAllocatorSettings("throw_on_cudamalloc_oom:True")
        torch.cuda.init()
        probe.observe_rejections(observer)
        with pytest.raises(torch.OutOfMemoryError):
            block(2048 * MIB)
        return heard.get(timeout=60), torch.cuda.memory_stats()["num_oom_rejections"]

    assert same_under_both(scenario) == (2048 * MIB, 1)


def test_a_storage_returns_to_its_address_in_a_private_pool(either_allocator):
    torch.cuda.init()
    with torch.cuda.use_mem_pool(_pool := torch.cuda.MemPool()):
        first, storage = block(512), block(1024).untyped_storage()
        address = storage.data_ptr()
        storage.resize_(0)
        del first
        storage._resize_with_addr_(1024, address)
        assert storage.data_ptr() == address
        with pytest.raises(RuntimeError, match=r"exact address|cannot be restored"):
            block(0).untyped_storage()._resize_with_addr_(1024, address)


def test_memory_stats_shows_what_each_pool_reserves(either_allocator):
    torch.cuda.init()
    pool = torch.cuda.MemPool()
    key = pool.id
    with torch.cuda.use_mem_pool(pool):
        block(32 * MIB)
    del pool
    stats = torch.cuda.memory_stats_as_nested_dict()["reserved_bytes_by_private_pools"]
    assert stats[key]["all"] == {"current": 0} | dict.fromkeys(
        ("peak", "allocated", "freed"), 32 * MIB
    )


def test_metadata_annotations_and_tracebacks():
    def scenario():
        memory._record_memory_history(stacks="python", global_record_annotations=True)
        memory._set_memory_metadata("epoch 3")
        with torch.profiler.record_function("## phase ##"):
            weights = make_weights()
        memory._annotate_tensor(weights, "frozen")
        stack = memory._allocation_traceback(weights.data_ptr())
        return (
            [(e["action"], e["size"], e["user_metadata"]) for e in trace(("alloc", "annotate"))],
            [(e["name"], e["stage"]) for e in memory._snapshot()["external_annotations"]],
            "make_weights" in functions({"frames": stack}),
        )

    entries, annotations, traced = same_under_both(scenario)
    assert [metadata for *_, metadata in entries] == ["epoch 3", "frozen"]
    assert annotations == [("## phase ##", "START"), ("## phase ##", "END")]
    assert traced
