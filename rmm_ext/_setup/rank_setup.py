"""``setup()``: this rank's GPU, its pool and PyTorch's allocator, in the one order that works."""

import os
import threading
from typing import Any

import torch

from rmm_ext._base.options import parse_pool_options
from rmm_ext._native import _cuda
from rmm_ext._placement import devices
from rmm_ext._placement.devices import DeviceLike, parse_device
from rmm_ext._placement.launchers import Launch, detect, given_local_rank, table
from rmm_ext._placement.rank_device import Placement, choose_device, describe
from rmm_ext._setup import answering, process_pools
from rmm_ext._setup.libraries import share_pool
from rmm_ext.allocators.torch import rmm_torch_allocator

_lock = threading.RLock()
_last: Placement | None = None


def _renew_lock() -> None:
    """In a fork, the thread that held it no longer exists."""
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def setup(
    local_rank: int | None = None, *, allow_sharing: bool = False, **pool_options: Any
) -> Placement:
    """Give this rank its GPU and a pool on it, for PyTorch, RAPIDS, CuPy and Numba.

    Call it before anything uses CUDA. ``local_rank`` and ``allow_sharing`` are as for
    ``placement()``; ``pool_options`` are the keywords of ``reinitialize()`` except ``devices``.
    Any other GPU without a resource gets a pool with the same options, when it is first used.
    A later call keeps whatever it is not given anew, and selects the GPU in the calling thread.
    """
    launch = detect(local_rank=local_rank)
    with _lock:
        kept = earlier_placement(launch) if given_local_rank(local_rank) is None else None
        device = set_up(launch, kept.device if kept else None, allow_sharing, pool_options)
        return remember(kept or describe(launch, device))


def set_up(
    launch: Launch, device: "DeviceLike | None", allow_sharing: bool, pool_options: dict[str, Any]
) -> int:
    """Set up ``device``, or else the launch's own, and return its index."""
    parse_pool_options(pool_options)
    with _lock:
        _refuse_if_too_late()
        if device is None:
            device = choose_device(launch, allow_sharing=allow_sharing)
        device = parse_device(device)
        # Building the adaptor can fail, so it comes before the first change.
        rmm_torch_allocator.allocator()
        is_new = process_pools.apply(pool_options, device)
        devices.set_up_last = device
        if not rmm_torch_allocator._is_active():
            torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
        torch.cuda.set_device(device)
        if is_new:  # The user may since have given a library another allocator.
            share_pool(device)
    return device


def earlier_placement(launch: Launch) -> Placement | None:
    """What an earlier call settled, perhaps from arguments that the environment does not show."""
    # Ray Train publishes its ranks only after the backend has set the worker up.
    if _last and _last.launcher == table.RAY_ACTOR.name != launch.launcher.name:
        return None
    return _last


def remember(place: Placement) -> Placement:
    global _last
    _last = place
    answering.announce(place.rank)
    return place


def _refuse_if_too_late() -> None:
    if _cuda.forked() or torch.cuda._is_in_bad_fork():
        raise RuntimeError(
            "This process was forked after its parent had started CUDA, so it cannot use a GPU. "
            "Start it with the 'spawn' method, or move the parent's first use of CUDA "
            "(rmm_ext.setup(), rmm_ext.placement() and torch.cuda.is_available() count) below "
            "the fork."
        )
    if not rmm_torch_allocator._is_active() and _torch_has_started_cuda():
        raise RuntimeError(
            "PyTorch has already initialised CUDA, and can no longer change its allocator. Move "
            "rmm_ext.setup() or rmm_ext.distributed.init() above the first use of CUDA: "
            "torch.cuda.get_device_name(), get_device_properties(), current_device(), "
            "set_device(), .cuda(), .to('cuda'), init_process_group(), receiving a CUDA tensor, "
            "or an import that does one of these. In a notebook, a cell that already ran counts: "
            "restart the kernel and run setup() first. Or start the program with `rmm-ext run`. "
            "Under Ray Train, pass "
            "torch_config=rmm_ext.distributed.ray_train.RmmTorchConfig()."
        )


def _torch_has_started_cuda() -> bool:
    if torch.cuda.is_initialized():
        return True
    # C++ code, such as NCCL's barrier, starts the allocator without telling Python. Only a started
    # one has statistics.
    try:
        torch._C._cuda_memoryStats(0)
    except (RuntimeError, AttributeError):  # The second is a build of torch without CUDA.
        return False
    return True
