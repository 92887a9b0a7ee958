"""What a test can ask of the simulated GPUs. Importing this touches nothing.

Devices are numbered as CUDA numbers them in this process, and every figure is this process's.
Streams are handles: 0 is the legacy default stream and 2 the per-thread one.
"""

import contextlib
import ctypes
import functools
import re
from collections.abc import Iterator
from ctypes import c_char_p, c_int, c_long, c_size_t, c_void_p
from pathlib import Path
from typing import Any, Literal

from . import price_list

OUT_OF_MEMORY = 2
ILLEGAL_ADDRESS = 700


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, result: Any, *arguments: object) -> Any:
    function = getattr(_library(), f"simcuda_{name}")
    function.restype = result
    return function(*arguments)


def _number(name: str, result: Any, *arguments: object) -> int:
    return int(_call(name, result, *arguments))


def _cuda(name: str, *arguments: object) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise RuntimeError(f"{name} failed with status {status}")


def _known(function: str) -> bytes:
    if not any(hasattr(_library(), function + version) for version in ("", "_v2", "_v3")):
        raise ValueError(f"the simulator has no function named {function!r}")
    return function.encode()


def contexts() -> set[int]:
    """The devices on which this process has, or has had, a context."""
    bits = _call("contexts", ctypes.c_ulong)
    return {device for device in range(64) if bits >> device & 1}


def processes(machine: Path) -> set[int]:
    """The processes that have a context, or ended with one, in the folder SIMCUDA_MACHINE."""
    return {int(path.stem) for path in machine.glob("*.usage") if any(path.read_bytes())}


def used(device: int) -> int:
    """The bytes held from the driver, in whole 2 MiB pages."""
    return _number("used", c_size_t, device)


def peak(device: int) -> int:
    return _number("peak", c_size_t, device)


def take(device: int, size: int) -> None:
    """Another user of the device takes this many more bytes; a negative size gives them back."""
    _call("take", None, device, c_long(size))


def host_used() -> int:
    """The bytes of host memory that are pinned, or in pages made by cuMemCreate."""
    return _number("host_used", c_size_t)


def on_host(pointer: int, size: int = 1) -> int:
    """How many of these bytes lie in pages of host memory."""
    return _number("on_host", c_size_t, c_void_p(pointer), c_size_t(size))


def owner(pointer: int) -> int:
    """The device that holds this address, or -1 if nothing is mapped there."""
    return _number("owner", c_int, c_void_p(pointer))


def is_managed(pointer: int) -> bool:
    return bool(_call("is_managed", c_int, c_void_p(pointer)))


def can_access(pointer: int, device: int) -> bool:
    """Whether a kernel on that device may write to this address."""
    return bool(_call("can_access", c_int, c_void_p(pointer), device))


def cpu_can_access(pointer: int, size: int = 1) -> bool:
    """Whether all these bytes lie in host pages that the CPU has been allowed to read and write."""
    return bool(_call("cpu_can_access", c_int, c_void_p(pointer), c_size_t(size)))


def numa_node(pointer: int) -> int:
    """The NUMA node of the host page at this address, or -1."""
    return _number("numa_node", c_int, c_void_p(pointer))


def physical(pointer: int) -> int:
    """A number for the physical byte behind this address, or -1."""
    return _number("physical", c_long, c_void_p(pointer))


def calls(function: str) -> int:
    """How often this driver or runtime function has been called."""
    return _number("calls", c_long, _known(function))


def driver_calls() -> int:
    """All calls to the driver and the runtime, kernel launches included."""
    return _number("driver_calls", c_long)


def counter(name: Literal["launches", "copies_to_host"]) -> c_long:
    """Its `value` follows the count of kernels and graphs launched, or of copies from a device."""
    return c_long.in_dll(_library(), f"simcuda_{name}")


def memory_seconds() -> float:
    """The modelled price of the calls that got, mapped and released GPU memory. Needs no clock."""
    return float(_call("memory_seconds", ctypes.c_double))


def memory_calls() -> int:
    """Calls that allocate, free, create, release or map, and each mapping unmapped."""
    return _number("memory_calls", c_long)


def host_waits() -> int:
    """Calls that synchronize a stream, event or device; cudaFree is one."""
    return _number("host_waits", c_long)


def live_events() -> int:
    return _number("live_events", c_long)


def live_streams() -> int:
    return _number("live_streams", c_long)


def mappings() -> int:
    """How many mappings made by cuMemMap exist."""
    return _number("mappings", c_long)


def reserved_addresses() -> int:
    """The bytes of address space reserved by cuMemAddressReserve."""
    return _number("reserved_addresses", c_size_t)


def create_stream(*, blocking: bool = False) -> int:
    """A stream on the current device which, unlike torch's, can be destroyed."""
    stream = c_void_p()
    _cuda("cudaStreamCreateWithFlags", ctypes.byref(stream), int(not blocking))
    return stream.value or 0


def destroy_stream(stream: int) -> None:
    _cuda("cudaStreamDestroy", c_void_p(stream))


def enqueue(stream: int, pointer: int = 0, size: int = 0) -> int:
    """Queues a kernel that writes to the given range, and returns the number of that work."""
    return _number("enqueue_access", c_long, c_void_p(stream), c_void_p(pointer), c_size_t(size))


def ordered(first: int, work: int, second: int) -> bool:
    """Whether that work on `first` has finished, or must before new work on `second` starts."""
    return bool(_call("ordered", c_int, c_void_p(first), c_long(work), c_void_p(second)))


def finished(work: int) -> bool:
    return bool(_call("finished", c_int, c_long(work)))


def finish(stream: int | None = None) -> None:
    """Lets the work on one stream, or on all, finish. No host wait is counted."""
    if stream is None:
        _call("finish", None)
    else:
        _call("finish_stream", None, c_void_p(stream))


def clock(stream: int | None = None) -> float:
    """Modelled seconds: the host's time, or when the work now queued on a stream will end."""
    if stream is None:
        nanoseconds = _number("clock", c_long)
    else:
        nanoseconds = _number("stream_clock", c_long, c_void_p(stream))
    if nanoseconds < 0:
        raise RuntimeError(
            "there is no modelled time: set SIMCUDA_CLOCK to blocking or overlapping before CUDA "
            "starts, and ask of a live stream"
        )
    return nanoseconds / 1e9


def occupy(stream: int, seconds: float) -> None:
    """Queues a kernel that takes this many modelled seconds, at no cost to the host."""
    if not 0 <= seconds < 1e6:
        raise ValueError(f"a kernel takes from 0 to a million seconds, not {seconds}")
    clock(stream)  # raises if there is none
    _call("occupy", None, c_void_p(stream), c_long(0), c_long(round(seconds * 1e9)))


def prices() -> dict[str, price_list.Price]:
    """What the clock charges, by name: `value`, `unit`, `subject`, `source`. Needs no simulator."""
    return dict(price_list.PRICES)


def fail(function: str, nth: int = 1, status: int = OUT_OF_MEMORY, times: int = 1) -> None:
    """From its nth next call, the function ("*" for any) fails with this status, `times` times."""
    name = b"*" if function == "*" else _known(function)
    _call("fail", None, name, c_long(nth), int(status), c_long(times))


def skip(function: str) -> None:
    """From now on the function reports success and does nothing, as if its calls were removed."""
    fail(function, status=0, times=1 << 62)


def clear_failures() -> int:
    """Cancels what `fail` ordered, and returns how many of those orders were still open."""
    return _number("clear_failures", c_long)


def sticky_error(status: int = ILLEGAL_ADDRESS) -> None:
    """From now on every call that needs a healthy context fails, as after a kernel's fault."""
    _call("sticky_error", None, int(status))


@contextlib.contextmanager
def expect_violation(match: str = "") -> Iterator[list[str]]:
    """The block must break a rule of CUDA's that matches, and no other; the test then passes.

    Gives a list that holds the reports once the block has ended.
    """
    seen: list[str] = []
    _call("expect_violations", None, 1)
    try:
        yield seen
    finally:
        _call("expect_violations", None, 0)
    seen += _call("expected_violations", c_char_p).decode().splitlines()
    if not seen or not all(re.search(match, line) for line in seen):
        raise AssertionError(f"expected a violation that matches {match!r}, saw {seen}")
