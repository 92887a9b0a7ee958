"""The ops that bring a value to the host, to give it to the job or to size their own result."""

import ctypes
import mmap
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rmm_ext._fit.job.reporting import place, reporter
from rmm_ext._fit.job.values import guessing, host_weights
from rmm_ext._fit.job.values.store import Value, is_constant, is_float, store
from rmm_ext._simulator.operators import Operator, map_tensors, tensors_in

_libc = ctypes.CDLL(None)


def cannot_size(what: str) -> Any:
    reporter.stop("stopped", f"fit cannot size {what}, at {place()}")


def read(tensor: Tensor) -> Tensor:
    """The tensor's value. If that rests on a guess, the calling line is reported."""
    value = store.read(tensor)
    if value is None:
        value = guessing.anything(tensor)
        if tensor.numel() == 1 and is_float(tensor):  # so that it reads the same next time
            store.write(tensor, value)
    if value.guess:
        reporter.guess(value.guess)
    return value.tensor


def _on_device(host: Tensor, like: Tensor, guess: str) -> Tensor:
    tensor = like.new_empty(host.shape, dtype=host.dtype)
    store.write(tensor, Value(host, guess))
    return tensor


def _guess_behind(*tensors: Tensor) -> str:
    values = map(store.read, tensors)
    return next((value.guess for value in values if value and value.guess), "")


def _clear(tensor: Tensor) -> None:
    """Gives a large host tensor's pages back to Linux, after which they read as zeros."""
    page = mmap.PAGESIZE
    start = -(-tensor.data_ptr() // page) * page
    size = (tensor.data_ptr() + tensor.nbytes - start) // page * page
    if tensor.is_contiguous() and size > 0:
        _libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
        ctypes.memset(tensor.data_ptr(), 0, start - tensor.data_ptr())
        ctypes.memset(start + size, 0, tensor.data_ptr() + tensor.nbytes - start - size)


def copy_to_host(target: Tensor, source: Tensor) -> None:
    is_bytes = source.dtype in (torch.uint8, torch.int8)  # as torch.save reads a storage
    if source.numel() > 1 << 16 and (is_float(source) or is_bytes) and not store.read(source):
        reporter.guess("a large unknown tensor reads as zeros")
        _clear(target)
        if target.nbytes == target.untyped_storage().nbytes():
            host_weights.mark(target)
    else:
        target.copy_(read(source))


def _item(_: Operator, tensor: Tensor) -> Any:
    return read(tensor).item()


def _equal(_: Operator, first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    if store.read(first) and store.read(second):
        return torch.equal(read(first), read(second))
    reporter.guess(guessing.ALL)
    return True


def _nonzero(_: Operator, mask: Tensor, *, out: Any = None) -> Tensor:
    value = store.read(mask) or guessing.constant(mask, 1, guessing.FULL)
    if value.guess:
        reporter.guess(value.guess)
    host = value.tensor
    if is_constant(host):
        count = host.numel() * bool(host.as_strided((), ()))
    else:
        count = int(host.count_nonzero())
    # As CUDA's kernel lays it out.
    result = mask.new_empty((mask.dim(), count), dtype=torch.long).t()
    if out is not None:
        result = out.set_(result)
    if count and store.has_room_for(result) and host.numel() <= 1 << 24:
        store.write(result, Value(host.nonzero(), value.guess))
    return result


def _repeat_interleave(operator: Operator, repeats: Tensor, output_size: int | None = None) -> Any:
    value = store.read(repeats)
    if output_size is None:
        if value is None:
            return cannot_size("repeat_interleave() with counts that were not computed")
        output_size = int(read(repeats).sum())
    result = operator.run_natively((repeats,), {"output_size": output_size})
    if value and store.has_room_for(result) and value.tensor.sum() == output_size:
        store.write(result, Value(torch.repeat_interleave(value.tensor), value.guess))
    return result


def _bincount(_: Operator, bins: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    if store.read(bins) is None:
        if not minlength:
            return cannot_size("bincount() of values that were not computed")
        reporter.guess(guessing.BALANCED)
        host, guess = torch.arange(bins.numel(), device="cpu") % minlength, guessing.BALANCED
    else:
        host, guess = read(bins), _guess_behind(bins)
    counts = host.bincount(minlength=minlength)
    return _on_device(counts, bins, guess) if weights is None else weights.new_empty(counts.shape)


def _unique(operator: Operator, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    scratch = [] if "consecutive" in operator.family else tensors_in(tensor.flatten().sort())
    if store.read(tensor):
        host = read(tensor)
        results = operator.overload(host, *args, **kwargs)
        return map_tensors(lambda each: _on_device(each, tensor, _guess_behind(tensor)), results)
    reporter.guess(guessing.DISTINCT)
    by_name = dict(zip(list(operator.positions)[1:], args, strict=False)) | kwargs
    dim = by_name.get("dim")
    count = tensor.numel() if dim is None else tensor.shape[dim]
    values = tensor.new_empty(count if dim is None else tensor.shape)
    inverse = tensor.new_empty(tensor.shape if dim is None else count, dtype=torch.long)
    counts = _on_device(torch.ones((), dtype=torch.long).expand(count), tensor, guessing.DISTINCT)
    del scratch
    return (values, inverse) if operator.family == "_unique" else (values, inverse, counts)


_UNIQUE = ("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive")
READERS: dict[str, Callable[..., Any]] = {
    "_local_scalar_dense": _item,
    "equal": _equal,
    "nonzero": _nonzero,
    "repeat_interleave": _repeat_interleave,
    "bincount": _bincount,
    **dict.fromkeys(_UNIQUE, _unique),
}
