"""The steps of SyncBatchNorm. Channels are the second dimension."""

from typing import Any

import torch
from torch import Tensor

from .substitutes import widened


def _other_dimensions(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.dim() - 2))


def _statistics(x: Tensor, eps: float) -> Any:
    variance, mean = torch.var_mean(widened(x), _other_dimensions(x), correction=0)
    return mean, (variance + eps).rsqrt()


# fmt: off
def _gather_statistics(
    _x: Tensor, means: Tensor, inverse_deviations: Tensor, running_mean: Tensor | None,
    running_variance: Tensor | None, momentum: float, eps: float, counts: Tensor,
) -> Any:
    counts = widened(counts)[:, None]
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    variances = torch.where(counts > 0, inverse_deviations**-2 - eps, 0)
    squares = ((variances + (means - mean) ** 2) * counts).sum(0)
    for running, value in ((running_mean, mean), (running_variance, squares / (total - 1))):
        if running is not None:
            running.lerp_(value.to(running.dtype), momentum)
    return mean, (squares / total + eps).rsqrt()


def _normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor,
    inverse_deviation: Tensor, _eps: float,
) -> Tensor:
    factor = inverse_deviation if weight is None else inverse_deviation * weight
    output = (x - _by_channel(mean, x)) * _by_channel(factor, x)
    return (output if bias is None else output + _by_channel(bias, x)).to(x.dtype)


def _backward_sums(
    grad: Tensor, x: Tensor, mean: Tensor, inverse_deviation: Tensor, weight: Tensor,
    for_input: bool, for_weight: bool, for_bias: bool,
) -> Any:
    plain = widened(grad).sum(_other_dimensions(x))
    centred = (grad * (x - _by_channel(mean, x))).sum(_other_dimensions(x))
    return (
        plain if for_input else None,
        centred if for_input else None,
        (centred * inverse_deviation).to(weight.dtype) if for_weight else None,
        plain.to(weight.dtype, copy=True) if for_bias else None,
    )


def _backward(
    grad: Tensor, x: Tensor, mean: Tensor, inverse_deviation: Tensor, weight: Tensor | None,
    plain_sum: Tensor, centred_sum: Tensor, counts: Tensor,
) -> Tensor:
    total = counts.sum()
    slope = _by_channel(centred_sum * inverse_deviation**2 / total, x)
    factor = inverse_deviation if weight is None else inverse_deviation * weight
    rest = grad - _by_channel(plain_sum / total, x) - (x - _by_channel(mean, x)) * slope
    return (rest * _by_channel(factor, x)).to(x.dtype)
# fmt: on


KERNELS = {
    "batch_norm_stats": _statistics,
    "batch_norm_gather_stats_with_counts": _gather_statistics,
    "batch_norm_elemt": _normalize,
    "batch_norm_backward_reduce": _backward_sums,
    "batch_norm_backward_elemt": _backward,
}
