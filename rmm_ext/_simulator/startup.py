"""Intercepts PyTorch's ops from the moment it initialises CUDA, if a setting needs them."""

from types import ModuleType

from .environment import is_on


def _start() -> None:
    compute, declare = is_on("compute"), is_on("clock") or is_on("races")
    if not (compute or declare):
        return
    from .intercepting import Interceptor
    from .operators import Operator

    if compute:
        from . import computing

        computing.prepare()
    Interceptor(computing.run if compute else Operator.run_natively, declare=declare).start()


def patch(torch_cuda: ModuleType) -> None:
    # The library reads its settings no earlier either, so a fork may still choose its own.
    torch_cuda._lazy_call(_start)
