"""The allocator to give to PyTorch. Importing this touches no GPU and compiles nothing."""

import os as _os
import threading as _threading
import warnings as _warnings

import torch as _torch

from rmm_ext._adaptor import choice as _choice
from rmm_ext._base.environment import read_switch as _read_switch
from rmm_ext._compat import multiprocessing_messages as _messages
from rmm_ext._compat.pytorch import sending as _sending

__all__ = ["rmm_torch_allocator"]


class _RmmTorchAllocator(_torch.cuda.memory.CUDAPluggableAllocator):
    """Sends PyTorch's CUDA allocations to each device's current RMM resource.

    Pass it to `torch.cuda.memory.change_current_allocator` before torch initialises CUDA, or pass
    its `allocator()` to `torch.cuda.MemPool` at any time.
    """

    def __init__(self) -> None:
        self._renew_lock()
        _os.register_at_fork(after_in_child=self._renew_lock)  # its holder is not in the child

    def _renew_lock(self) -> None:
        self._lock = _threading.Lock()

    def __repr__(self) -> str:
        return "rmm_torch_allocator"

    def __reduce__(self) -> str:
        return "rmm_torch_allocator"  # by name: Ray and Dask pickle the globals of a function

    def allocator(self) -> "_torch._C._cuda_CUDAAllocator":
        """The object that torch's C++ takes. The first call loads the adaptor, or compiles it."""
        with self._lock:
            return _choice.made.allocator if _choice.made else self._load()

    @property
    def _allocator(self) -> "_torch._C._cuda_CUDAAllocator":  # type: ignore[override]
        return self.allocator()

    def _is_active(self) -> bool:
        return _choice.serves_torch()

    def _load(self) -> "_torch._C._cuda_CUDAAllocator":
        from rmm_ext._adaptor import builder, fallback
        from rmm_ext._base.errors import AdaptorError
        from rmm_ext._compat import engine_all_reduce
        from rmm_ext._compat.pytorch import backward, out_of_memory, settings, statistics

        required = _read_switch("RMM_EXT_REQUIRE_ADAPTOR")
        builder.require_cuda_build()
        try:
            made = _choice.Choice(builder.load(), is_adaptor=True)
        except AdaptorError as error:
            if required:
                raise AdaptorError(
                    f"RMM_EXT_REQUIRE_ADAPTOR is set, and the PyTorch adaptor is missing: {error}"
                ) from None
            _warnings.warn(
                f"rmm_ext is running without its PyTorch adaptor: {error} Until `rmm-ext build` "
                f"succeeds, these are unavailable: {fallback.UNAVAILABLE}.",
                RuntimeWarning,
                stacklevel=3,
            )
            plain = fallback.plain_allocator(out_of_memory.allocate_hook())
            made = _choice.Choice(plain, is_adaptor=False)
            statistics.install()
        # The core has explained a missing RMM by now.
        from rmm_ext._compat import memory_saver, rmm_callbacks

        memory_saver.install()
        _choice.made = made
        settings.install()
        out_of_memory.install_advice()
        engine_all_reduce.install()
        backward.install_if_wanted()
        rmm_callbacks.install()
        return made.allocator


rmm_torch_allocator = _RmmTorchAllocator()
_sending.install()  # also for a receiver that never swaps
_messages.install()
