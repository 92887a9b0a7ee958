"""When something else sets a GPU's resource."""

import pytest
import rmm

import rmm_ext
import simcuda
from cli.programs import under_run
from pytorch.helpers import GIB, MIB, block

pytestmark = pytest.mark.simulated(devices=2, gib=8)


def swap_and_restore():
    pool = rmm.mr.get_current_device_resource()
    rmm.mr.set_current_device_resource(rmm.mr.CudaMemoryResource())
    held = simcuda.used(0)
    rmm.mr.set_current_device_resource(pool)
    return held


def test_a_swap_that_is_undone_costs_no_driver_call_and_is_told_once(capfd):
    rmm_ext.setup()
    block(GIB)
    before = simcuda.memory_calls()
    for _ in range(3):
        swap_and_restore()
        block(GIB)
    assert simcuda.memory_calls() == before
    (notice,) = capfd.readouterr().err.splitlines()
    assert f"a CudaMemoryResource replaces the pool of GPU 0, at {__file__}:" in notice


def test_but_the_other_resource_is_not_left_without_room():
    rmm_ext.setup()
    block(5 * GIB)
    assert swap_and_restore() == 0


def test_rmms_reinitialize_is_told_of(capfd):
    rmm_ext.setup()
    rmm.reinitialize()
    assert f"replaces the pool of every GPU, at {__file__}:" in capfd.readouterr().err


def test_what_draws_on_the_pool_or_was_asked_of_us_is_not(capfd):
    rmm_ext.setup()
    pool = rmm.mr.get_current_device_resource()
    for resource in (rmm.mr.TrackingResourceAdaptor(pool), rmm.mr.PoolMemoryResource(pool, MIB)):
        rmm.mr.set_current_device_resource(resource)
    rmm_ext.reinitialize(pool_allocator=False)
    rmm.mr.set_current_device_resource(rmm.mr.ManagedMemoryResource())
    assert capfd.readouterr().err == ""


def test_under_run_it_is_told_before_the_pool_is_built(tmp_path):
    code = "rmm.mr.set_per_device_resource(1, rmm.mr.CudaMemoryResource())"
    assert "replaces the pool of GPU 1" in under_run(tmp_path, code).stderr
