"""Finds the CPU code that does the work of a CUDA kernel."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

from ..operators import Arguments, Keywords, Operator, map_tensors, tensors_in
from . import attention, batch_norm, fbgemm, recurrent, substitutes

# By the operator's name, with its overload's if it has one.
SUBSTITUTES: dict[str, Any] = (
    attention.KERNELS | batch_norm.KERNELS | recurrent.KERNELS | substitutes.KERNELS
)
NARROW = (torch.float16, torch.bfloat16)
# Most CPUs take many times longer over these in 16 bits.
_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "convolution", "convolution_backward"}


class Kernel:
    def __init__(self, operator: Operator, function: Callable[..., Any]) -> None:
        self._operator, self._function = operator, function
        self.is_backward = operator.family.endswith("_backward")

    def __call__(self, args: Arguments, kwargs: Keywords, generator: torch.Generator | None) -> Any:
        if generator is not None:
            kwargs = kwargs | {"generator": generator}
        if self._operator.family in _PRODUCTS and "dtype" not in self._operator.name:
            dtypes = {tensor.dtype for tensor in tensors_in(args)}
            if len(dtypes) == 1 and dtypes <= set(NARROW):
                return self._in_float32(args, kwargs, *dtypes)
        try:
            return self._function(*args, **kwargs)
        except NotImplementedError:
            narrow = [tensor.dtype for tensor in tensors_in(args) if tensor.dtype in NARROW]
            if not narrow:
                raise
        return self._in_float32(args, kwargs, narrow[0])

    def _in_float32(self, args: Arguments, kwargs: Keywords, dtype: torch.dtype) -> Any:
        """CUDA's kernels, too, work in 32 bits and round their results."""
        wide: dict[int, torch.Tensor] = {}
        originals: dict[int, torch.Tensor] = {}

        def widen(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in wide:
                wide[id(tensor)] = tensor.float() if tensor.dtype in NARROW else tensor
                originals[id(wide[id(tensor)])] = tensor
            return wide[id(tensor)]

        def narrow(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) in originals:
                return originals[id(tensor)]
            return tensor.to(dtype) if tensor.dtype == torch.float32 else tensor

        keywords = {name: map_tensors(widen, value) for name, value in kwargs.items()}
        result = self._function(*map_tensors(widen, args), **keywords)
        for tensor in self._operator.written(args, kwargs):
            tensor.resize_(wide[id(tensor)].shape).copy_(wide[id(tensor)])
        return map_tensors(narrow, result)


@functools.cache
def kernel_for(operator: Operator) -> Kernel | None:
    """None for an op that keeps its CUDA kernel, which may copy and call ops but not launch."""
    if operator.is_collective or operator.family == "_local_scalar_dense":
        return None
    if substitute := SUBSTITUTES.get(operator.name):
        return Kernel(operator, substitute)
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    if not is_random or "generator" in operator.positions:
        if torch._C._dispatch_has_computed_kernel_for_dispatch_key(operator.overload.name(), "CPU"):
            is_fbgemm = operator.namespace == "fbgemm"
            return Kernel(operator, fbgemm.adapted(operator) if is_fbgemm else operator.overload)
        if decomposition := decomposition_table.get(operator.overload):
            return Kernel(operator, decomposition)
    if operator.namespace != "aten":
        return None

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise RuntimeError(
            f"SIMCUDA_COMPUTE cannot compute aten::{operator.name}, which has no CPU kernel. "
            "Add one to rmm_ext/_simulator/computing/substitutes.py."
        )

    return Kernel(operator, refuse)
