"""What the tests of regions share."""

import contextlib
import ctypes
import itertools

import torch

import simcuda
from pytorch.helpers import MIB
from rmm_ext._native import _regions


def pages_of(pointer, size):
    """The simulator's numbers for the physical granules under a range."""
    first = pointer - pointer % (2 * MIB)
    return {simcuda.physical(at) // (2 * MIB) for at in range(first, pointer + size, 2 * MIB)}


def is_mapped(tensor):
    return simcuda.owner(tensor.data_ptr()) >= 0


def marked(size, mark, device="cuda"):
    """A block with a number at each end. On the simulator, large copies need `compute`."""
    tensor = torch.empty(size, dtype=torch.uint8, device=device)
    for end in (tensor[:16], tensor[-16:]):
        end.copy_(torch.full((16,), mark, dtype=torch.uint8))
    return tensor


def mark_of(tensor):
    (mark,) = {*tensor[:16].cpu().tolist(), *tensor[-16:].cpu().tolist()}
    return mark


class _DriverFunction(ctypes.Structure):
    _fields_ = (("symbol", ctypes.c_char_p), ("address", ctypes.c_void_p))


@contextlib.contextmanager
def during_next_wait(function, after=0):
    """Calls it from the core's next cuCtxSynchronize, since no wait on the simulator takes time."""
    driver = ctypes.CDLL(_regions.__file__)["_ZN7rmm_ext6driverEv"]
    driver.restype = ctypes.POINTER(_DriverFunction)
    entry = next(entry for entry in driver() if entry.symbol == b"cuCtxSynchronize")
    real, signature = entry.address, ctypes.CFUNCTYPE(ctypes.c_int)

    waits = itertools.count()

    @signature
    def wait():
        if next(waits) == after:
            entry.address = real
            function()
        return signature(real)()

    entry.address = ctypes.cast(wait, ctypes.c_void_p)
    try:
        yield
    finally:
        entry.address = real
