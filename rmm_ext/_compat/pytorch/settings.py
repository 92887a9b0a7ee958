"""torch parses and checks its allocator settings, but tells no allocator of a change.

So its setter is wrapped. Tried on torch 2.10, 2.11, 2.14 and 2.16.
"""

import functools
from collections.abc import Callable

import torch

from rmm_ext._adaptor import choice, settings
from rmm_ext._compat.patching import wrap


@functools.cache
def install() -> None:
    wrap(torch._C, "_accelerator_setAllocatorSettings", _set)
    torch.cuda._lazy_call(_start)  # until then, a script may change the environment


def _set(original: Callable[[str], None], env: str) -> None:
    given = settings.parse(env) if isinstance(env, str) else {}
    if "backend" in given and choice.serves_torch():  # torch asserts that it names the one in use
        env = ",".join(f"{key}:{value}" for key, value in given.items() if key != "backend")
    original(env)
    settings.change(given)


def _start() -> None:
    # A call before `install()`. torch 2.10 does not say.
    latest = getattr(torch._C, "_accelerator_getAllocatorSettings", str)()
    settings.start(settings.parse(latest))
