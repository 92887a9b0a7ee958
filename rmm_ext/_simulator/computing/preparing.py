"""Steers PyTorch away from the kernels that it launches outside its dense CUDA operators."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.backends import ContextProp

from ..operators import overriding
from . import library, sparse

_kernels = torch._C._dispatch_library("IMPL", "aten", "")  # they last as long as this does


def prepare() -> None:
    core: Any = torch._C
    cudnn: Any = type(torch.backends.cudnn)
    core._set_cudnn_enabled(False)
    core._set_cudnn_enabled = lambda _: None
    cudnn.enabled = ContextProp(lambda: False, lambda _: None)
    torch.backends.mha.set_fastpath_enabled(False)  # it makes nested tensors

    avoid_nccl()

    core._cuda_sleep = library.allowing_kernels()(core._cuda_sleep)
    # PyTorch crashes when the driver refuses one of these launches, so they are refused before.
    core._cuda_jiterator_compile_and_launch_kernel = _refuse_kernel
    with overriding():
        sparse.intercept(_kernels)


def avoid_nccl() -> None:
    """nn.DataParallel calls NCCL directly."""
    core: Any = torch._C
    torch.cuda.nccl.is_available = lambda _: False
    core._broadcast = _broadcast
    core._broadcast_coalesced = _broadcast_all


def _broadcast(tensor: Tensor, devices: Sequence[int]) -> list[Tensor]:
    return [tensor.to(device) for device in devices]


def _broadcast_all(tensors: Sequence[Tensor], devices: Sequence[int], _buffer_bytes: int) -> Any:
    return [[tensor.to(device) for tensor in tensors] for device in devices]


def _refuse_kernel(*args: Any) -> None:
    raise RuntimeError("SIMCUDA_COMPUTE computes PyTorch's own ops, and cannot run this kernel")
