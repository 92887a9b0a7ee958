"""Intercepts PyTorch's ops from the moment it initialises CUDA, if a setting needs them."""

from types import ModuleType

from .environment import is_on


def _start() -> None:
    compute, declare = is_on("compute"), is_on("clock") or is_on("races")
    if compute or declare:
        from .intercepting import Interceptor

        Interceptor(compute=compute, declare=declare).start()


def patch(torch_cuda: ModuleType) -> None:
    # The library reads its settings no earlier either, so a fork may still choose its own.
    torch_cuda._lazy_call(_start)
