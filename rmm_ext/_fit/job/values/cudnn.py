"""Stand-ins for cuDNN, which cannot start on the simulator.

They allocate what PyTorch allocates around a call of cuDNN. cuDNN's own workspaces are left out.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rmm_ext._fit.job.reporting import reporter
from rmm_ext._simulator.operators import Operator

aten = torch.ops.aten
_core: Any = torch._C


def install() -> None:
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):
        setattr(torch._VF, name, functools.partial(_recurrent, getattr(torch._VF, name)))
    # With False, a recurrent module leaves its weights where they are.
    torch._use_cudnn_rnn_flatten_weight = lambda: False


def _recurrent(original: Callable[..., Any], first: Tensor, *args: Any, **kwargs: Any) -> Any:
    if not (first.is_cuda and _core._get_cudnn_enabled()):
        return original(first, *args, **kwargs)
    reporter.uses("recurrent")
    _core._set_cudnn_enabled(False)
    try:
        return original(first, *args, **kwargs)
    finally:
        _core._set_cudnn_enabled(True)


def _layout(x: Tensor, weight: Tensor) -> Any:
    if x.dim() < 4:
        return torch.contiguous_format
    return _core._conv_determine_backend_memory_format(x, weight, _core._ConvBackend.Cudnn)


def _empty(shape: Any, like: Tensor, layout: Any) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=layout)


def _convolution(
    _: Operator, x: Tensor, weight: Tensor, padding: Any, stride: Any, dilation: Any, *__: Any
) -> Tensor:
    reporter.uses("convolution")
    axes = zip(x.shape[2:], weight.shape[2:], padding, stride, dilation, strict=True)
    sizes = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, p, s, d in axes]
    return _empty((len(x), len(weight), *sizes), x, _layout(x, weight))


def _transposed(_: Operator, x: Tensor, weight: Tensor, *options: Any) -> Tensor:
    reporter.uses("convolution")
    *by_axis, groups = options[:5]
    axes = zip(x.shape[2:], weight.shape[2:], *by_axis, strict=True)
    sizes = [(n - 1) * s - 2 * p + d * (k - 1) + extra + 1 for n, k, p, extra, s, d in axes]
    return _empty((len(x), weight.shape[1] * groups, *sizes), x, _layout(x, weight))


def _convolution_backward(operator: Operator, *args: Any) -> Any:
    grad, x, weight, bias_sizes, *options, wanted = args
    backend = _core._select_conv_backend(x, weight, None, *options, bias_sizes)
    if "Cudnn" not in backend.name:
        return operator.run_natively(args, {})
    layout = _layout(x, weight)
    dense = [tensor.contiguous(memory_format=layout) for tensor in (x, weight, grad)]
    of_x = _empty(x.shape, x, layout) if wanted[0] else None
    of_weight = _empty(weight.shape, weight, layout) if wanted[1] else None
    del dense
    return of_x, of_weight, grad.new_empty(grad.shape[1]) if wanted[2] else None


def _batch_norm(_: Operator, x: Tensor, *args: Any) -> Any:
    return *aten.native_batch_norm(x, *args), x.new_empty(0, dtype=torch.uint8)


def _batch_norm_backward(_: Operator, x: Tensor, grad: Tensor, *args: Any) -> Any:
    *statistics, epsilon, _reserve = args
    return aten.native_batch_norm_backward(grad, x, *statistics, True, epsilon, [True] * 3)


def _attention(
    _: Operator, query: Tensor, key: Tensor, value: Tensor, *args: Any, **__: Any
) -> Any:
    _bias, keeps_log_sums, *_rest = args
    batch, heads, length, width = query.shape
    if value.shape[-1] == width:
        output = torch.empty_like(query)
    else:
        output = query.new_empty(batch, length, heads, value.shape[-1]).transpose(1, 2)
    log_sums = None
    if keeps_log_sums:
        log_sums = query.new_empty(batch, heads, length, 1, dtype=torch.float32)
    seed, offset = (query.new_empty((), dtype=torch.long) for _ in range(2))
    return output, log_sums, None, None, length, key.shape[2], seed, offset, None


def _attention_backward(_: Operator, _grad: Tensor, *args: Any, **__: Any) -> Any:
    grads = tuple(torch.empty_like(tensor) for tensor in args[:3])
    torch.empty_like(args[0], dtype=torch.float32)  # as flash attention sums the query's gradient
    return grads


def _sample_grid(_: Operator, x: Tensor, grid: Tensor) -> Any:
    return aten.grid_sampler_2d(x, grid, 0, 0, True)


def _sample_grid_backward(_: Operator, x: Tensor, grid: Tensor, grad: Tensor) -> Any:
    return aten.grid_sampler_2d_backward(grad, x, grid, 0, 0, True, [True, True])


STAND_INS: dict[str, Callable[..., Any]] = {
    "cudnn_convolution": _convolution,
    "cudnn_convolution_transpose": _transposed,
    "convolution_backward": _convolution_backward,
    "cudnn_batch_norm": _batch_norm,
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "_scaled_dot_product_cudnn_attention": _attention,
    "_scaled_dot_product_cudnn_attention_backward": _attention_backward,
    "cudnn_grid_sampler": _sample_grid,
    "cudnn_grid_sampler_backward": _sample_grid_backward,
}
