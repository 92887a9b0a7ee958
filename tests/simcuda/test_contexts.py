"""Devices, contexts and the settings that describe the machine."""

import ctypes
import os
import uuid

import pytest
from cuda.bindings import driver, runtime

import simcuda
from support import run_python
from support.driver import PAGE, event, in_thread, ok, properties, select, status

pytestmark = pytest.mark.simulated


def visible_uuids():
    ok(driver.cuInit(0))
    devices = range(ok(driver.cuDeviceGetCount()))
    return [f"GPU-{uuid.UUID(bytes=ok(driver.cuDeviceGetUuid(d)).bytes)}" for d in devices]


def nvml_uuids():
    nvml = ctypes.CDLL("libnvidia-ml.so.1")
    count, handle, text = ctypes.c_uint(), ctypes.c_void_p(), ctypes.create_string_buffer(96)
    assert nvml.nvmlDeviceGetCount_v2(ctypes.byref(count)) == 0
    for index in range(count.value):
        assert nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)) == 0
        assert nvml.nvmlDeviceGetUUID(handle, text, 96) == 0
        yield text.value.decode()


def test_the_driver_needs_initialising():
    assert status(driver.cuDeviceGetCount()) == "NOT_INITIALIZED"


@pytest.mark.parametrize(
    "call",
    [
        lambda: driver.cuMemAlloc(PAGE),
        lambda: driver.cuMemGetInfo(),
        lambda: driver.cuStreamCreate(0),
        lambda: driver.cuEventCreate(0),
        lambda: driver.cuStreamSynchronize(0),
        lambda: driver.cuCtxSynchronize(),
        lambda: driver.cuCtxPopCurrent(),
    ],
)
def test_a_call_without_a_current_context_is_a_violation(call):
    select(0)
    with simcuda.expect_violation("no context"):
        assert status(in_thread(call)) == "INVALID_CONTEXT"


def test_set_device_opens_a_context_and_get_device_does_not():
    assert ok(runtime.cudaGetDevice()) == 0
    assert simcuda.contexts() == set()
    ok(runtime.cudaSetDevice(3))
    assert simcuda.contexts() == {3}
    assert int(ok(driver.cuCtxGetDevice())) == 3


def test_the_runtimes_device_is_the_top_of_the_drivers_stack():
    ok(runtime.cudaSetDevice(3))
    ok(driver.cuCtxPushCurrent(ok(driver.cuDevicePrimaryCtxRetain(5))))
    assert ok(runtime.cudaGetDevice()) == 5
    assert in_thread(lambda: ok(runtime.cudaGetDevice())) == 0
    ok(driver.cuCtxPopCurrent())
    assert ok(runtime.cudaGetDevice()) == 3
    assert simcuda.contexts() == {3, 5}


def test_the_runtime_opens_device_0_for_a_thread_that_chose_none():
    ok(runtime.cudaSetDevice(3))
    assert simcuda.owner(in_thread(lambda: ok(runtime.cudaMalloc(1)))) == 0
    assert simcuda.contexts() == {0, 3}


def test_the_last_release_destroys_a_context_and_what_it_holds():
    select(1)
    ok(driver.cuMemAlloc(1))
    simcuda.create_stream()
    event()
    ok(driver.cuDevicePrimaryCtxRelease(1))
    assert (simcuda.used(1), simcuda.live_streams(), simcuda.live_events()) == (0, 0, 0)
    with simcuda.expect_violation("released"):
        assert status(driver.cuMemAlloc(1)) == "CONTEXT_IS_DESTROYED"
        assert status(driver.cuDevicePrimaryCtxRelease(1)) == "INVALID_CONTEXT"


@pytest.mark.parametrize(
    ("listed", "boards"),
    [("5,2", [5, 2]), ("1, 4", [1, 4]), ("0,2,-1,1", [0, 2]), ("3,8,1", [3]), ("6,x,1", [6])],
)
def test_visible_devices_by_index(listed, boards):
    os.environ["CUDA_VISIBLE_DEVICES"] = listed
    everything = list(nvml_uuids())
    assert len(set(everything)) == 8
    assert visible_uuids() == [everything[board] for board in boards]


def test_visible_devices_by_uuid_or_unique_prefix():
    everything = list(nvml_uuids())
    os.environ["CUDA_VISIBLE_DEVICES"] = f"{everything[6]},{everything[2][:10]},GPU-0,1"
    assert visible_uuids() == [everything[6], everything[2]]


@pytest.mark.parametrize(
    ("name", "value"), [("CUDA_VISIBLE_DEVICES", ""), ("SIMCUDA_DEVICES", "0")]
)
def test_no_devices(name, value):
    os.environ[name] = value
    assert status(driver.cuInit(0)) == "NO_DEVICE"
    assert status(runtime.cudaGetDeviceCount()) == "NO_DEVICE"


@pytest.mark.parametrize(("initialised", "expected"), [(True, 3), (False, 0)])
def test_cuda_is_refused_in_a_fork_of_a_process_that_initialised_it(initialised, expected):
    if initialised:
        select(0)
    if not (child := os.fork()):
        os._exit(max(int(driver.cuInit(0)[0]), int(runtime.cudaMalloc(1)[0])))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == expected


@pytest.mark.parametrize(
    "present",
    [
        True,
        pytest.param(False, marks=pytest.mark.simulated(context_events=False)),
        pytest.param(False, marks=pytest.mark.simulated(driver_version=12040)),
    ],
)
def test_a_driver_without_context_events(present):
    library = ctypes.CDLL("libcuda.so.1")
    dlsym = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)(("dlsym", library))
    assert bool(dlsym(library._handle, b"cuCtxRecordEvent")) == present


@pytest.mark.simulated(virtual_memory=False)
def test_a_device_without_virtual_memory():
    select(0)
    supported = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
    assert ok(driver.cuDeviceGetAttribute(supported, 0)) == 0
    assert status(driver.cuMemAddressReserve(PAGE, 0, 0, 0)) == "NOT_SUPPORTED"
    assert status(driver.cuMemCreate(PAGE, properties(), 0)) == "NOT_SUPPORTED"


@pytest.mark.simulated(refuse_rdma=True, exportable=False)
def test_refused_allocation_flags():
    select(0)
    rdma = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED
    assert ok(driver.cuDeviceGetAttribute(rdma, 0)) == 1
    assert status(driver.cuMemCreate(PAGE, properties(rdma=True), 0)) == "INVALID_DEVICE"
    assert status(driver.cuMemCreate(PAGE, properties(exportable=True), 0)) == "NOT_SUPPORTED"
    ok(driver.cuMemCreate(PAGE, properties(), 0))


@pytest.mark.simulated(fail="cuMemAlloc:2")
def test_ordered_failures():
    select(0)
    simcuda.fail("cuMemAlloc_v2", nth=4, status=999, times=2)
    simcuda.fail("cuMemMap")
    seen = [status(driver.cuMemAlloc(1)) for _ in range(6)]
    assert seen == ["SUCCESS", "OUT_OF_MEMORY", "SUCCESS", "UNKNOWN", "UNKNOWN", "SUCCESS"]
    assert simcuda.calls("cuMemAlloc") == 6
    assert simcuda.clear_failures() == 1
    with pytest.raises(ValueError, match="cuMemAloc"):
        simcuda.fail("cuMemAloc")


def test_a_sticky_error_stays():
    select(0)
    simcuda.sticky_error()
    assert status(driver.cuMemAlloc(1)) == "ILLEGAL_ADDRESS"
    assert [status(runtime.cudaGetLastError()) for _ in range(2)] == ["ILLEGAL_ADDRESS"] * 2


def test_calls_of_ended_threads_still_count():
    before = simcuda.driver_calls()
    in_thread(runtime.cudaGetDevice)
    assert simcuda.driver_calls() == before + 1


def test_cuda_stops_before_older_exit_handlers_run():
    code = """
import ctypes
libc, cuda = ctypes.CDLL(None), ctypes.CDLL("libcuda.so.1")
libc.__cxa_atexit(cuda.cuCtxSynchronize, None, None)  # with no context, a violation if CUDA is up
assert cuda.cuInit(0) == 0
"""
    assert run_python("-c", code).stderr == ""


def test_a_context_has_a_new_id_and_no_flags_after_its_last_release():
    first = int(ok(driver.cuCtxGetId(select(0))))
    ok(driver.cuCtxSetFlags(driver.CUctx_flags.CU_CTX_SYNC_MEMOPS))
    assert ok(driver.cuCtxGetFlags()) == driver.CUctx_flags.CU_CTX_SYNC_MEMOPS
    ok(driver.cuDevicePrimaryCtxRelease(0))
    assert int(ok(driver.cuCtxGetId(select(0)))) != first
    assert ok(driver.cuCtxGetFlags()) == 0
