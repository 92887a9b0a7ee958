"""Finds out which rank this process is, for `--stats` and traces. It never fails the program."""

import contextlib
import datetime
import os
import shlex
import sys
from collections.abc import Callable

from rmm_ext._cli.nvidia_smi import as_nvidia_smi_numbers
from rmm_ext._native import _cuda
from rmm_ext._placement.launchers import Launch, table
from rmm_ext._placement.own_rank import own_launch, process_group
from rmm_ext._placement.rank_device import choose_device
from rmm_ext._trace.format import Gpu, Process

Capacity = Callable[[int, int], int]  # from a device and its card's bytes

_STARTED = datetime.datetime.now().astimezone().isoformat(" ", "seconds")


def find(selected: int | None, capacity: Capacity, *, may_use_driver: bool) -> Process:
    """The device that the program has `selected` is its own, whatever the launcher says."""
    launch = own_launch()
    rank, world_size = process_group() or (launch.rank, launch.world_size)
    gpus = _gpus(launch, capacity) if may_use_driver else {}
    device = _own_device(launch) if gpus and selected is None else selected
    is_alone = launch.local_rank is None or world_size == 1  # and so may use any device
    return Process(
        rank=rank,
        world_size=world_size,
        local_rank=launch.local_rank,
        device=None if is_alone else device,
        pid=os.getpid(),
        launcher="" if launch.launcher is table.SINGLE else launch.launcher.name,
        host=os.uname().nodename,
        command=shlex.join(getattr(sys, "argv", []))[:500],
        gpu=_cuda.device_name(device or 0) if gpus else "",
        gpus=gpus,
        started=_STARTED,
    )


def _own_device(launch: Launch) -> int | None:
    with contextlib.suppress(RuntimeError, ValueError):
        return choose_device(launch, allow_sharing=True)
    return None


def _gpus(launch: Launch, capacity: Capacity) -> dict[int, Gpu]:
    try:
        uuids = tuple(map(_cuda.device_uuid, range(_cuda.device_count())))
    except RuntimeError:
        return {}
    numbers, on_node = as_nvidia_smi_numbers(uuids)
    ranks = max(launch.local_world_size or 0, (launch.local_rank or 0) + 1)
    if launch.launcher.binds_gpus and ranks > on_node:
        numbers = {}  # the scheduler hides the others' GPUs, so each rank has a GPU 0
    return {
        device: Gpu(uuid, numbers.get(uuid), capacity=_capacity(device, capacity))
        for device, uuid in enumerate(uuids)
    }


def _capacity(device: int, capacity: Capacity) -> int | None:
    with contextlib.suppress(RuntimeError):
        return capacity(device, _cuda.total_memory(device))
    return None
