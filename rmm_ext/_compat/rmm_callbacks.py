"""Keeps signal handlers out of the functions that RMM's resources call, such as cuDF's spill.

RMM turns whatever is raised there into a RuntimeError, Ctrl-C included, and PyTorch's allocations
pass through that. Tried on RMM 26.10, and compiled against 26.8.
"""

import functools
from collections.abc import Callable
from typing import Any

import rmm

from rmm_ext._compat.patching import wrap
from rmm_ext._native._overflow import guard_callback
from rmm_ext._native._signals import Uninterrupted


@functools.cache
def install() -> None:
    wrap(getattr(rmm.mr, "CallbackMemoryResource", None), "__init__", _start_resource)
    wrap(rmm.mr.FailureCallbackResourceAdaptor, "__init__", _start_adaptor)


def _start_resource(
    original: Callable[..., None], self: Any, allocate_func: Any, deallocate_func: Any
) -> None:
    original(self, Uninterrupted(allocate_func), Uninterrupted(deallocate_func))


def _start_adaptor(
    original: Callable[..., None], self: Any, *arguments: Any, **keywords: Any
) -> None:
    original(self, *arguments, **keywords)
    guard_callback(self)  # `__new__` has already handed it to C++
