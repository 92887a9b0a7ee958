"""Makes a CUDA tensor that cannot reach another process fail there, with the cause.

A queue pickles on a background thread. An error on that thread is printed and dropped, and the
receiver waits for ever; so a refusal is sent in place of the handle. And a receiver under another
allocator would blame our handles on "a future version of torch"; so they are checked first.
Both are plain bytes: receivers often unpickle through an allow-list of torch's modules.
Tried on torch 2.10, 2.11, 2.14 and 2.16.
"""

import ctypes
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from rmm_ext._adaptor import choice, core
from rmm_ext._compat.patching import wrap

_PAGES = b"\x7frmm_ext"  # Sharing::kPagedHandle
_REFUSAL = b"\x7frefused"


def _adaptor_is_active() -> bool:
    return choice.made is not None and choice.made.is_adaptor and choice.serves_torch()


def _why_not(storage: torch.UntypedStorage, error: RuntimeError) -> str | None:
    """The reason to give if the failure is down to our memory, else None."""
    if not choice.made or not storage.is_cuda or "received from another process" in str(error):
        return None
    if _adaptor_is_active():
        return str(error)
    if choice.serves_torch():
        return "rmm_ext is running without its adaptor; `rmm-ext build` says why."
    is_paged = core.symbols().rmm_ext_is_paged
    is_paged.restype = ctypes.c_bool
    if is_paged(ctypes.c_void_p(storage.data_ptr())):
        return "PyTorch's allocator cannot export a MemPool of rmm_ext's pages. Send a clone."
    return None


def _send(share: Callable[..., Any], storage: torch.UntypedStorage) -> tuple[Any, ...]:
    try:
        return tuple(share(storage))
    except RuntimeError as error:
        if (reason := _why_not(storage, error)) is None:
            raise
        reason = f"A CUDA tensor could not be sent to another process: {reason}"
        warnings.warn(reason, RuntimeWarning, stacklevel=3)
        refusal = _REFUSAL + reason.encode()
        return storage.device.index, refusal, storage.nbytes(), 0, b"", 0, b"", False


def _receive(open_shared: Callable[..., Any], device: int, handle: bytes, *rest: Any) -> Any:
    if handle.startswith(_REFUSAL):
        raise RuntimeError(handle.removeprefix(_REFUSAL).decode())
    if handle.startswith(_PAGES) and not _adaptor_is_active():
        raise RuntimeError(
            "This CUDA tensor lies in an rmm_ext pool, and the receiving process does not use "
            "rmm_torch_allocator with its adaptor. Call rmm_ext.setup() there before the tensor "
            "arrives (for the arguments of a new process: when the module is imported), or have "
            'the sender use pool="rmm", whose tensors any process can open.'
        )
    return open_shared(device, handle, *rest)


@functools.cache
def install() -> None:
    wrap(torch.UntypedStorage, "_share_cuda_", _send)
    wrap(torch.UntypedStorage, "_new_shared_cuda", _receive)
