"""The calls of src/api/computing.cpp."""

import contextlib
import ctypes
import threading
import traceback
from collections.abc import Callable, Iterator

import torch

_library = ctypes.CDLL("libcuda.so.1")
_library.simcuda_enqueue_computation.argtypes = [ctypes.c_void_p]
_library.simcuda_enqueue_computation.restype = ctypes.c_long
_library.simcuda_discarded_computation.restype = ctypes.c_long
_captured: dict[int, Callable[[], None]] = {}


class _Thread(threading.local):
    kernels_allowed = False


this_thread = _Thread()


@contextlib.contextmanager
def allowing_kernels() -> Iterator[None]:
    """For kernels whose results are not used. Any other launch is refused."""
    this_thread.kernels_allowed = True
    _library.simcuda_allow_kernels(1)
    try:
        yield
    finally:
        this_thread.kernels_allowed = False
        _library.simcuda_allow_kernels(0)


def enqueue(device: int) -> int:
    """Queues an op on the current stream. Gives 0, or if it is captured, a number for `record`."""
    number: int = _library.simcuda_enqueue_computation(torch._C._cuda_getCurrentRawStream(device))
    if number < 0:
        raise torch.cuda.CudaError(-number)
    return number


def record(number: int, replay: Callable[[], None]) -> None:
    _captured[number] = replay
    while discarded := _library.simcuda_discarded_computation():
        _captured.pop(discarded, None)


def _replay(number: int) -> int:
    try:
        _captured[number]()
    except BaseException:
        traceback.print_exc()  # the launch can only return a status
        return 1
    return 0


_callback = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_long)(_replay)
_library.simcuda_replay_computations_with(_callback)
