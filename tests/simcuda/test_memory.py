"""Allocations, virtual memory, access rights and sharing between processes."""

import ctypes
import os

import pytest
from cuda.bindings import driver, runtime

import simcuda
from support import ROOT, run_python
from support.driver import (
    DESCRIPTOR,
    FABRIC,
    PAGE,
    create,
    device_attribute,
    event,
    grant,
    map_anywhere,
    mapped,
    ok,
    pointer_attribute,
    properties,
    read,
    reserve,
    select,
    status,
    write,
)

pytestmark = pytest.mark.simulated

BETWEEN_DEVICES = runtime.cudaMemcpyKind.cudaMemcpyDeviceToDevice


@pytest.fixture(autouse=True)
def context(_simulated_gpus):
    return select(0)


def in_another_process(code, **options):
    prelude = f"import sys; sys.path.append({str(ROOT / 'tests')!r})\n"
    prelude += "from support.driver import *\nselect(0)\n"
    return run_python("-c", prelude + code, **options).stdout.strip()


@pytest.mark.simulated(mib=2, wsl=True)
def test_on_wsl2_a_page_past_the_capacity_is_refused_only_when_it_is_made_accessible():
    first, address = create(), reserve(PAGE)
    ok(driver.cuMemMap(address, PAGE, 0, create(), 0))
    assert status(grant(address, PAGE, 0)) == "NOT_READY"
    ok(driver.cuMemRelease(first))
    assert status(grant(address, PAGE, 0)) == "SUCCESS"


@pytest.mark.simulated(mib=8, integrated=True)
def test_an_integrated_gpu_gives_more_than_it_calls_free():
    assert ok(
        driver.cuDeviceGetAttribute(driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_INTEGRATED, 0)
    )
    assert ok(driver.cuMemGetInfo()) == [2 * PAGE, 4 * PAGE]
    create(4 * PAGE)
    assert ok(driver.cuMemGetInfo()) == [0, 4 * PAGE]


@pytest.mark.simulated(mib=8)
def test_capacity_is_shared_with_other_users_but_not_binding_on_managed_memory():
    ok(driver.cuMemAlloc(1))
    simcuda.take(0, 2 * PAGE)
    assert ok(driver.cuMemGetInfo()) == [PAGE, 4 * PAGE]
    assert status(driver.cuMemCreate(2 * PAGE, properties(), 0)) == "OUT_OF_MEMORY"
    assert status(driver.cuMemAlloc(2**64 - 1)) == "OUT_OF_MEMORY"
    simcuda.take(0, -2 * PAGE)
    plain, managed = mapped(2 * PAGE), int(ok(driver.cuMemAllocManaged(9 * PAGE, 1)))
    assert (simcuda.is_managed(plain), simcuda.is_managed(managed + 5)) == (False, True)


def test_a_double_free_is_a_violation():
    block = ok(driver.cuMemAlloc(1))
    ok(driver.cuMemFree(block))
    with simcuda.expect_violation("live allocation"):
        assert status(driver.cuMemFree(block)) == "INVALID_VALUE"


def test_memory_lives_until_its_handle_and_mappings_are_gone():
    handle = create()
    first, second = map_anywhere(handle), map_anywhere(handle)
    write(first, b"same")
    assert read(second, 4) == b"same"
    assert simcuda.physical(first + 9) == simcuda.physical(second + 9) != simcuda.physical(first)
    ok(driver.cuMemRelease(handle))
    ok(driver.cuMemUnmap(first, PAGE))
    assert (simcuda.used(0), simcuda.mappings()) == (PAGE, 1)
    ok(driver.cuMemUnmap(second, PAGE))
    ok(driver.cuMemAddressFree(second, PAGE))
    assert (simcuda.used(0), simcuda.peak(0), simcuda.reserved_addresses()) == (0, PAGE, PAGE)
    assert simcuda.memory_calls() == 6


@pytest.mark.parametrize(
    ("rule", "call"),
    [
        ("granularity", lambda at: driver.cuMemCreate(PAGE + 4096, properties(), 0)),
        ("page size", lambda at: driver.cuMemAddressReserve(100, 0, 0, 0)),
        ("power of two", lambda at: driver.cuMemAddressReserve(PAGE, 3 * PAGE, 0, 0)),
        ("granularity", lambda at: driver.cuMemMap(reserve(2 * PAGE) + 4096, PAGE, 0, create(), 0)),
        ("mapped whole", lambda at: driver.cuMemMap(reserve(PAGE), PAGE, 0, create(2 * PAGE), 0)),
        ("inside", lambda at: driver.cuMemMap(reserve(PAGE), 2 * PAGE, 0, create(2 * PAGE), 0)),
        ("already mapped", lambda at: driver.cuMemMap(at + PAGE, PAGE, 0, create(), 0)),
        ("whole mappings", lambda at: driver.cuMemUnmap(at, PAGE)),
        ("whole mappings", lambda at: driver.cuMemUnmap(at + PAGE, PAGE)),
        ("whole mappings", lambda at: grant(reserve(PAGE), PAGE, 0)),
        ("still has mappings", lambda at: driver.cuMemAddressFree(at, 2 * PAGE)),
        ("exactly one", lambda at: driver.cuMemAddressFree(reserve(2 * PAGE), PAGE)),
        ("not live", lambda at: driver.cuMemRelease(12345)),
        ("exportable", lambda at: driver.cuMemExportToShareableHandle(create(), DESCRIPTOR, 0)),
        ("runs past", lambda at: driver.cuMemsetD8(at + PAGE, 0, PAGE + 1)),
        ("runs past", lambda at: driver.cuMemsetD8(ok(driver.cuMemAlloc(8)), 0, 9)),
        ("not mapped", lambda at: driver.cuMemsetD8(reserve(PAGE), 0, 1)),
    ],
)
def test_misused_memory_is_a_violation(rule, call):
    address = mapped(2 * PAGE)
    with simcuda.expect_violation(rule):
        assert status(call(address)) in ("INVALID_VALUE", "NOT_SUPPORTED")
    assert simcuda.owner(address + PAGE) == 0


@pytest.mark.simulated(lazy=True)
@pytest.mark.parametrize(
    "queue",
    [
        lambda stream, address: simcuda.enqueue(stream, address, 1),
        lambda stream, address: ok(driver.cuMemsetD8Async(address, 0, 1, stream)),
        lambda stream, address: ok(driver.cuMemcpyDtoDAsync(mapped(), address, 1, stream)),
    ],
)
def test_unmapping_under_queued_work_is_a_violation(queue):
    address, stream = mapped(), simcuda.create_stream()
    queue(stream, address)
    with simcuda.expect_violation("queued work"):
        driver.cuMemUnmap(address, PAGE)
    simcuda.finish(stream)
    ok(driver.cuMemUnmap(address, PAGE))


def test_a_new_mapping_has_no_access_rights():
    address = reserve(PAGE)
    ok(driver.cuMemMap(address, PAGE, 0, create(), 0))
    with simcuda.expect_violation("access rights"):
        driver.cuMemcpyDtoD(mapped(), address, 1)
    ok(grant(address, PAGE, 0, write=False))
    assert read(address, 1) == b"\0"
    with simcuda.expect_violation("access rights"):
        driver.cuMemsetD8(address, 0, 1)


def test_a_plain_copy_between_devices_needs_rights_and_a_peer_copy_does_not():
    here, there = mapped(), mapped(device=1)
    ok(runtime.cudaMemcpyPeerAsync(there, 1, here, 0, 1, 0))
    ok(runtime.cudaDeviceEnablePeerAccess(1, 0))  # says nothing about mappings
    with simcuda.expect_violation("access rights"):
        assert status(runtime.cudaMemcpyAsync(there, here, 1, BETWEEN_DEVICES, 0)) != "SUCCESS"
    assert not simcuda.can_access(there, 0)
    ok(grant(there, PAGE, 0))
    ok(runtime.cudaMemcpyAsync(there, here, 1, BETWEEN_DEVICES, 0))
    assert simcuda.can_access(there, 0)


@pytest.mark.simulated(peer_access=False)
def test_devices_that_cannot_be_peers():
    assert ok(driver.cuDeviceCanAccessPeer(0, 1)) == 0
    assert status(grant(mapped(), PAGE, 1)) == "INVALID_DEVICE"
    assert status(runtime.cudaDeviceEnablePeerAccess(1, 0)) == "PEER_ACCESS_UNSUPPORTED"
    here = ok(runtime.cudaMalloc(1))
    select(1)
    ok(runtime.cudaMemcpyAsync(ok(runtime.cudaMalloc(1)), here, 1, BETWEEN_DEVICES, 0))
    with simcuda.expect_violation("access rights"):
        simcuda.enqueue(0, here, 1)


def test_an_exported_descriptor_carries_memory_to_another_process():
    handle = create(exportable=True)
    address = map_anywhere(handle)
    write(address, b"sent")
    descriptor = int(ok(driver.cuMemExportToShareableHandle(handle, DESCRIPTOR, 0)))
    code = f"""
kind = driver.CUmemAllocationHandleType(1)
address = map_anywhere(ok(driver.cuMemImportFromShareableHandle({descriptor}, kind)))
print(read(address, 4).decode())
write(address, b"back")
"""
    assert in_another_process(code, pass_fds=[descriptor]) == "sent"
    assert read(address, 4) == b"back"
    reopened = os.open(f"/proc/self/fd/{descriptor}", os.O_RDWR)
    assert status(driver.cuMemImportFromShareableHandle(reopened, DESCRIPTOR)) == "INVALID_VALUE"


@pytest.mark.parametrize("exportable", [False, True])
@pytest.mark.parametrize(
    ("fabric", "advertised", "answer"),
    [
        pytest.param(fabric, advertised, answer, marks=pytest.mark.simulated(fabric=fabric))
        for fabric, advertised, answer in [
            (False, 0, "NOT_SUPPORTED"),
            (True, 1, "SUCCESS"),
            ("refused", 1, "NOT_PERMITTED"),
        ]
    ],
)
def test_fabric_handles_are_absent_present_or_refused(fabric, advertised, answer, exportable):
    assert device_attribute("HANDLE_TYPE_FABRIC_SUPPORTED") == advertised
    wanted = properties(fabric=True, exportable=exportable)
    assert status(driver.cuMemCreate(PAGE, wanted, 0)) == answer
    assert status(driver.cuMemCreate(PAGE, properties(exportable=exportable), 0)) == "SUCCESS"


@pytest.mark.simulated(fabric=True)
def test_a_fabric_handle_carries_memory_to_a_process_that_has_a_channel():
    handle = create(fabric=True)
    write(map_anywhere(handle), b"sent")
    shared = ok(driver.cuMemExportToShareableHandle(handle, FABRIC, 0))
    code = f"""
shared = ctypes.create_string_buffer({ctypes.string_at(shared.getPtr(), 64)!r})
result = driver.cuMemImportFromShareableHandle(ctypes.addressof(shared), FABRIC)
print(status(result) if result[0] else read(map_anywhere(result[1]), 4).decode())
"""
    assert in_another_process(code) == "sent"
    assert in_another_process(code, env={"SIMCUDA_FABRIC": "refused"}) == "NOT_PERMITTED"
    with simcuda.expect_violation("not created with fabric handles"):
        driver.cuMemExportToShareableHandle(create(exportable=True), FABRIC, 0)


@pytest.mark.simulated(fabric=True)
def test_a_transport_can_ask_how_a_pointer_may_be_shared():
    handle = create(exportable=True, fabric=True)
    page, plain = map_anywhere(handle), int(ok(driver.cuMemAlloc(PAGE)))
    assert pointer_attribute(page, "ALLOWED_HANDLE_TYPES") == DESCRIPTOR | FABRIC
    assert pointer_attribute(plain, "ALLOWED_HANDLE_TYPES") == 0
    assert pointer_attribute(page, "MEMPOOL_HANDLE") == 0
    ids = {pointer_attribute(address, "BUFFER_ID") for address in (page, page + 8, plain)}
    assert len(ids) == 2
    ok(driver.cuMemUnmap(page, PAGE))
    ok(driver.cuMemMap(page, PAGE, 0, create(), 0))
    assert pointer_attribute(page, "BUFFER_ID") not in ids


def test_the_driver_registers_host_memory():
    buffer = ctypes.create_string_buffer(4096)
    ok(driver.cuMemHostRegister(ctypes.addressof(buffer), 4096, 0))
    assert simcuda.host_used() == 4096
    ok(driver.cuMemHostUnregister(ctypes.addressof(buffer)))
    again = driver.cuMemHostUnregister(ctypes.addressof(buffer))
    assert (status(again), simcuda.host_used()) == ("HOST_MEMORY_NOT_REGISTERED", 0)


def test_legacy_ipc_carries_allocations_and_events_but_not_mappings():
    assert status(driver.cuIpcGetMemHandle(mapped())) == "INVALID_VALUE"
    block = ok(driver.cuMemAlloc(4))
    write(block, b"sent")
    memory = ok(driver.cuIpcGetMemHandle(block))
    marker = ok(driver.cuIpcGetEventHandle(ok(driver.cuEventCreate(6))))
    assert status(driver.cuIpcOpenMemHandle(memory, 1)) == "INVALID_CONTEXT"
    code = f"""
memory, marker = driver.CUipcMemHandle(), driver.CUipcEventHandle()
ctypes.memmove(memory.getPtr(), {read_handle(memory)!r}, 64)
ctypes.memmove(marker.getPtr(), {read_handle(marker)!r}, 64)
ok(driver.cuStreamWaitEvent(0, ok(driver.cuIpcOpenEventHandle(marker)), 0))
address = ok(driver.cuIpcOpenMemHandle(memory, 1))
print(read(address, 4).decode())
ok(driver.cuIpcCloseMemHandle(address))
"""
    assert in_another_process(code) == "sent"


def read_handle(handle):
    return ctypes.string_at(handle.getPtr(), 64)


@pytest.mark.simulated(lazy=True)
def test_work_at_a_pages_second_address_must_follow_that_at_its_first():
    handle = create()
    old, new = map_anywhere(handle), map_anywhere(handle)
    first, second, marker = simcuda.create_stream(), simcuda.create_stream(), event()
    simcuda.enqueue(first, old, 8)
    with simcuda.expect_violation("another address"):
        simcuda.enqueue(second, new, 8)
    ok(driver.cuEventRecord(marker, first))
    ok(driver.cuStreamWaitEvent(second, marker, 0))
    assert simcuda.enqueue(second, new, 8) > 0


def test_a_fill_of_words_is_aligned():
    with simcuda.expect_violation("not aligned"):
        assert status(driver.cuMemsetD32(mapped() + 2, 0, 1)) == "INVALID_VALUE"


def test_write_only_access_does_not_exist():
    # Through ctypes, since the bindings' enumeration has no such member.
    rights = (ctypes.c_int * 3)(1, 0, 2)  # on a device, number 0, the write bit alone
    arguments = ctypes.c_void_p(mapped()), ctypes.c_size_t(PAGE), rights, ctypes.c_size_t(1)
    with simcuda.expect_violation("unknown access flags"):
        assert ctypes.CDLL("libcuda.so.1").cuMemSetAccess(*arguments) == 1


@pytest.mark.simulated(mappings=70_000)
def test_mappings_end_at_the_drivers_limit_and_not_at_that_of_linux():
    handle, start = create(), reserve(70_001 * PAGE)
    for index in range(70_000):
        ok(driver.cuMemMap(start + index * PAGE, PAGE, 0, handle, 0))
    last = start + 69_999 * PAGE
    assert status(driver.cuMemMap(last + PAGE, PAGE, 0, handle, 0)) == "OUT_OF_MEMORY"
    grant(start, 70_000 * PAGE, 0)
    write(last, b"same page")
    assert read(start, 9) == b"same page"
