import re

import pytest
import rmm
import torch

import rmm_ext
import simcuda
from pytorch.helpers import GIB, MIB, block, same_under_both, use_ours


@pytest.mark.gpu
@pytest.mark.parametrize("size", [2**42, 2**62, 2**63 - 1])
def test_the_error_has_pytorchs_type_and_opening_and_a_smaller_retry_succeeds(resource, size):
    def scenario():
        with pytest.raises(torch.OutOfMemoryError) as caught:
            block(size)
        return str(caught.value)[:37], block(MIB).numel()

    assert same_under_both(scenario, **resource) == ("CUDA out of memory. Tried to allocate", MIB)


@pytest.mark.simulated(devices=2, gib=1)
def test_the_error_accounts_for_the_memory():
    use_ours(maximum_pool_size=512 * MIB)
    torch.cuda.set_device(1)
    _kept = block(100 * MIB), rmm.DeviceBuffer(size=200 * MIB)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        block(300 * MIB)
    free = torch.cuda.mem_get_info()[0] / MIB
    assert str(caught.value).startswith(
        "CUDA out of memory. Tried to allocate 300.00 MiB. GPU 1 has a total capacity of 1024.00 "
        f"MiB of which {free:.2f} MiB is free.\n"
    )
    assert re.search(
        r"200.00 MiB +20% +live in rmm\n +100.00 MiB +10% +live in torch", str(caught.value)
    )


@pytest.mark.simulated(devices=1, gib=1)
def test_observers_are_called_and_may_take_a_snapshot(resource):
    def scenario():
        calls = []

        def observe(device, size, allowed, free):
            assert torch.cuda.memory_snapshot()
            calls.append((device, size, allowed, free == torch.cuda.mem_get_info()[0]))

        _kept = block(MIB)
        torch._C._cuda_attach_out_of_memory_observer(observe)
        with pytest.raises(torch.OutOfMemoryError):
            block(2 * GIB)
        return calls, torch.cuda.memory_stats()["num_ooms"]

    assert same_under_both(scenario, **resource) == ([(0, 2 * GIB, GIB, True)], 1)


@pytest.mark.simulated(devices=1, gib=1)
def test_cached_memory_is_reclaimed_before_failing(either_allocator):
    with torch.cuda.stream(torch.cuda.Stream()):
        [block(100 * MIB) for _ in range(9)]
    assert block(900 * MIB).numel() == 900 * MIB
    assert torch.cuda.memory_stats()["num_ooms"] == 0


@pytest.mark.simulated(devices=2, gib=1)
def test_the_memory_fraction_is_enforced_on_its_device_and_can_be_lifted(resource):
    def fits(size, device):
        try:
            block(size, device)
        except torch.OutOfMemoryError:
            return False
        return True

    def scenario():
        torch.cuda.set_per_process_memory_fraction(0.25, 0)
        seen = [torch.cuda.get_per_process_memory_fraction(device) for device in (0, 1)]
        seen += fits(200 * MIB, 0), fits(300 * MIB, 0), fits(300 * MIB, 1)
        torch.cuda.set_per_process_memory_fraction(1.0, 0)
        return [*seen, fits(300 * MIB, 0)]

    assert same_under_both(scenario, **resource) == [0.25, 1.0, True, False, True, True]


@pytest.mark.simulated(devices=2, gib=1)
def test_the_fraction_in_the_allocator_settings_is_enforced_and_opens_no_context():
    def scenario():
        torch._C._accelerator_setAllocatorSettings("per_process_memory_fraction:0.25")
        with pytest.raises(torch.OutOfMemoryError):
            block(300 * MIB, "cuda:0")
        return torch.cuda.get_per_process_memory_fraction(1), simcuda.contexts()

    assert same_under_both(scenario, devices=0) == (0.25, {0})


@pytest.mark.gpu
def test_empty_cache_stops_at_the_initial_size_and_only_trim_goes_below():
    use_ours(initial_pool_size=64 * MIB)
    block(512 * MIB)
    assert torch.cuda.memory_reserved() >= 512 * MIB
    torch.cuda.empty_cache()
    assert 64 * MIB <= torch.cuda.memory_reserved() < 128 * MIB
    rmm_ext.trim()
    assert torch.cuda.memory_reserved() == 0


@pytest.mark.simulated(devices=4)
def test_empty_cache_gives_memory_to_the_driver_and_touches_no_other_device():
    def scenario():
        torch.cuda.set_device(2)
        block(512 * MIB)
        torch.cuda.empty_cache()
        torch.cuda.memory_snapshot()
        torch.cuda.memory_stats(1)
        return torch.cuda.memory_reserved(), simcuda.used(2), simcuda.contexts()

    assert same_under_both(scenario, devices=2) == (0, 0, {2})


@pytest.mark.simulated(devices=1, gib=1)
def test_the_error_names_memory_that_graphs_keep():
    use_ours()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        block(600 * MIB).zero_()
    with pytest.raises(torch.OutOfMemoryError) as caught:
        block(600 * MIB)
    assert re.search(r"60\d\.\d\d MiB +59% +kept for CUDA graphs", str(caught.value))


@pytest.mark.simulated(devices=1, gib=1)
def test_over_rmms_pool_the_error_names_that_pools_cap():
    use_ours(pool="rmm", initial_pool_size=64 * MIB, maximum_pool_size=128 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match=r"128.0+ MiB") as caught:
        block(200 * MIB)
    assert "the limit is the RMM resource's own" in str(caught.value)


@pytest.mark.simulated(devices=1)
@pytest.mark.parametrize("call", [lambda: block(256 * MIB), torch.cuda.empty_cache])
def test_after_a_failed_kernel_errors_have_pytorchs_type_and_code(resource, call):
    def scenario():
        block(32 * MIB).zero_()
        simcuda.sticky_error()
        with pytest.raises(torch.AcceleratorError) as caught:
            call()
            block(256 * MIB)  # where there was nothing to give back
        return caught.value.error_code, str(caught.value).splitlines()[0]

    assert same_under_both(scenario, **resource)[0] == simcuda.ILLEGAL_ADDRESS


@pytest.mark.gpu
def test_deleting_an_unknown_pointer_is_a_runtime_error(either_allocator):
    tensor = block(4096)
    with pytest.raises(RuntimeError, match="invalid device pointer"):
        torch.cuda.caching_allocator_delete(tensor.data_ptr() + 512)
