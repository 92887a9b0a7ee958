"""Copies between devices."""

import pytest
import torch

import rmm_ext
import simcuda
from pytorch.helpers import MIB, block, same_under_both, use_ours
from rmm_ext.allocators.torch import rmm_torch_allocator
from support.driver import has_legacy_ipc


def round_trip():
    data = torch.arange(MIB, dtype=torch.int32)
    here = data.to("cuda:0")  # kept, or the way back would find the data in its old block
    there = here.to("cuda:1")
    return torch.equal(there.cpu(), data), torch.equal(there.to("cuda:0").cpu(), data)


@pytest.mark.gpu(devices=2)
def test_copies_between_devices(resource):
    assert same_under_both(round_trip, **resource) == (True, True)


@pytest.mark.simulated(devices=2, peer_access=False)
def test_copies_between_devices_without_peer_access(resource):
    assert same_under_both(round_trip, **resource) == (True, True)


@pytest.mark.simulated(devices=3)
def test_peer_access_covers_pages_mapped_before_and_after_and_only_for_that_peer():
    use_ours()
    before = block(32 * MIB, "cuda:1")
    before.copy_(block(32 * MIB, "cuda:0"))
    after = block(256 * MIB, "cuda:1")
    for tensor in (before, after):
        assert simcuda.can_access(tensor.data_ptr() + tensor.numel() - 1, 0)
        assert not simcuda.can_access(tensor.data_ptr(), 2)


def round_trip_through_our_mem_pool():
    """Returns whether the tensor came from cudaMalloc."""
    data = torch.arange(MIB, dtype=torch.int32)
    other = data.to("cuda:1")
    rmm_ext.reinitialize(devices=0)
    pool = torch.cuda.MemPool(rmm_torch_allocator.allocator())
    with torch.cuda.use_mem_pool(pool):
        ours = other.to("cuda:0")
    assert torch.equal(ours.to("cuda:1").cpu(), data)
    assert rmm_ext.stats(0).live_bytes == 20 * MIB
    return has_legacy_ipc(ours.data_ptr())


@pytest.mark.gpu(devices=2)
def test_copies_from_and_to_our_mem_pool_under_pytorchs_allocator():
    from_malloc = round_trip_through_our_mem_pool()
    peers = range(1, torch.cuda.device_count())
    assert from_malloc != all(torch.cuda.can_device_access_peer(peer, 0) for peer in peers)


@pytest.mark.simulated(devices=2, peer_access=False)
def test_without_peer_access_our_mem_pool_avoids_pages_and_says_so(capfd):
    assert round_trip_through_our_mem_pool()
    assert capfd.readouterr().err.count("no peer access to GPU 0") == 1
