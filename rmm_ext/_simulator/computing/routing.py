"""Decides how each intercepted op is run."""

from typing import Any

import torch

from ..operators import Arguments, Keywords, Operator, as_a_kernel, tensors_in
from . import library
from .execution import compute
from .kernels import kernel_for

# Their indices may be on the host, and their CUDA kernels read what earlier kernels wrote.
_INDEXING = {"index", "_index_put_impl_"}


def run(operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
    if library.this_thread.kernels_allowed or (kernel := kernel_for(operator)) is None:
        return operator.run_natively(args, kwargs)
    with as_a_kernel():
        tensors = tensors_in(args) + tensors_in(tuple(kwargs.values()))
        devices = {tensor.get_device() for tensor in tensors if tensor.is_cuda or tensor.dim()}
        if _only_moves_data(operator, args):
            return operator.run_natively(args, kwargs)
        if len(devices) > 1 and operator.namespace == "aten" and operator.family not in _INDEXING:
            # PyTorch's kernel refuses the mixture in its own words, or orders the devices' streams.
            with library.allowing_kernels():
                operator.run_natively(args, kwargs)
        device = _device_of(tensors, kwargs)
        previous = torch._C._cuda_exchangeDevice(device)
        try:
            result = compute(operator, kernel, args, kwargs, device)
            if _host_needs_result(operator, args, kwargs):
                torch.cuda.current_stream().synchronize()
        finally:
            torch._C._cuda_maybeExchangeDevice(previous)
    return result


def _only_moves_data(operator: Operator, args: Arguments) -> bool:
    """Whether the CUDA kernel will do nothing but make copies and call other ops."""
    if operator.family == "copy_":
        return not all(isinstance(end, torch.Tensor) and end.is_cuda for end in args[:2])
    if operator.family.startswith("_foreach_"):
        lists = [argument for argument in args if isinstance(argument, list)]
        return len({tensor.get_device() for tensor in tensors_in(lists)}) > 1
    return False


def _device_of(tensors: list[torch.Tensor], kwargs: Keywords) -> int:
    for tensor in tensors:
        if tensor.is_cuda:
            return tensor.get_device()
    return torch.cuda._utils._get_device_index(kwargs.get("device"), optional=True)


def _host_needs_result(operator: Operator, args: Arguments, kwargs: Keywords) -> bool:
    """On a GPU these ops wait for their stream, and so cannot be captured."""
    if operator.family in _INDEXING:
        return any(i.is_cuda and i.dtype in (torch.bool, torch.uint8) for i in tensors_in(args[1]))
    if operator.family == "repeat_interleave":
        return kwargs.get("output_size") is None
    return not operator.tags.isdisjoint(
        (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)
    )
