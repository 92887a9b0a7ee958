"""The fused kernels of scaled_dot_product_attention. Tensors are (batch, head, position, width)."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor

from ..operators import map_tensors
from .substitutes import widened

_CPU_FORWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_CPU_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


@dataclass
class _Attention:
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    dropout: float
    diagonal: int | None  # the last that a causal mask keeps
    scale: float | None
    seed: int

    def __post_init__(self) -> None:
        self.group = self.query.size(1) // self.key.size(1)
        self.q = widened(self.query)
        self.k, self.v = (
            widened(each)[:, :, None].expand(-1, -1, self.group, -1, -1).flatten(1, 2)
            for each in (self.key, self.value)
        )
        self.factor = self.q.size(-1) ** -0.5 if self.scale is None else self.scale
        # The CPU has a fused kernel for the plainest case, which is several times faster.
        self.is_plain = (
            self.bias is None
            and not self.dropout
            and not self.diagonal
            and self.q.size(-1) == self.v.size(-1)
        )
        self.options = {"dropout_p": 0.0, "is_causal": self.diagonal == 0, "scale": self.factor}

    def _scores(self) -> Tensor:
        scores = (self.q * self.factor) @ self.k.mT
        if self.bias is not None:
            scores += self.bias
        if self.diagonal is not None:
            scores += scores.new_full(scores.shape[-2:], -math.inf).triu_(self.diagonal + 1)
        return scores

    def _dropped(self, weights: Tensor) -> Tensor:
        if not self.dropout:
            return weights
        generator = Generator().manual_seed(self.seed)
        kept = weights.new_empty(weights.shape).bernoulli_(1 - self.dropout, generator=generator)
        return weights * kept * (1 / (1 - self.dropout) if self.dropout < 1 else 0)

    def forward(self) -> tuple[Tensor, Tensor]:
        if self.is_plain:
            output, log_sums = _CPU_FORWARD(self.q, self.k, self.v, **self.options)
        else:
            scores = self._scores()
            log_sums = scores.logsumexp(-1)
            log_sums.masked_fill_(log_sums.isneginf(), 0)  # a row that is all masked gives zeros
            output = self._dropped(scores.sub_(log_sums[..., None]).exp_()) @ self.v
        by_position = output.transpose(1, 2).contiguous().transpose(1, 2)  # as CUDA lays it out
        return by_position.to(self.query.dtype), log_sums

    def backward(self, grad: Tensor, output: Tensor, log_sums: Tensor) -> Any:
        """The gradients of the query, the key, the value and the bias."""
        grad = widened(grad)
        if self.is_plain:
            known = grad.contiguous(), self.q, self.k, self.v, widened(output), log_sums
            (of_q, of_k, of_v), of_scores = _CPU_BACKWARD(*known, **self.options), None
        else:
            weights = self._scores().sub_(log_sums[..., None]).exp_()
            of_scores = self._dropped(grad @ self.v.mT) - (grad * output).sum(-1, keepdim=True)
            of_scores *= weights
            of_q, of_k = of_scores @ self.k * self.factor, of_scores.mT @ self.q * self.factor
            of_v = self._dropped(weights).mT @ grad
        grads = of_q, self._summed_by_group(of_k), self._summed_by_group(of_v), of_scores
        return map_tensors(lambda each: each.to(self.query.dtype), grads)

    def _summed_by_group(self, grad: Tensor) -> Tensor:
        return grad if self.group == 1 else grad.unflatten(1, (-1, self.group)).sum(2)


def _seed_and_offset(generator: Generator) -> tuple[Tensor, Tensor]:
    return torch.tensor(generator.initial_seed(), device="cpu"), torch.tensor(0, device="cpu")


def _flash_diagonal(query: Tensor, key: Tensor, is_causal: bool) -> int | None:
    return key.size(2) - query.size(2) if is_causal else None


# fmt: off
def _flash(
    query: Tensor, key: Tensor, value: Tensor, dropout: float = 0.0, is_causal: bool = False,
    debug_mask: bool = False, *, scale: float | None = None, generator: Generator,
) -> Any:
    if debug_mask:
        raise RuntimeError("SIMCUDA_COMPUTE cannot compute flash attention's debug mask")
    seed, offset = _seed_and_offset(generator)
    diagonal = _flash_diagonal(query, key, is_causal)
    results = _Attention(query, key, value, None, dropout, diagonal, scale, int(seed)).forward()
    return *results, None, None, query.size(2), key.size(2), seed, offset, query.new_empty(0)


def _flash_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sums: Tensor,
    _query_starts: None, _key_starts: None, _queries: int, _keys: int, dropout: float,
    is_causal: bool, seed: Tensor, _offset: Tensor, *, scale: float | None = None,
) -> Any:
    diagonal = _flash_diagonal(query, key, is_causal)
    attention = _Attention(query, key, value, None, dropout, diagonal, scale, int(seed))
    return attention.backward(grad, output, log_sums)[:3]


def _efficient(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, _keep_log_sums: bool,
    dropout: float = 0.0, is_causal: bool = False, *, scale: float | None = None,
    generator: Generator,
) -> Any:
    seed, offset = _seed_and_offset(generator)
    diagonal = 0 if is_causal else None
    attention = _Attention(query, key, value, bias, dropout, diagonal, scale, int(seed))
    return *attention.forward(), seed, offset


def _efficient_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, output: Tensor,
    log_sums: Tensor, seed: Tensor, _offset: Tensor, dropout: float, wanted: list[bool],
    is_causal: bool = False, *, scale: float | None = None,
) -> Any:
    diagonal = 0 if is_causal else None
    attention = _Attention(query, key, value, bias, dropout, diagonal, scale, int(seed))
    grads = attention.backward(grad, output, log_sums)
    return tuple(each if want else None for each, want in zip(grads, wanted, strict=True))
# fmt: on


KERNELS = {
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
}
