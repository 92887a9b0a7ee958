"""What the clock charges, to every allocator alike. The build compiles this table in."""

from typing import NamedTuple


class Price(NamedTuple):
    value: float | dict[int, float]
    """One figure, or one for each of several sizes in MiB."""
    unit: str
    subject: str
    source: str


_UNITS = {"us": 1e-6, "s/GiB": 2**-30, "GB/s": 1e9, "TFLOP/s": 1e12}

_VATTENTION = "vAttention"
_HANDLES = "zero-cuda-graph, on an H100"
_B300 = "QuickRunCUDA, on a B300"
_H100 = "Reported of an H100, sustained"
_SCALED = "`bfloat16`, scaled by the H100's data sheet"
_ASSUMED = "Assumed"

PRICES = {
    "create": Price({2: 10, 16: 12, 64: 11, 256: 15}, "us", "`cuMemCreate`, a handle", _HANDLES),
    "map": Price(0.5, "us", "`cuMemMap`, a handle", _HANDLES),
    "set_access": Price({2: 77, 64: 77, 256: 98}, "us", "`cuMemSetAccess`, a handle", _HANDLES),
    "unmap": Price(36.5, "us", "`cuMemUnmap`, a handle", _HANDLES),
    "release": Price({2: 36, 16: 39, 64: 49, 256: 91}, "us", "`cuMemRelease`, a handle", _HANDLES),
    "reserve": Price(2, "us", "`cuMemAddressReserve`", _VATTENTION),
    "unreserve": Price(1, "us", "`cuMemAddressFree`", _VATTENTION),
    "malloc": Price(18, "us", "`cudaMalloc`", _B300),
    "free": Price({2: 47, 16: 47, 256: 199, 1024: 353}, "us", "`cudaFree`", _B300),
    "pin": Price(0.34, "s/GiB", "`cuMemHostAlloc`", "ai-dynamo/dynamo#13710"),
    "pin_registered": Price(0.155, "s/GiB", "`cuMemHostRegister`", "ai-dynamo/dynamo#13710"),
    "unpin": Price(0.28, "s/GiB", "Freeing or unregistering that", "novitalabs/pegaflow#275"),
    "event_record": Price(0.25, "us", "Recording an event", "Reported"),
    "event_query": Price(1, "us", "Querying an event or a stream", "Reported"),
    "event_wait": Price(0.25, "us", "Telling a stream to wait", "Assumed to equal a record"),
    "launch": Price(3, "us", "Launching a kernel, copy or graph", _ASSUMED),
    "dispatch": Price(7, "us", "Python and PyTorch, for an op that does work", _ASSUMED),
    "least_kernel": Price(2, "us", "The shortest kernel, on the GPU", _ASSUMED),
    "collective": Price(6.6, "us", "A collective's latency", "Inductor's copy of NCCL's tuning"),
    "memory": Price(3000, "GB/s", "The GPU's memory", _H100),
    "peer_link": Price(370, "GB/s", "Between GPUs", "nccl-tests, for an H100's NVLink"),
    "host_link": Price(50, "GB/s", "To and from the host", "Assumed of PCIe 5"),
    "host_pages": Price(16, "GB/s", "A kernel on host pages", "Reported of PCIe: 13 to 20"),
    "float8": Price(1600, "TFLOP/s", "Products of 8-bit numbers", _SCALED),
    "bfloat16": Price(800, "TFLOP/s", "Products of 16-bit numbers", _H100),
    "tf32": Price(400, "TFLOP/s", "Products of float32 where TF32 is allowed", _SCALED),
    "float32": Price(54, "TFLOP/s", "Other products", _SCALED),
}

# In seconds, bytes a second and operations a second. Prices by size are left out.
SI = {
    name: price.value * _UNITS[price.unit]
    for name, price in PRICES.items()
    if not isinstance(price.value, dict)
}


def describe(price: Price) -> str:
    if not isinstance(price.value, dict):
        return f"{price.value} {price.unit}"
    return ", ".join(f"{value} {price.unit} at {mib} MiB" for mib, value in price.value.items())


def header() -> str:
    lines = [f"constexpr double {name} = {value!r};" for name, value in SI.items()]
    for name, (value, unit, *_) in PRICES.items():
        if isinstance(value, dict):
            points = ", ".join(
                f"{{{mib << 20}, {at * _UNITS[unit]!r}}}" for mib, at in value.items()
            )
            lines.append(f"constexpr Point {name}[] = {{{points}}};")
    opening = "#pragma once\nnamespace simcuda::price {\nstruct Point { double bytes, seconds; };"
    return "\n".join([opening, *lines, "}\n"])
