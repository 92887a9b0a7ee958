"""Makes a replaced pool give up its idle pages, since one live block can keep it for long."""

import contextlib
import functools
from collections.abc import Iterator

from rmm_ext._native import _cuda
from rmm_ext._native._resource import VirtualPoolMemoryResource, trim_device
from rmm_ext._setup.stats import end_peaks, layers

# isort: split
# After our extension modules, whose import explains a missing or mismatched RMM.
import rmm

from rmm_ext._compat import rmm_replacement


@functools.cache
def watch() -> None:
    rmm_replacement.install(_replacing)
    rmm.register_reinitialize_hook(_trim_all)


def run_programs_hooks() -> None:
    """Those that the program has registered for `rmm.reinitialize()`."""
    rmm_replacement.run_reinitialize_hooks(but=_trim_all)


def _trim_all() -> None:
    """`rmm.reinitialize()` drops the resource of every device, named or not."""
    if not _cuda.forked():
        for device in range(_cuda.device_count()):
            trim_device(device)


@contextlib.contextmanager
def _replacing(device: int | None) -> Iterator[None]:
    if device is None:
        device = _cuda.current_device() or 0
    replaced = layers(device)[-1]
    yield
    if replaced is layers(device)[-1] or _cuda.forked():
        return
    if isinstance(replaced, VirtualPoolMemoryResource):
        end_peaks(device, replaced._glance())
        replaced.trim()
