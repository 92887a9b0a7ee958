"""Runs scenarios under PyTorch's allocator and under ours."""

import contextlib
import ctypes
import gc
import multiprocessing
import os
import traceback
import unittest.mock

import pytest
import torch

import rmm_ext
from rmm_ext._adaptor import builder
from rmm_ext.allocators.torch import rmm_torch_allocator
from support import REAL_GPUS

KIB, MIB, GIB = 2**10, 2**20, 2**30
FORK = multiprocessing.get_context("fork")


def leaving_cuda_alone():
    """For imports that ask whether CUDA is available, which would spoil it for every fork."""
    return unittest.mock.patch.dict(os.environ, PYTORCH_NVML_BASED_CUDA_CHECK="1")


def use_ours(**options):
    os.environ["RMM_EXT_REQUIRE_ADAPTOR"] = "1"
    rmm_ext.reinitialize(**{"devices": "all"} | options)
    torch.cuda.memory.change_current_allocator(rmm_torch_allocator)


def set_up_without_the_adaptor(monkeypatch):
    def refuse():
        raise builder.AdaptorError("there is no compiler.")

    monkeypatch.setattr(builder, "load", refuse)
    monkeypatch.delenv("RMM_EXT_REQUIRE_ADAPTOR", raising=False)
    with pytest.warns(RuntimeWarning, match="without its PyTorch adaptor"):
        rmm_ext.setup()


def block(size, device="cuda"):
    return torch.empty(size, dtype=torch.uint8, device=device)


def runtime():
    """The CUDA runtime that torch itself calls."""
    return ctypes.CDLL(f"libcudart.so.{torch.version.cuda[:2]}" if REAL_GPUS else None)


class OtherAllocator:
    """Stands for NCCL's allocator: torch's plug-in class over functions that are not ours."""

    def __init__(self):
        self.live = {}
        pointer, size, device = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
        self._functions = (
            ctypes.CFUNCTYPE(pointer, size, device, pointer)(self._allocate),
            ctypes.CFUNCTYPE(None, pointer, size, device, pointer)(self._free),
        )
        addresses = (ctypes.cast(function, pointer).value for function in self._functions)
        self.allocator = torch._C._cuda_customAllocator(*addresses)

    def _allocate(self, size, device, stream):
        pointer = ctypes.c_void_p()
        if runtime().cudaMalloc(ctypes.byref(pointer), ctypes.c_size_t(size)):
            return None
        self.live[pointer.value] = size
        return pointer.value

    def _free(self, pointer, size, device, stream):
        del self.live[pointer]
        runtime().cudaFree(ctypes.c_void_p(pointer))


def overlap(first, second):
    """Whether two (address, size) ranges share a byte."""
    return first[0] < second[0] + second[1] and second[0] < first[0] + first[1]


def span(tensor):
    return tensor.data_ptr(), tensor.untyped_storage().nbytes()


def requested(device=None):
    return torch.cuda.memory_stats(device).get("requested_bytes.all.current", 0)


def trace(actions=("alloc", "free_requested", "free_completed", "oom")):
    return [e for e in torch.cuda.memory._snapshot()["device_traces"][0] if e["action"] in actions]


def functions(entry):
    return [frame["name"] for frame in entry.get("frames", ())]


@contextlib.contextmanager
def started(function, *arguments):
    """Calls the function in a fork. Gives a function that waits for its result."""
    results, sender = FORK.Pipe(duplex=False)

    def report():
        try:
            sender.send((function(*arguments), None))
        except BaseException:
            sender.send((None, traceback.format_exc()))

    gc.freeze()  # or each collection in the fork would copy all that pytest has imported
    process = FORK.Process(target=report)
    process.start()
    sender.close()

    def result():
        try:
            value, error = results.recv()
        except EOFError:
            process.join()
            raise AssertionError(f"the process died with status {process.exitcode}") from None
        process.join()
        assert error is None, error
        return value

    try:
        yield result
    finally:
        process.kill()
        process.join()


def in_fork(function, *arguments):
    with started(function, *arguments) as result:
        return result()


def under_both(scenario, **options):
    """What the scenario returns under PyTorch's allocator, and under ours."""

    def under_ours():
        use_ours(**options)
        return scenario()

    return in_fork(scenario), in_fork(under_ours)


def same_under_both(scenario, **options):
    theirs, ours = under_both(scenario, **options)
    assert ours == theirs, f"ours:   {ours}\ntheirs: {theirs}"
    return ours


# Every kind of resource that the simulated GPUs can run, as options of `reinitialize`.
RESOURCES = {
    "virtual": {},
    "rmm": {"pool": "rmm", "initial_pool_size": 64 * MIB},
    "plain": {"pool_allocator": False},
}
