"""Pages of host memory, as cuda.h describes them under cuMemCreate and cuMemSetAccess."""

import ctypes

import pytest
from cuda.bindings import driver

import simcuda
from support.driver import (
    PAGE,
    create,
    device_attribute,
    grant,
    map_anywhere,
    ok,
    properties,
    read,
    reserve,
    rights,
    select,
    status,
    write,
)

pytestmark = pytest.mark.simulated


@pytest.fixture(autouse=True)
def context(_simulated_gpus):
    return select(0)


def try_to_create(size=PAGE, location="HOST_NUMA", **options):
    return status(driver.cuMemCreate(size, properties(location=location, **options), 0))


@pytest.mark.simulated(peer_access=False)
def test_a_host_page_takes_none_of_the_device_and_any_device_may_use_it():
    handle = create(location="HOST_NUMA")
    address = map_anywhere(handle)
    write(address, b"far")
    assert read(address, 3) == b"far"
    assert (simcuda.used(0), simcuda.host_used()) == (0, PAGE)
    kind = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
    assert ok(driver.cuPointerGetAttribute(kind, address)) == driver.CUmemorytype.CU_MEMORYTYPE_HOST
    assert not simcuda.can_access(address, 1)
    ok(grant(address, PAGE, 1))
    assert simcuda.can_access(address, 1)
    ok(driver.cuMemRelease(handle))
    ok(driver.cuMemUnmap(address, PAGE))
    assert simcuda.host_used() == 0


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"device": -1}, "the node must be 0"),
        ({"location": "HOST_NUMA_CURRENT"}, "must be named"),
        ({"location": "HOST", "exportable": True}, "cannot be exported|before CUDA 13"),
    ],
)
def test_a_location_that_cuda_refuses(options, rule):
    with simcuda.expect_violation(rule):
        assert try_to_create(**options) == "INVALID_VALUE"


@pytest.mark.simulated(driver_version=12080)
def test_cuda_12_wants_a_numa_node():
    with simcuda.expect_violation("before CUDA 13"):
        assert try_to_create(location="HOST") == "INVALID_VALUE"
    assert try_to_create() == "SUCCESS"


@pytest.mark.simulated(host_pages=False)
def test_a_container_may_refuse_them():
    assert try_to_create() == "NOT_SUPPORTED"


@pytest.mark.simulated(devices=4, numa_nodes=2, refusing_nodes="1")
def test_the_node_nearest_to_a_device_may_refuse_pages():
    assert [device_attribute("HOST_NUMA_ID", device) for device in range(4)] == [0, 0, 1, 1]
    answers = [try_to_create(device=node) for node in range(3)]
    assert answers == ["SUCCESS", "INVALID_VALUE", "INVALID_VALUE"]


@pytest.mark.simulated(numa_nodes=2)
def test_the_cpu_needs_a_grant_of_its_own():
    address = map_anywhere(create(location="HOST_NUMA", device=1))
    cpu = rights(0, location="HOST_NUMA").location
    assert (simcuda.numa_node(address), simcuda.numa_node(map_anywhere(create()))) == (1, -1)
    assert not simcuda.cpu_can_access(address)
    assert ok(driver.cuMemGetAccess(cpu, address)) == 0
    ok(grant(address, PAGE, 0, location="HOST_NUMA"))  # the node's number is ignored
    assert ok(driver.cuMemGetAccess(cpu, address)) == 3
    assert simcuda.cpu_can_access(address, PAGE)
    assert not simcuda.cpu_can_access(address, PAGE + 1)
    write(address, b"far")
    assert ctypes.string_at(address, 3) == b"far"


def test_the_cpu_cannot_be_granted_a_range_that_has_a_page_of_a_device():
    start = reserve(2 * PAGE)
    ok(driver.cuMemMap(start, PAGE, 0, create(location="HOST_NUMA"), 0))
    ok(driver.cuMemMap(start + PAGE, PAGE, 0, create(), 0))
    with simcuda.expect_violation("the CPU can only be given access"):
        assert status(grant(start, 2 * PAGE, 0, location="HOST_NUMA")) == "INVALID_VALUE"
    assert not simcuda.cpu_can_access(start)


@pytest.mark.simulated(host_mib=6)
def test_pages_and_pinned_memory_share_the_hosts_room():
    pinned = ok(driver.cuMemHostAlloc(2 * PAGE, 0))
    assert try_to_create(2 * PAGE) == "OUT_OF_MEMORY"
    assert try_to_create() == "SUCCESS"
    assert status(driver.cuMemHostAlloc(1, 0)) == "OUT_OF_MEMORY"
    ok(driver.cuMemFreeHost(pinned))
    assert simcuda.host_used() == PAGE


@pytest.mark.simulated(clock="overlapping")
def test_a_fill_pays_for_the_part_that_is_on_the_host():
    start = reserve(2 * PAGE)
    ok(driver.cuMemMap(start, PAGE, 0, create(), 0))
    ok(driver.cuMemMap(start + PAGE, PAGE, 0, create(location="HOST_NUMA"), 0))
    ok(grant(start, 2 * PAGE, 0))
    assert simcuda.on_host(start + 8, PAGE) == 8
    before = simcuda.clock(0)
    ok(driver.cuMemsetD8(start, 0, 2 * PAGE))
    assert simcuda.clock(0) - before == pytest.approx(PAGE / 16e9, rel=0.05)
