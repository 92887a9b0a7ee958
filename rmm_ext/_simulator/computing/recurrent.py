"""The fused cells of LSTM and GRU. A workspace holds what the backward pass needs."""

from typing import Any

import torch
from torch import Tensor


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm(
    from_input: Tensor,
    from_hidden: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> Any:
    i, f, g, o = (_biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    new_cell = f * cell + i * g
    return o * new_cell.tanh(), new_cell, torch.cat([i, f, g, o], 1)


def _lstm_backward(
    of_hidden: Tensor | None,
    of_cell: Tensor | None,
    cell: Tensor,
    new_cell: Tensor,
    workspace: Tensor,
    has_bias: bool,
) -> Any:
    if of_hidden is None and of_cell is None:
        return None, None, None
    i, f, g, o = workspace.chunk(4, 1)
    squashed = new_cell.tanh()
    of_hidden = torch.zeros_like(cell) if of_hidden is None else of_hidden
    total = _biased(of_hidden * o * (1 - squashed * squashed), of_cell)
    parts = [
        total * g * i * (1 - i),
        total * cell * f * (1 - f),
        total * i * (1 - g * g),
        of_hidden * squashed * o * (1 - o),
    ]
    of_gates = torch.cat(parts, 1)
    return of_gates, total * f, of_gates.sum(0) if has_bias else None


def _gru(
    from_input: Tensor,
    from_hidden: Tensor,
    hidden: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> Any:
    input_r, input_z, input_n = _biased(from_input, input_bias).chunk(3, 1)
    hidden_r, hidden_z, hidden_n = _biased(from_hidden, hidden_bias).chunk(3, 1)
    r, z = (input_r + hidden_r).sigmoid(), (input_z + hidden_z).sigmoid()
    n = (input_n + r * hidden_n).tanh()
    return n + z * (hidden - n), torch.cat([r, z, n, hidden, hidden_n], 1)


def _gru_backward(grad: Tensor, workspace: Tensor, has_bias: bool) -> Any:
    r, z, n, hidden, hidden_n = workspace.chunk(5, 1)
    of_z = grad * (hidden - n) * z * (1 - z)
    of_n = grad * (1 - z) * (1 - n * n)
    of_r = of_n * hidden_n * r * (1 - r)
    of_gates = torch.cat([of_r, of_z, of_n], 1), torch.cat([of_r, of_z, of_n * r], 1)
    return *of_gates, grad * z, *(each.sum(0) if has_bias else None for each in of_gates)


KERNELS = {
    "_thnn_fused_lstm_cell": _lstm,
    "_thnn_fused_lstm_cell_backward_impl": _lstm_backward,
    "_thnn_fused_gru_cell": _gru,
    "_thnn_fused_gru_cell_backward": _gru_backward,
}
