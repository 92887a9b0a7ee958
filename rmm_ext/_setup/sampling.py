"""Applies the `stacks` option to a device."""

import functools
import platform
import sys
import warnings

from rmm_ext._base.options import Options
from rmm_ext._native import _cuda, _stacks

_NEVER = 2**64 - 1


def apply(options: Options, device: int) -> None:
    capacity = _cuda.total_memory(device)
    if maximum := options.sizes.maximum:  # a share of the cap matters as much as one of the card
        capacity = min(capacity, maximum.on(capacity))
    intervals = {"sampled": capacity // _stacks.SAMPLES_IN_CAPACITY, "all": 0, "off": _NEVER}
    _stacks.set_interval(device, intervals[options.stacks])


def check_frames(options: Options) -> None:
    """Warns, once, unless the core reads this interpreter's frames as Python itself does."""
    if options.stacks != "off":
        _check_frames_once()


@functools.cache
def _check_frames_once() -> None:
    code = sys._getframe().f_code
    frames, line = _stacks.frames_here(), sys._getframe().f_lineno
    if not frames or (frames[0].line, frames[0].function) != (line, code.co_name):
        _stacks.stop()
        warnings.warn(
            f"rmm_ext cannot read the frames of this Python ({platform.python_version()}), so it "
            "names no lines; all else works. Use a standard build of Python 3.11 to 3.14, or pass "
            'stacks="off" to go without this warning.',
            RuntimeWarning,
            stacklevel=1,
        )
