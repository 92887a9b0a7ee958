"""Measures what the simulator's clock assumes: `python -m support.hardware_prices FILE.json`."""

import ctypes
import json
import mmap
import statistics
import sys
import time
import traceback
from collections import defaultdict
from pathlib import Path

import torch
from cuda.bindings import driver, runtime

import simcuda
from simcuda import environment
from support.driver import PAGE, event, new_stream, ok, pool_flags, properties, rights, select
from support.lagging import Hold

GIB = 1 << 30
SIZES_MIB = [2**power for power in range(1, 11)]


def seconds_of(action, *arguments):
    start = time.perf_counter()
    result = action(*arguments)
    return time.perf_counter() - start, result


# Each of these hands its calls to `call(name, function, *arguments)`.


def life_of_a_page(call, size, wanted):
    address = call("reserve", driver.cuMemAddressReserve, size, 0, 0, 0)
    handle = call("create", driver.cuMemCreate, size, wanted, 0)
    call("map", driver.cuMemMap, address, size, 0, handle, 0)
    call("set_access", driver.cuMemSetAccess, address, size, [rights(0)], 1)
    ok(driver.cuMemsetD8(address, 0, size))  # a page that was never touched may be cheaper
    ok(driver.cuCtxSynchronize())
    call("unmap", driver.cuMemUnmap, address, size)
    call("release", driver.cuMemRelease, handle)
    call("unreserve", driver.cuMemAddressFree, address, size)


def life_of_an_allocation(call, size):
    call("free", runtime.cudaFree, call("malloc", runtime.cudaMalloc, size))


def life_of_pinned_memory(call, size):
    call("unpin", driver.cuMemFreeHost, call("pin", driver.cuMemHostAlloc, size, 0))
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as untouched:
        address = ctypes.addressof(ctypes.c_char.from_buffer(untouched))
        call("register", driver.cuMemHostRegister, address, size, 0)
        call("unregister", driver.cuMemHostUnregister, address)


def record_context(call, name="context_event"):
    if ok(driver.cuDriverGetVersion()) >= 12050:
        marker = event()
        call(name, driver.cuCtxRecordEvent, ok(driver.cuCtxGetCurrent()), marker)
        ok(driver.cuEventDestroy(marker))


def waits():
    """Whether each call outlasts a kernel on another stream that uses none of its memory."""
    found, queue = {}, new_stream()

    def call(name, function, *arguments):
        hold = Hold(queue, seconds=0.2)
        assert hold.is_running(), "the kernel was over before the call"
        seconds, result = seconds_of(function, *arguments)
        tries = found.setdefault(name, {"tries": 0, "waited": 0, "longest_us": 0})
        tries["tries"] += 1
        tries["waited"] += not hold.is_running()
        tries["longest_us"] = max(tries["longest_us"], seconds * 1e6)
        ok(driver.cuStreamSynchronize(queue))
        return ok(result)

    wanted = properties(**pool_flags())
    for _ in range(3):
        life_of_a_page(call, PAGE, wanted)
        life_of_an_allocation(call, PAGE)
        life_of_pinned_memory(call, PAGE)
        record_context(call)
    return {"waits": found}


class Timer:
    """Microseconds on an idle GPU, less what Python takes for a call that does next to nothing."""

    def __init__(self):
        self.times = {}
        trivial = [seconds_of(driver.cuDriverGetVersion)[0] for _ in range(1000)]
        self.overhead = statistics.median(trivial)

    def __call__(self, name, function, *arguments):
        seconds, result = seconds_of(function, *arguments)
        self.times.setdefault(name, []).append(max(seconds - self.overhead, 0) * 1e6)
        return ok(result)

    def summary(self, statistic):
        return {name: statistic(each) for name, each in self.times.items()}


def sizes():
    """The calls on memory at each size. The longest shows stalls that the median hides."""
    wanted, medians, longest = properties(**pool_flags()), {}, {}
    for mib in SIZES_MIB:
        timer = Timer()
        for _ in range(100):
            life_of_a_page(timer, mib << 20, wanted)
            life_of_an_allocation(timer, mib << 20)
        for _ in range(3):  # a GiB takes about a second
            life_of_pinned_memory(timer, mib << 20)
        medians[mib], longest[mib] = timer.summary(statistics.median), timer.summary(max)
    by_call = {name for name, price in simcuda.prices().items() if price.unit == "us"}
    prices = {name: price for name, price in medians[2].items() if name in by_call}
    return {"median_us_by_mib": medians, "longest_us_by_mib": longest, "prices": prices}


def events():
    timer, marker, queue, other = Timer(), event(), new_stream(), new_stream()
    for _ in range(1000):
        timer("event_record", driver.cuEventRecord, marker, queue)
        timer("event_wait", driver.cuStreamWaitEvent, other, marker, 0)
        ok(driver.cuCtxSynchronize())
        timer("event_query", driver.cuEventQuery, marker)
        record_context(timer)
    # A context's event covers every stream, and PyTorch makes its streams by the dozen.
    streams = [new_stream() for _ in range(128)]
    for _ in range(100):
        for stream in streams:
            ok(driver.cuEventRecord(marker, stream))
        record_context(timer, "context_event_128_streams")
    for stream in streams:
        ok(driver.cuStreamDestroy(stream))
    return {"prices": timer.summary(statistics.median)}


def mean_seconds(action, count=20, *, until_done=True):
    def wait():
        for device in range(min(2, torch.cuda.device_count())):
            torch.cuda.synchronize(device)

    action()
    wait()
    start = time.perf_counter()
    for _ in range(count):
        action()
    if until_done:
        wait()
    return (time.perf_counter() - start) / count


def launches():
    one, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    launch = mean_seconds(lambda: torch.cuda._sleep(0), 500, until_done=False)
    whole_op = mean_seconds(lambda: one.add_(1), 500, until_done=False)
    with torch.cuda.graph(graph):
        for _ in range(500):
            one.add_(1)
    found = {
        "launch": launch * 1e6,
        "dispatch": max(whole_op - launch, 0) * 1e6,
        "least_kernel": mean_seconds(graph.replay) / 500 * 1e6,
    }
    return {"prices": found}


def bandwidths():
    size = GIB // 4
    source = torch.empty(size, dtype=torch.uint8, device="cuda")

    def rate(target):
        return size / mean_seconds(lambda: target.copy_(source, non_blocking=True)) / 1e9

    found = {"memory": 2 * rate(torch.empty_like(source))}  # each byte is read and written
    found["host_link"] = rate(torch.empty(size, dtype=torch.uint8, pin_memory=True))
    if torch.cuda.device_count() > 1:
        found["peer_link"] = rate(torch.empty_like(source, device="cuda:1"))
    return {"prices": found}


def products():
    side = 8192
    matrix = torch.randn(side, side, device="cuda")  # zeros would take less power, and run faster

    def rate(product):
        return 2 * side**3 / mean_seconds(product) / 1e12

    half = matrix.bfloat16()
    found = {"float32": rate(lambda: matrix @ matrix), "bfloat16": rate(lambda: half @ half)}
    torch.set_float32_matmul_precision("high")
    found["tf32"] = rate(lambda: matrix @ matrix)
    if torch.cuda.get_device_capability() >= (8, 9):
        small, one = matrix.to(torch.float8_e4m3fn), torch.ones((), device="cuda")
        found["float8"] = rate(
            lambda: torch._scaled_mm(small, small.t(), one, one, out_dtype=torch.bfloat16)
        )
    return {"prices": found}


def report(results):
    print("Behind a long kernel:")
    for name, found in results["waits"].items():
        waited = f"waited {found['waited']} of {found['tries']} times"
        print(f"  {name:14}{waited}, {found['longest_us']:.0f} us at most")
    if results["waits"]:
        blocks = any(results["waits"][name]["waited"] for name in ("map", "set_access", "unmap"))
        print(f"That is nearest to SIMCUDA_CLOCK={'blocking' if blocks else 'overlapping'}.")
    if medians := results["median_us_by_mib"]:
        print(f"\n{'Median us, at MiB':18}", *(f"{mib:8}" for mib in medians))
        for name in medians[2]:
            print(f"  {name:16}", *(f"{found[name]:8.1f}" for found in medians.values()))
    print(f"\n{'Price':28}{'modelled':>10}{'measured':>14}")
    for name, price in simcuda.prices().items():
        measured = f"{results['prices'][name]:.2f}" if name in results["prices"] else "not measured"
        value = price.value[2] if isinstance(price.value, dict) else price.value  # at 2 MiB
        print(f"  {name:26}{value:10g}{measured:>14}  {price.unit}")
    for name in sorted(results["prices"].keys() - simcuda.prices().keys()):
        print(f"  {name:26}{'none':>10}{results['prices'][name]:14.2f}  us")
    if results["simulated"]:
        print("These are SIMULATED GPUs: the measured figures are the simulator's own speed.")


def main(path):
    select(0)
    results = defaultdict(dict, simulated=environment.active(), failed=[])
    for measure in (waits, sizes, events, launches, bandwidths, products):
        try:
            for section, found in measure().items():
                results[section].update(found)
        except Exception:  # the others are still worth having
            traceback.print_exc()
            results["failed"].append(measure.__name__)
        path.write_text(json.dumps(results, indent=1))
    report(results)
    return bool(results["failed"])


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
