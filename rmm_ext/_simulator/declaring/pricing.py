"""How long an op takes on the GPU: the longer of moving its bytes and doing its arithmetic."""

from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from ..inspection import on_host
from ..price_list import SI
from .touching import Touch, argument

# These overwrite `self` without reading it.
_OVERWRITING = {"bernoulli_", "copy_", "fill_", "normal_", "random_", "uniform_", "zero_"}
_OVERWRITING |= {"_foreach_copy_", "_foreach_zero_"}
# These touch no more of `self` than the largest of their other tensors holds.
_SELECTING = {"gather", "index", "index_select", "nll_loss_forward", "take"}
_SELECTING |= {"_index_put_impl_", "index_add_", "index_copy_", "scatter_", "scatter_add_"}


def _moving_seconds(name: str, touched: list[Touch]) -> float:
    total, over_the_link = 0, 0.0
    for touch in touched:
        size = touch.footprint.bytes
        if touch.argument == "self" and name in _SELECTING:
            others = (other.footprint.bytes for other in touched if other is not touch)
            size = min(size, max(others, default=0))
        is_output = not touch.argument or touch.argument.startswith("out") or name in _OVERWRITING
        moved = 2 * size if touch.writes and not is_output else size
        total += moved
        if whole := touch.footprint.bytes:
            over_the_link += moved * on_host(touch.tensor.data_ptr(), whole) / whole
    return max(total / SI["memory"], over_the_link / SI["host_pages"])


def _rate(name: str, dtype: torch.dtype) -> float:
    if dtype.itemsize <= 2:
        return SI["float8" if dtype.itemsize == 1 else "bfloat16"]
    backends: Any = torch.backends
    backend = backends.cudnn.conv if "conv" in name else backends.cuda.matmul
    return SI["tf32" if dtype == torch.float32 and backend.fp32_precision == "tf32" else "float32"]


def kernel_seconds(
    func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any, touched: list[Touch]
) -> float:
    name = func.overloadpacket.__name__
    seconds = _moving_seconds(name, touched)
    if formula := flop_registry.get(func.overloadpacket):
        operations = formula(*args, **kwargs, out_val=result)
        if "attention" in name and argument(func, args, kwargs, "is_causal"):
            operations /= 2  # the formulas count the masked half, which the kernels skip
        seconds = max(seconds, operations / _rate(name, touched[0].tensor.dtype))
    return seconds


def collective_seconds(func: Any, ranks: int, touched: list[Touch]) -> float:
    """By the bytes that cross one rank's link in a ring, as nccl-tests counts bus bandwidth."""
    name = func.overloadpacket.__name__
    size = max(
        sum(touch.footprint.bytes for touch in touched if touch.writes == written)
        for written in (False, True)
    )
    if name.startswith("allreduce"):
        share = 2 * (ranks - 1) / ranks
    elif any(word in name for word in ("gather", "scatter", "alltoall")):
        share = (ranks - 1) / ranks
    else:
        share = ranks > 1
    return SI["collective"] + share * size / SI["peer_link"]
