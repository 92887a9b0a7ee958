"""torch_memory_saver's way to pause and resume, on simulated GPUs: a handle for each segment."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver

from benchmarks import machine

_COUNTED = (
    *("cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemUnmap", "cuMemRelease"),
    *("cuMemHostAlloc", "cuMemFreeHost", "cuMemcpyDtoHAsync", "cuMemcpyHtoDAsync"),
)


class Cost(NamedTuple):
    seconds: float  # modelled
    calls: int


def cost_of(action: Callable[[], object]) -> Cost:
    def now() -> Cost:
        torch.cuda.synchronize()
        simulator = machine.simulator()
        return Cost(simulator.clock(), sum(map(simulator.calls, _COUNTED)))

    before = now()
    action()
    after = now()
    return Cost(after.seconds - before.seconds, after.calls - before.calls)


def _ok(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise RuntimeError(f"a driver call failed: {result[0]}")
    return result[-1]


def _copy_out_and_in(host: int, address: Any, size: int) -> None:
    _ok(driver.cuMemcpyDtoHAsync(host, address, size, 0))
    _ok(driver.cuMemcpyHtoDAsync(address, host, size, 0))


def cycle(sizes: list[int], *, keep: bool) -> tuple[Cost, float]:
    """The cost of a pause and a resume of those segments, and the seconds of its copies alone."""
    wanted, rights = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
    wanted.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    wanted.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    rights.location.type = wanted.location.type
    rights.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    address = _ok(driver.cuMemAddressReserve(max(sizes), 0, 0, 0))
    copies = []

    def make_the_calls() -> None:
        for size in sizes:
            handle = _ok(driver.cuMemCreate(size, wanted, 0))
            _ok(driver.cuMemMap(address, size, 0, handle, 0))
            _ok(driver.cuMemSetAccess(address, size, [rights], 1))
            if keep:
                host = _ok(driver.cuMemHostAlloc(size, 0))
                copies.append(cost_of(partial(_copy_out_and_in, host, address, size)).seconds)
                _ok(driver.cuMemFreeHost(host))
            _ok(driver.cuMemUnmap(address, size))
            _ok(driver.cuMemRelease(handle))

    return cost_of(make_the_calls), sum(copies)
