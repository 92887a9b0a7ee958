import random
import threading

import pytest
import rmm
import rmm.statistics
import torch

import rmm_ext
from pytorch.helpers import KIB, MIB, block, requested, same_under_both, use_ours

pytestmark = pytest.mark.gpu


def counts():
    """The statistics that do not depend on how an allocator rounds or caches."""
    exact = ("requested_bytes.", "allocation.", "active.", "num_ooms", "max_split_size")
    return {key: n for key, n in torch.cuda.memory_stats().items() if key.startswith(exact)}


def test_counts_and_requested_bytes_follow_pytorchs_through_a_random_run(resource):
    def scenario():
        rng, live, seen = random.Random(3), [], []
        for step in range(300):
            if live and rng.random() < 0.45:
                live.pop(rng.randrange(len(live)))
            else:
                live.append(block(rng.choice([0, 1, 513, MIB, MIB + 1, rng.randrange(30 * MIB)])))
            if step == 100:
                torch.cuda.reset_peak_memory_stats()
            if step == 200:
                torch.cuda.reset_accumulated_memory_stats()
            if step % 20 == 0:
                seen.append(counts())
        return seen

    assert same_under_both(scenario, **resource)[-1]["requested_bytes.all.peak"] > 0


def test_memory_stats_has_pytorchs_keys():
    def scenario():
        block(1)
        return sorted(torch.cuda.memory_stats()), sorted(torch.accelerator.memory_stats())

    same_under_both(scenario)


@pytest.mark.parametrize("api", [torch.cuda, torch.accelerator], ids=["cuda", "accelerator"])
def test_allocated_and_reserved_with_their_peaks(either_allocator, api):
    kept, dropped = block(1000), block(20 * MIB)
    assert api.memory_allocated() == 1024 + 20 * MIB <= api.memory_reserved()
    most_reserved = api.memory_reserved()
    del dropped
    api.empty_cache()
    assert api.memory_allocated() == 1024 <= api.memory_reserved() < most_reserved
    assert api.max_memory_allocated() == 1024 + 20 * MIB
    assert api.max_memory_reserved() == most_reserved
    api.reset_peak_memory_stats()
    assert api.max_memory_allocated() == 1024
    assert api.max_memory_reserved() == api.memory_reserved()
    api.reset_accumulated_memory_stats()
    assert api.memory_stats()["allocated_bytes.all.allocated"] == 0
    del kept
    assert api.memory_stats()["allocated_bytes.all.freed"] == 1024


def test_statistics_before_cuda_is_initialised(either_allocator):
    assert torch.cuda.memory_allocated() == torch.accelerator.memory_allocated(0) == 0
    assert not torch.cuda.is_initialized()


def test_memory_summary_shows_the_tensors(either_allocator):
    _kept = block(3 * MIB)
    row = next(row for row in torch.cuda.memory_summary().splitlines() if "Requested" in row)
    assert "3072 KiB" in row


def test_an_unknown_device_is_refused(either_allocator):
    torch.cuda.init()
    with pytest.raises(RuntimeError, match="Invalid device argument"):
        torch.cuda.memory_stats(torch.cuda.device_count())


def test_allocated_is_pytorchs_share_and_rmm_ext_has_the_whole_pool():
    use_ours()
    _kept = block(4 * MIB), rmm.DeviceBuffer(size=8 * MIB)
    assert torch.cuda.memory_allocated() == 4 * MIB
    assert rmm_ext.stats().live_bytes == 12 * MIB
    assert torch.cuda.memory_reserved() == rmm_ext.stats().held_bytes - 8 * MIB


def test_other_libraries_bytes_are_reserved_only_once_pytorch_can_have_them():
    use_ours()
    torch.cuda.init()
    frame = rmm.DeviceBuffer(size=256 * MIB)
    assert torch.cuda.max_memory_reserved() == 0
    block(64 * MIB)
    again = rmm.DeviceBuffer(size=64 * MIB)
    assert (torch.cuda.memory_reserved(), torch.cuda.max_memory_reserved()) == (0, 64 * MIB)
    del frame, again
    assert torch.cuda.memory_reserved() == 320 * MIB


def test_rmm_statistics_counts_tensors():
    use_ours()
    with rmm.statistics.statistics():
        _kept = block(4 * MIB)
        assert rmm.statistics.get_statistics().current_bytes == 4 * MIB


def test_no_size_class_has_more_allocated_than_reserved(resource):
    use_ours(**resource or {"initial_pool_size": 64 * MIB})
    rng, live, pool = random.Random(5), [], torch.cuda.MemPool()
    for _ in range(150):
        size = rng.choice([4, MIB, MIB, MIB + 1, rng.randrange(1, 30 * MIB)])
        action = rng.randrange(4)
        if action == 0 and live:
            live.pop(rng.randrange(len(live)))
        elif action == 1:
            with torch.cuda.use_mem_pool(pool):
                live.append(block(size))
        else:
            live.append(block(size) if action == 2 else rmm.DeviceBuffer(size=size))
        stats = torch.cuda.memory_stats_as_nested_dict()
        allocated, reserved = stats["allocated_bytes"], stats["reserved_bytes"]
        for kind in allocated:
            assert allocated[kind]["current"] <= reserved[kind]["current"]
            assert allocated[kind]["peak"] <= reserved[kind]["peak"]
        whole, *parts = (reserved[kind]["current"] for kind in ("all", "small_pool", "large_pool"))
        assert whole == sum(parts)


@pytest.mark.gpu(devices=2)
def test_each_device_has_its_own_statistics():
    def scenario():
        _kept = block(3 * KIB, "cuda:1")
        return requested(0), requested(1)

    assert same_under_both(scenario) == (0, 3 * KIB)


def test_threads_lose_no_counts(either_allocator):
    def churn():
        with torch.cuda.stream(torch.cuda.Stream()):
            for size in range(1, 1001):
                block(size)

    torch.cuda.init()
    threads = [threading.Thread(target=churn) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    stats = torch.cuda.memory_stats()
    assert stats["allocation.all.allocated"] == stats["allocation.all.freed"] == 4000
    assert stats["requested_bytes.all.allocated"] == 4 * 500500
