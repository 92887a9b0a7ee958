"""RMM tells a resource nothing when it is replaced, so its ways of replacing one are wrapped.

Nor has it a public way to run the hooks of `rmm.reinitialize()`. Tried on RMM 26.8 and 26.10.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

import rmm
from rmm.mr import DeviceMemoryResource

from rmm_ext._compat.patching import wrap


def install(
    replacing: Callable[[int | None], AbstractContextManager[None]],
    handed_out: Callable[[int | None], None],
) -> None:
    """Each change of resource happens inside `replacing(device)`, and `handed_out(device)` follows
    each request for one. None is the current device."""

    def for_device(original: Callable[..., None], device: int, mr: DeviceMemoryResource) -> None:
        with replacing(device):
            original(device, mr)

    def for_current(original: Callable[..., None], mr: DeviceMemoryResource) -> None:
        with replacing(None):
            original(mr)

    def get(original: Callable[..., object], *device: int, **named: int) -> object:
        resource = original(*device, **named)
        handed_out(device[0] if device else named.get("device"))
        return resource

    wrap(rmm.mr, "set_per_device_resource", for_device)
    wrap(rmm.mr, "set_current_device_resource", for_current)
    wrap(rmm.mr, "get_per_device_resource", get)
    wrap(rmm.mr, "get_current_device_resource", get)


def run_reinitialize_hooks(*, but: Callable[[], None]) -> None:
    # Looked up each time, since unregistering a hook rebinds RMM's list.
    for hook, args, kwargs in reversed(getattr(rmm.rmm, "_reinitialize_hooks", [])):
        if hook is not but:
            hook(*args, **kwargs)
