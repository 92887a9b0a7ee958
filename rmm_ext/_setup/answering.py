"""Tells the thread that answers `rmm-ext top` what only Python knows: the rank and the kinds."""

import atexit
import functools
import json
import os
import threading

from rmm_ext._compat.pytorch import watching
from rmm_ext._native import _top
from rmm_ext._placement.own_rank import own_launch, process_group
from rmm_ext._setup.explaining import explain

_EXIT_WAIT_SECONDS = 2

_explaining = threading.Lock()
_given_rank: int | None = None


def announce(rank: int | None = None) -> None:
    """Call once the process has a GPU, and again with the rank that `setup()` has settled."""
    global _given_rank
    _given_rank = _given_rank if rank is None else rank
    _follow_the_process()
    group = process_group()
    known = [group and group[0], _given_rank, own_launch().rank]
    _top.describe(next((rank for rank in known if rank is not None), None), _explain)


@functools.cache
def _follow_the_process() -> None:
    watching.after_changing_default_group(announce)
    atexit.register(_finish_explaining, os.getpid())


def _finish_explaining(pid: int) -> None:
    """Python's exit would end the thread in the middle of torch's code, which aborts."""
    if pid == os.getpid():
        _explaining.acquire(timeout=_EXIT_WAIT_SECONDS)


def _explain(devices: list[int]) -> bytes:
    if not _explaining.acquire(blocking=False):
        return b""
    try:
        found = {device: explain(device) for device in devices}
    except Exception:  # `top` then shows the lines alone; the job must hear nothing of it
        return b""
    finally:
        _explaining.release()
    parts = {
        device: {"explanation": repr(each), "kinds": each.kinds, "modules": each.modules}
        for device, each in found.items()
    }
    return json.dumps(parts).encode()
