"""Systems whose driver answers differently when memory is short."""

import pytest
import rmm

import rmm_ext
import simcuda
from core.helpers import GiB, MiB


@pytest.mark.simulated(devices=1, gib=1, wsl=True)
def test_on_wsl_a_full_gpu_is_out_of_memory_and_the_pool_goes_on():
    rmm_ext.reinitialize()
    kept = rmm.DeviceBuffer(size=256 * MiB)
    simcuda.take(0, 512 * MiB)
    creations = simcuda.calls("cuMemCreate")
    with pytest.raises(MemoryError, match="cannot allocate 512.00 MiB"):
        rmm.DeviceBuffer(size=512 * MiB)
    assert simcuda.calls("cuMemCreate") > creations
    assert rmm_ext.stats().held_bytes == kept.size
    assert rmm.DeviceBuffer(size=128 * MiB).ptr


@pytest.mark.simulated(devices=1, gib=8, integrated=True)
@pytest.mark.parametrize("initial_pool_size", [None, "75%"])
def test_an_integrated_gpu_gives_more_than_it_calls_free(initial_pool_size):
    rmm_ext.reinitialize(initial_pool_size=initial_pool_size)
    kept = rmm.DeviceBuffer(size=7 * GiB)
    with pytest.raises(MemoryError):
        rmm.DeviceBuffer(size=2 * GiB)
    assert rmm_ext.stats().live_bytes == kept.size
