"""Short forms of the CUDA driver's calls, for tests that speak to it directly."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

from cuda.bindings import driver

PAGE = 2 << 20
PER_THREAD = 2
Status = driver.CUresult
Mode = driver.CUstreamCaptureMode
DESCRIPTOR = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
FABRIC = driver.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_FABRIC


def ok(result):
    """The values that a call returned, which must have succeeded."""
    status, *values = result
    assert int(status) == 0, status
    return values[0] if len(values) == 1 else values


def status(result):
    """A call's status without its prefix: "INVALID_VALUE"."""
    return Status(int(result[0])).name.removeprefix("CUDA_").removeprefix("ERROR_")


def select(device):
    """Makes the device's primary context current, and returns it."""
    ok(driver.cuInit(0))
    context = ok(driver.cuDevicePrimaryCtxRetain(device))
    ok(driver.cuCtxSetCurrent(context))
    return context


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def event():
    return ok(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))


def new_stream():
    return int(ok(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)))


def properties(device=0, *, exportable=False, fabric=False, rdma=False, location="DEVICE"):
    """With the location "HOST_NUMA", `device` is a NUMA node."""
    wanted = driver.CUmemAllocationProp()
    wanted.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    wanted.location.type = getattr(driver.CUmemLocationType, f"CU_MEM_LOCATION_TYPE_{location}")
    wanted.location.id = device
    wanted.requestedHandleTypes = exportable * DESCRIPTOR | fabric * FABRIC
    wanted.allocFlags.gpuDirectRDMACapable = int(rdma)
    return wanted


def pointer_attribute(address, name):
    attribute = getattr(driver.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}")
    return int(ok(driver.cuPointerGetAttribute(attribute, address)))


def device_attribute(name, device=0):
    attribute = getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return ok(driver.cuDeviceGetAttribute(attribute, device))


def pool_flags():
    """The options of `create` that the pool itself chooses on the current device."""
    from rmm_ext.mr import VirtualPoolMemoryResource

    pool = VirtualPoolMemoryResource()
    pointer = pool.allocate(PAGE)
    handle = ok(driver.cuMemRetainAllocationHandle(pointer))
    chosen = ok(driver.cuMemGetAllocationPropertiesFromHandle(handle))
    handle_types = pointer_attribute(pointer, "ALLOWED_HANDLE_TYPES")
    ok(driver.cuMemRelease(handle))
    pool.deallocate(pointer, PAGE)
    return {
        "exportable": bool(handle_types & DESCRIPTOR),
        "fabric": bool(handle_types & FABRIC),
        "rdma": bool(chosen.allocFlags.gpuDirectRDMACapable),
    }


def create(size=PAGE, **options):
    return ok(driver.cuMemCreate(size, properties(**options), 0))


def rights(device, *, write=True, location="DEVICE"):
    access = driver.CUmemAccessDesc()
    access.location.type = getattr(driver.CUmemLocationType, f"CU_MEM_LOCATION_TYPE_{location}")
    access.location.id = device
    access.flags = driver.CUmemAccess_flags(3 if write else 1)
    return access


def grant(address, size, device, **options):
    return driver.cuMemSetAccess(address, size, [rights(device, **options)], 1)


def reserve(size):
    return int(ok(driver.cuMemAddressReserve(size, 0, 0, 0)))


def map_anywhere(handle, size=PAGE, device=0):
    address = reserve(size)
    ok(driver.cuMemMap(address, size, 0, handle, 0))
    ok(grant(address, size, device))
    return address


def mapped(size=PAGE, device=0):
    """The address of new memory, mapped and accessible from its own device."""
    handle = create(size, device=device)
    address = map_anywhere(handle, size, device)
    ok(driver.cuMemRelease(handle))
    return address


def write(address, data):
    ok(driver.cuMemcpyHtoD(address, data, len(data)))


def read(address, size):
    data = ctypes.create_string_buffer(size)
    ok(driver.cuMemcpyDtoH(ctypes.addressof(data), address, size))
    return data.raw


def has_legacy_ipc(pointer):
    return bool(pointer_attribute(pointer, "IS_LEGACY_CUDA_IPC_CAPABLE"))


def is_in_one_allocation(pointer, size):
    start, length = ok(driver.cuMemGetAddressRange(pointer))
    return pointer + size <= int(start) + length
