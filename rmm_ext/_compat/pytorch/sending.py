"""Lets a process open our tensors under any allocator, and names the cause where it cannot.

torch leaves a handle to the receiver's allocator, and its own allocator blames ours on
"a future version of torch". And a queue pickles on a background thread, where an error is printed
and dropped while the receiver waits for ever; so a refusal is sent in place of the handle. Both are
plain bytes: receivers often unpickle through an allow-list of torch's modules.

Importing this imports no torch. Tried on torch 2.10, 2.14 and 2.16.
"""

import ctypes
import functools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rmm_ext._adaptor import choice, core
from rmm_ext._compat.patching import wrap

if TYPE_CHECKING:
    from torch import UntypedStorage

MARK = b"\x7frmm_ext"  # Sharing::kPagedHandle; every handle of ours starts with it
_REFUSAL = MARK + b" refused: "


def install() -> None:
    import torch  # under `rmm-ext run`, this import comes back here

    _wrap_once(torch.UntypedStorage)


@functools.cache
def _wrap_once(storage_class: type) -> None:
    wrap(storage_class, "_share_cuda_", _send)
    wrap(storage_class, "_new_shared_cuda", _receive)


def _adaptor_is_active() -> bool:
    return choice.made is not None and choice.made.is_adaptor and choice.serves_torch()


def _send(share: Callable[..., Any], storage: "UntypedStorage") -> tuple[Any, ...]:
    if hasattr(storage, "_rmm_ext_mapping"):
        raise RuntimeError(  # as torch does
            "A CUDA tensor that was received from another process cannot be sent on. Send a clone."
        )
    try:
        return tuple(share(storage))
    except RuntimeError as error:
        if (reason := _why_not(storage, error)) is None:
            raise
        reason = f"A CUDA tensor could not be sent to another process: {reason}"
        warnings.warn(reason, RuntimeWarning, stacklevel=4)
        refusal = _REFUSAL + reason.encode()
        return storage.device.index, refusal, storage.nbytes(), 0, b"", 0, b"", False


def _why_not(storage: "UntypedStorage", error: RuntimeError) -> str | None:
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


def _receive(open_shared: Callable[..., Any], device: int, handle: bytes, *rest: Any) -> Any:
    if handle.startswith(_REFUSAL):
        raise RuntimeError(handle.removeprefix(_REFUSAL).decode())
    if handle.startswith(MARK) and not _adaptor_is_active():
        return _open(device, handle.removeprefix(MARK), *rest)
    return open_shared(device, handle, *rest)


def _open(
    device: int,
    handle: bytes,
    size: int,
    offset: int,
    counter_file: bytes,
    counter_offset: int,
    event: bytes,
    has_event: bool,
) -> "UntypedStorage":
    """The sender keeps the block until its counter falls, and has filled it by the event."""
    import torch

    from rmm_ext._native._receiving import Mapping

    lower_counter = torch.UntypedStorage._release_ipc_counter_cuda
    mapping = Mapping(
        handle, device, functools.partial(lower_counter, counter_file, counter_offset)
    )
    place = torch.device("cuda", device)
    if has_event:
        with torch.cuda.device(place):
            torch.cuda.Event.from_ipc_handle(place, event).wait()
    storage: Any = torch._C._construct_storage_from_data_pointer(
        mapping.address + offset, place, size
    )
    storage._rmm_ext_mapping = mapping  # torch keeps a storage's attributes while any tensor has it
    return storage  # type: ignore[no-any-return]
