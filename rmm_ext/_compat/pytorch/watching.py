"""PyTorch has no hooks for what `rmm-ext run` reports, so its private functions are wrapped.

Tried on torch 2.11 and 2.14.
"""

from collections.abc import Callable
from typing import Any

from wrapt import register_post_import_hook

from rmm_ext._compat.patching import wrap


def after_selecting_device(callback: Callable[[int], None]) -> None:
    def select(original: Callable[[int], None], device: int) -> None:
        original(device)
        callback(device)

    _wrap_bindings(["_cuda_setDevice", "_accelerator_setDeviceIndex"], select)


def after_changing_default_group(callback: Callable[[], None]) -> None:
    def update(original: Callable[[object], None], group: object) -> None:
        original(group)
        callback()

    def install(c10d: Any) -> None:
        wrap(c10d, "_update_default_pg", update)

    register_post_import_hook(install, "torch.distributed.distributed_c10d")


def around_resetting_statistics(wrapper: Callable[[Callable[[int], None], int], None]) -> None:
    names = ["_cuda_resetPeakMemoryStats", "_cuda_resetAccumulatedMemoryStats"]
    names += ["_accelerator_resetPeakStats", "_accelerator_resetAccumulatedStats"]
    _wrap_bindings(names, wrapper)


def _wrap_bindings(names: list[str], wrapper: Callable[..., None]) -> None:
    def install(torch: Any) -> None:
        for name in names:
            wrap(torch._C, name, wrapper)

    register_post_import_hook(install, "torch")
