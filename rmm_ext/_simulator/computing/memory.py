"""CPU tensors that stand for CUDA tensors."""

from typing import Any

import torch

CPU = torch.device("cpu")


def alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same bytes at the same address. It does not keep them allocated."""
    storage = tensor.untyped_storage()
    host = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    return _viewed_as(tensor, host)


def filled_like(tensor: torch.Tensor, value: int) -> torch.Tensor:
    """The same layout in memory of its own."""
    extent = 1 + sum(max(n - 1, 0) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    return torch.full((extent,), value, dtype=tensor.dtype, device=CPU).as_strided(
        tensor.shape, tensor.stride()
    )


def _viewed_as(tensor: torch.Tensor, storage: Any) -> torch.Tensor:
    view = torch.empty(0, dtype=tensor.dtype, device=CPU)
    view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    if tensor.is_conj():
        torch._C._set_conj(view, True)
    if tensor.is_neg():
        torch._C._set_neg(view, True)
    return view


def to_device(host: torch.Tensor, device: int) -> torch.Tensor:
    """A tensor from the allocator, with these values."""
    if host.layout != torch.strided or host.is_quantized or host.is_nested:
        return host.to(device)
    tensor = torch.empty_like(host, device=device)
    alias(tensor).copy_(host)
    return tensor
