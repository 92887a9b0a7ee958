"""Hands the caller's region to a backward pass.

The pass runs on autograd's threads, which cannot see the frames that hold a region, and torch has
no hook at its start. So the engine object is replaced: `backward()` and `grad()` go through it, and
pipeline schedules call it directly. A program that makes no region keeps torch's own.
Tried on torch 2.10 and 2.14.
"""

import contextlib
import functools

from rmm_ext._adaptor import choice
from rmm_ext._native import _regions

_wanted = False


def want() -> None:
    global _wanted
    _wanted = True
    install_if_wanted()


def install_if_wanted() -> None:
    if _wanted and choice.made:
        _install()


@functools.cache
def _install() -> None:
    from torch.autograd import Variable

    with contextlib.suppress(AttributeError, TypeError):
        engine = Variable._execution_engine
        run = functools.partial(_regions.call_carrying_region, engine.run_backward)
        # A subclass, since torch.compile knows the engine by its type.
        subclass = type("Engine", (type(engine),), {"run_backward": staticmethod(run)})
        Variable._execution_engine = subclass()
