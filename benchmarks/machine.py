"""Whether the GPUs are simulated, and what only simulated ones can tell."""

import ctypes
import functools
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

ROOT = Path(__file__).resolve().parents[1]
PAGE = 2 << 20  # the driver hands out memory in these
CLOCKS = ("overlapping", "blocking")
_MOST_WORKERS = 4  # each has up to three processes that hold torch


def simulated() -> bool:
    return "SIMCUDA_HOME" in os.environ


@functools.cache
def simulator() -> Any:
    import simcuda

    return simcuda


def driver_memory_calls() -> int | None:
    return simulator().memory_calls() if simulated() else None


def host_waits() -> int | None:
    return simulator().host_waits() if simulated() else None


def simulator_function(name: str) -> Any:
    """`simcuda_<name>` of simcuda.h for C++ to call, or None."""
    return getattr(ctypes.CDLL("libcuda.so.1"), f"simcuda_{name}") if simulated() else None


def choose_clock(clock: str) -> None:
    """Call before CUDA is used."""
    os.environ["SIMCUDA_CLOCK"] = clock


def start_clock_for_replay(clock: str) -> None:
    """Spares the cost of intercepting PyTorch's ops, of which a replay runs none."""
    choose_clock(clock)
    simulator().clock()  # the driver reads its settings now, and PyTorch's hook later
    del os.environ["SIMCUDA_CLOCK"]


def workers() -> int:
    """How many measurements may run at once, where nothing is timed."""
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS) if simulated() else 1


def restart_on_simulated_gpus(module: str, arguments: list[str]) -> NoReturn:
    print("Running on simulated GPUs: their kernels compute nothing.", file=sys.stderr, flush=True)
    run = str(ROOT / "tests" / "simcuda" / "run")
    environment = os.environ | {"SIMCUDA_PYTHON": sys.executable}
    environment.pop("CUDA_VISIBLE_DEVICES", None)  # it names the machine's own GPUs
    os.execve(run, [run, sys.executable, "-m", module, *arguments], environment)


def has_real_gpu() -> bool:
    """Initialises CUDA, after which the process must not fork to use it."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    count = ctypes.c_int()
    return not driver.cuInit(0) and not driver.cuDeviceGetCount(ctypes.byref(count)) and bool(count)
