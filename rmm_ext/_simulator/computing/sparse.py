"""Arithmetic on sparse tensors in coordinate format, such as an embedding's gradient.

Their indices and values are replaced as they change, so they are copied to the host and back.
"""

import functools
from typing import Any

import torch

from ..operators import Operator, as_a_kernel, map_tensors, tensors_in

# The other kernels for these tensors only arrange them or call other ops, or else are refused.
_FAMILIES = {"_coalesce", "add", "addmm", "bmm", "index_select", "mul", "sparse_mask"}


def intercept(library: Any) -> None:
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("SparseCUDA"):
        if name.removeprefix("aten::").partition(".")[0] in _FAMILIES:
            operator = Operator(name, "SparseCUDA")
            library.impl(operator.name, "SparseCUDA", functools.partial(_run, operator), False)


def _run(operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    with as_a_kernel():
        tensors = tensors_in([args, *kwargs.values()])
        device = next(tensor.device for tensor in tensors if tensor.is_cuda)
        hosts = {id(tensor): tensor.cpu() for tensor in tensors}
        keywords = {name: hosts.get(id(value), value) for name, value in kwargs.items()}
        result = operator.overload(*map_tensors(lambda t: hosts[id(t)], args), **keywords)
        if written := operator.written(args, kwargs):
            [out] = written
            return (out if out.is_sparse else out.resize_(result.shape)).copy_(result)
        return result.to(device)
