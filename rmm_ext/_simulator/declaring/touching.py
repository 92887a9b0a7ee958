"""Which tensors an op reads and writes, and which bytes a tensor covers."""

import functools
import math
from typing import Any, NamedTuple

import torch

# The schemas of c10d's ops do not say what is written. In these it is the argument `tensors`.
_IN_PLACE_COLLECTIVES = {
    "allreduce_",
    "allreduce_coalesced_",
    "broadcast_",
    "recv_",
    "recv_any_source_",
    "reduce_",
}


class Footprint(NamedTuple):
    """A run of bytes, repeated along each axis."""

    run: int
    axes: tuple[int, ...]  # a count and a stride in bytes for each, the widest first
    bytes: int


class Touch(NamedTuple):
    tensor: torch.Tensor
    argument: str  # empty for a result
    writes: bool
    footprint: Footprint


@functools.lru_cache(maxsize=1 << 14)
def footprint(shape: tuple[int, ...], strides: tuple[int, ...], item_size: int) -> Footprint:
    run = item_size
    axes: list[int] = []
    for stride, count in sorted(zip(strides, shape, strict=True)):
        if count == 1 or stride == 0:
            continue
        if not axes and stride * item_size <= run:
            run += (count - 1) * stride * item_size
        else:
            axes[:0] = count, stride * item_size
    return Footprint(run, tuple(axes), run * math.prod(axes[::2]))


def _is_written(func: Any, argument: Any) -> bool:
    if func.namespace == "c10d":
        in_place = func.overloadpacket.__name__ in _IN_PLACE_COLLECTIVES
        return argument.name.startswith("output") or in_place
    return bool(argument.alias_info and argument.alias_info.is_write)


@functools.cache
def _roles(func: Any) -> tuple[list[tuple[int, str, bool]], list[bool]]:
    """Each tensor argument's position, name and whether it is written; which results are new."""
    arguments = [
        (position, argument.name, _is_written(func, argument))
        for position, argument in enumerate(func._schema.arguments)
        if "Tensor" in str(argument.type)
    ]
    new = [not result.alias_info and func.namespace != "c10d" for result in func._schema.returns]
    return arguments, new


def _add(found: list[Touch], value: Any, argument: str, writes: bool) -> None:
    if isinstance(value, torch.Tensor):
        if (
            value.is_cuda
            and value.layout is torch.strided
            and not value.is_nested
            and value.numel()
        ):
            covered = footprint(value.shape, value.stride(), value.element_size())
            found.append(Touch(value, argument, writes, covered))
    elif isinstance(value, list | tuple):
        for item in value:
            _add(found, item, argument, writes)


def touches(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> list[Touch]:
    """The op's dense CUDA tensors that are not empty, the arguments first."""
    arguments, new = _roles(func)
    found: list[Touch] = []
    for position, name, writes in arguments:
        _add(found, args[position] if position < len(args) else kwargs.get(name), name, writes)
    for position, is_new in enumerate(new):
        if is_new:
            _add(found, result if len(new) == 1 else result[position], "", True)
    return found


def argument(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Any:
    """None if the op has no such argument, or it was left out."""
    names = (parameter.name for parameter in func._schema.arguments)
    return (dict(zip(names, args, strict=False)) | kwargs).get(name)
