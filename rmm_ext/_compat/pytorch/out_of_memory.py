"""`torch.OutOfMemoryError`: its advice, and raising it when the adaptor cannot be had.

Only c10's own C++ exception becomes that error, so the core is given the means to throw one
from torch's plug-in allocator. Tried on torch 2.10, 2.14 and 2.16.
"""

import contextlib
import ctypes
import functools
import os

from rmm_ext._adaptor import core

# c10::Error::Error(SourceLocation, std::string), and the type of c10::OutOfMemoryError.
_CONSTRUCTOR = (
    "_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
)
_TYPE = "_ZTIN3c1016OutOfMemoryErrorE"


def install_advice() -> None:
    """Now, since an import inside a failing allocation could wait for another thread's."""
    with contextlib.suppress(ImportError, AttributeError):  # a torch whose internals differ
        from rmm_ext._kinds import _tensors, advice
        from rmm_ext._native import _stacks

        _stacks.set_adviser(functools.partial(_tensors.unobserved, advice.advise))


def allocate_hook() -> int:
    """The address of a function that calls the `allocate` hook, and fails as torch's own does."""
    try:
        c10 = ctypes.CDLL("libc10_cuda.so", os.RTLD_NOLOAD)  # the search covers libc10 too
        constructor, kind = c10[_CONSTRUCTOR], c10[_TYPE]
    except (OSError, AttributeError):
        return core.address("allocate")
    core.symbols().rmm_ext_plain_connect(core.symbols().allocate, constructor, kind)
    return core.address("rmm_ext_plain_allocate")
