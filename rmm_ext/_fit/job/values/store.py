"""What is known of each CUDA storage's contents. It is kept on the host, and dies with the storage.

Most storages are unknown, and have no entry.
"""

import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rmm_ext._simulator import inspection

_MOST_FLOATS, _MOST_INTEGERS = 1 << 20, 1 << 24  # elements
# A model with thousands of small weights would otherwise fill the host.
_BYTES_FOR_EACH_TYPE, _ALWAYS_KEPT_BYTES = 1 << 28, 1 << 16

_AFTER_KERNEL = "a kernel outside PyTorch's ops did not change it"
_UNWRITTEN = "the parts that were not computed are zero"


storage_of: Callable[[Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]


class Value(NamedTuple):
    tensor: Tensor
    """On the CPU. A constant is one element that is expanded, so it may have any size."""
    guess: str = ""
    """The rule that it rests on. Empty if it was computed."""


@dataclass(slots=True)
class _Entry:
    launches: int
    contents: Tensor | None = None  # the whole storage, or with no dimension its constant value
    guess: str = ""
    unwritten: int = 0  # bytes
    fetch: Callable[[], Value | None] | None = None  # gives the value, once it is needed
    is_rare: bool = False


def is_float(tensor: Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def is_small(tensor: Tensor) -> bool:
    return tensor.numel() <= (_MOST_FLOATS if is_float(tensor) else _MOST_INTEGERS)


def is_constant(tensor: Tensor) -> bool:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() > 0 and all(size == 1 or not stride for size, stride in axes)


def _view(contents: Tensor, tensor: Tensor) -> Tensor:
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    view.set_(contents.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())
    return view.conj() if tensor.is_conj() else view


class Store:
    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._watched: set[int] = set()
        self._kept_bytes: Counter[torch.dtype] = Counter()
        self._launches = inspection.counter("launches")
        self._launches_seen = self._outside_launches = 0

    def enter_op(self) -> None:
        """A kernel that was launched between ops, such as Triton's, may have written anything."""
        self._outside_launches += self._launches.value != self._launches_seen
        self.leave_op()

    def leave_op(self) -> None:
        self._launches_seen = self._launches.value

    def _entry(self, tensor: Tensor) -> _Entry | None:
        key = storage_of(tensor)
        entry = self._entries.get(key)
        if entry and entry.fetch:
            self._entries.pop(key, None)
            if value := entry.fetch():
                whole = tensor.new_empty(0, dtype=value.tensor.dtype).set_(tensor.untyped_storage())
                self.write(whole, Value(value.tensor.flatten(), value.guess))
            return self._entries.get(key)
        if entry and entry.launches != self._outside_launches:
            entry.launches, entry.guess = self._outside_launches, entry.guess or _AFTER_KERNEL
            # Such kernels are given zeros, -1 or -inf to put their results in.
            contents = entry.contents
            if contents is not None and not contents.dim() and contents.real.item() <= 0:
                self._entries.pop(key, None)
                return None
        return entry

    def read(self, tensor: Tensor) -> Value | None:
        if not tensor.is_cuda:
            return Value(tensor)
        if not tensor.numel():
            return Value(torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"))
        entry = self._entry(tensor)
        if entry is None or (contents := entry.contents) is None:
            return None
        if not contents.dim():
            if contents.dtype != tensor.dtype or tensor.is_conj():
                return None
            return Value(contents.expand(tensor.shape), entry.guess)
        if entry.unwritten > 0 and is_float(tensor):
            return None
        if contents.nbytes != tensor.untyped_storage().nbytes():  # it was resized
            return None
        return Value(_view(contents, tensor), entry.guess or _UNWRITTEN * (entry.unwritten > 0))

    def is_rare(self, mask: Tensor) -> bool:
        return bool((entry := self._entry(mask)) and entry.is_rare)

    def has_room_for(self, tensor: Tensor) -> bool:
        if tensor.nbytes <= _ALWAYS_KEPT_BYTES:
            return True
        return is_small(tensor) and self._kept_bytes[tensor.dtype] < _BYTES_FOR_EACH_TYPE

    def forget(self, tensor: Tensor) -> None:
        if tensor.is_cuda and tensor.numel():
            self._entries.pop(storage_of(tensor), None)

    def mark_rare(self, mask: Tensor) -> None:
        self._put(mask, _Entry(self._outside_launches, is_rare=True))

    def defer(self, tensor: Tensor, fetch: Callable[[], Value | None]) -> None:
        self.forget(tensor)
        if tensor.is_contiguous() and 0 < tensor.nbytes == tensor.untyped_storage().nbytes():
            self._put(tensor, _Entry(self._outside_launches, fetch=fetch))

    def write(self, tensor: Tensor, value: Value) -> None:
        source, guess = value
        if not tensor.is_cuda:
            tensor.copy_(source)
            return
        if not tensor.numel():
            return
        # A Python object for a large gradient's storage would keep autograd from reusing it.
        in_backward = torch._C._current_graph_task_id() >= 0
        if is_float(tensor) and not is_small(tensor) and (in_backward or not is_constant(source)):
            return self.forget(tensor)
        size = tensor.untyped_storage().nbytes()
        is_whole = tensor.nbytes == size
        if is_whole and is_constant(source):
            constant = source.as_strided((), ()).to(tensor.dtype, copy=True)
            return self._put(tensor, _Entry(self._outside_launches, constant, guess))
        entry = None if is_whole else self._entry(tensor)
        if entry is None or entry.contents is None or entry.contents.nbytes != size:
            entry = self._widen(tensor, size, entry)
        if entry is None or entry.contents is None:
            return self.forget(tensor)
        _view(entry.contents, tensor).copy_(source)
        entry.guess = entry.guess or guess
        entry.unwritten -= tensor.nbytes

    def _widen(self, tensor: Tensor, size: int, old: _Entry | None) -> _Entry | None:
        """An entry with a place for every element, which keeps what the old one knew."""
        contents = torch.empty(size // tensor.itemsize, dtype=tensor.dtype, device="cpu")
        if size % tensor.itemsize or not self.has_room_for(contents):
            return None
        entry = _Entry(self._outside_launches, contents, unwritten=size)
        if old and old.contents is not None and not old.contents.dim():
            contents.fill_(old.contents)
            entry.guess, entry.unwritten = old.guess, 0
        elif tensor.nbytes != size:
            contents.zero_()
        if size > _ALWAYS_KEPT_BYTES:
            self._kept_bytes[tensor.dtype] += size
            weakref.finalize(contents, self._kept_bytes.subtract, {tensor.dtype: size})
        self._put(tensor, entry)
        return entry

    def _put(self, tensor: Tensor, entry: _Entry) -> None:
        key = storage_of(tensor)
        if key not in self._watched:
            self._watched.add(key)
            weakref.finalize(tensor.untyped_storage(), self._drop, key).atexit = False
        self._entries[key] = entry

    def _drop(self, key: int) -> None:
        self._watched.discard(key)
        self._entries.pop(key, None)


store = Store()
