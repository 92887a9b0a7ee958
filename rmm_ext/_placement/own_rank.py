"""Which rank this process is, for what only reports it. Nothing here fails the program."""

import contextlib
import multiprocessing
import os
import sys

from rmm_ext._placement.launchers import Launch, detect, table

# Remembered by process id, since the group is usually destroyed before the program ends.
_groups: dict[int, tuple[int, int]] = {}


def own_launch() -> Launch:
    worker = multiprocessing.current_process() if multiprocessing.parent_process() else None
    # torch.multiprocessing.spawn tells a child its index only as an argument.
    target = getattr(worker, "_target", None)
    if getattr(target, "__module__", None) == "torch.multiprocessing.spawn":
        index = getattr(worker, "_args", ())[1:2]
        if index and isinstance(index[0], int):
            return Launch(table.SPAWN, rank=index[0], local_rank=index[0])
    with contextlib.suppress(ValueError):
        launch = detect()
        if worker is None or launch.launcher is not table.SINGLE:
            return launch
    return Launch(table.SINGLE)


def process_group() -> tuple[int, int] | None:
    """The rank and the size in torch.distributed, if it has ever been initialised."""
    group = sys.modules.get("torch.distributed")
    if group is not None and hasattr(group, "is_initialized") and group.is_initialized():
        _groups[os.getpid()] = group.get_rank(), group.get_world_size()
    return _groups.get(os.getpid())
