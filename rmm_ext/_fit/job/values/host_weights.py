"""Keeps a model's large weights from taking host memory or time before they move to a GPU.

No product is computed, so their values do not matter. Linux gives memory only to pages that are
written, so it is enough to skip the writes. Other host tensors, such as data, are left alone.
"""

import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

import torch

from rmm_ext._compat.patching import wrap
from rmm_ext._fit.job.reporting import reporter
from rmm_ext._fit.job.values.store import storage_of
from rmm_ext._simulator.operators import Operator, overriding, tensors_in

_LEAST = 1 << 16  # elements
_FILLS = ("normal_", "uniform_", "erfinv_", "mul_.Tensor", "div_.Tensor", "add_.Tensor", "clamp_")
_PRODUCTS = ("mm", "addmm", "bmm", "convolution")
_RULE = "large weights on the host were not filled in"

_hollow: set[int] = set()  # storages
_files: dict[int, range] = {}  # the addresses of mapped checkpoints, whose tensors are slices
_library: Any = torch._C._dispatch_library(
    "IMPL", "aten", ""
)  # the kernels last as long as this does


def _is_large(tensor: Any) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    if not (is_plain and tensor.is_cpu and tensor.layout is torch.strided):
        return False
    return bool(tensor.is_floating_point() and tensor.numel() > _LEAST)


def is_hollow(tensor: Any) -> bool:
    if not _is_large(tensor):
        return False
    if storage_of(tensor) in _hollow:
        return True
    return any(tensor.data_ptr() in addresses for addresses in list(_files.values()))


def mark(tensor: Any) -> None:
    """Says that the values of this tensor, if it is large, need not be kept."""
    if _is_large(tensor) and (key := storage_of(tensor)) not in _hollow:
        _hollow.add(key)
        weakref.finalize(tensor.untyped_storage(), _hollow.discard, key).atexit = False


def _fill(operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    return args[0] if is_hollow(args[0]) else operator.run_natively(args, kwargs)


def _copy(operator: Operator, target: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
    if is_hollow(source) and source.shape == target.shape:
        if target.nbytes == target.untyped_storage().nbytes():  # a cast or a clone
            mark(target)
        if is_hollow(target):
            return target
    return operator.run_natively((target, source, *args), kwargs)


def _product(operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
    if any(map(is_hollow, tensors_in(args))):
        reporter.guess(_RULE)
    return operator.run_natively(args, kwargs)


def _truncated_normal(original: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """It draws until no value is out of range, which on a GPU would rest on a guess."""
    if tensor.is_cuda:
        with torch.no_grad():
            return tensor.normal_()
    return tensor if is_hollow(tensor) else original(tensor, *args, **kwargs)


def _map_file(original: Callable[..., Any], filename: Any, *args: Any, **kwargs: Any) -> Any:
    storage = original(filename, *args, **kwargs)
    name = os.path.basename(os.fspath(filename))
    if name.endswith((".safetensors", ".bin", ".pth")) and "model" in name:
        _files[storage._cdata] = range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
        weakref.finalize(storage, _files.pop, storage._cdata).atexit = False
    return storage


def install() -> None:
    torch.nn.modules.module.register_module_parameter_registration_hook(
        lambda _module, _name, parameter: mark(parameter)
    )
    wrap(torch.nn.init, "_no_grad_trunc_normal_", _truncated_normal)
    wrap(torch.UntypedStorage, "from_file", _map_file)
    kernels: dict[str, Any] = dict.fromkeys(_FILLS, _fill) | dict.fromkeys(_PRODUCTS, _product)
    with overriding():
        for name, kernel in (kernels | {"copy_": _copy}).items():
            operator = Operator(f"aten::{name}", "CPU")
            _library.impl(name, "CPU", functools.partial(kernel, operator), False)
