"""Small kernels that only CUDA has, or that take more there. Each has its operator's arguments."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Generator, Tensor
from torch._decomp import decomposition_table

aten = torch.ops.aten


def widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _dropout(x: Tensor, p: float, train: bool | None, *, generator: Generator) -> Any:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - p, generator=generator)
    return x * kept * (1 / (1 - p) if p < 1 else 0), kept


def _softmax(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def kernel(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
        return forward(x.float() if half_to_float else x, dim, False)

    return kernel


def _softmax_backward(backward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def kernel(grad: Tensor, output: Tensor, dim: int, input_dtype: torch.dtype) -> Tensor:
        return backward(grad, output, dim, grad.dtype).to(input_dtype)

    return kernel


def _product_as(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def kernel(*args: Any, **scales: Any) -> Tensor:
        *factors, dtype = args
        return product(*map(widened, factors), **scales).to(dtype)

    return kernel


def _into(function: Callable[..., Tensor], name: str = "out") -> Callable[..., Tensor]:
    def kernel(*args: Any, **kwargs: Any) -> Any:
        out = kwargs.pop(name)
        values = function(*args, **kwargs)
        return out.resize_(values.shape).copy_(values)

    return kernel


KERNELS: dict[str, Callable[..., Any]] = {
    "native_dropout": _dropout,
    "_fused_rms_norm": decomposition_table[aten._fused_rms_norm.default],
}
for _name in ("_softmax", "_log_softmax"):
    KERNELS[_name] = _softmax(getattr(aten, _name))
    KERNELS[f"{_name}.out"] = _into(KERNELS[_name])
    KERNELS[f"{_name}_backward_data"] = _softmax_backward(getattr(aten, f"{_name}_backward_data"))
for _name in ("mm", "bmm", "addmm", "baddbmm"):
    KERNELS[f"{_name}.dtype"] = _product_as(getattr(torch, _name))
    KERNELS[f"{_name}.dtype_out"] = _into(KERNELS[f"{_name}.dtype"])
