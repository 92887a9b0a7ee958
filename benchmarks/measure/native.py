"""Calls cpp/replay.cpp."""

import ctypes
import functools
from typing import Any

import numpy as np

from benchmarks.measure import building

_OUT_OF_MEMORY = 1


@functools.cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(building.replay_library()))
    loaded.bench_error.restype = ctypes.c_char_p
    return loaded


def _argument(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return ctypes.c_void_p(value.ctypes.data)
    return ctypes.c_int64(value) if isinstance(value, int) else value


def call(name: str, *arguments: Any) -> None:
    """Raises MemoryError if the allocator ran out."""
    status = getattr(library(), f"bench_{name}")(*map(_argument, arguments))
    if status == _OUT_OF_MEMORY:
        raise MemoryError(f"the GPU ran out of memory in {name}")
    if status:
        raise RuntimeError(library().bench_error().decode())


def nanoseconds(name: str, *arguments: Any) -> float:
    result = ctypes.c_double()
    call(name, *arguments, ctypes.byref(result))
    return result.value
