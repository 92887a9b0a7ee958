"""The rules for values that were not computed. Each leads a job along a healthy job's path.

Where a rule decides a size, it takes the largest. docs/fit.md lists the rules.
"""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rmm_ext._fit.job.reporting import place
from rmm_ext._fit.job.values.store import Value, is_float, is_small, store
from rmm_ext._fit.messages import FALLING, FINITE
from rmm_ext._simulator.operators import Arguments, Keywords, Operator

FULL = "an unknown mask is full"
ALL = "all() is true"
NONE_EXTREME = "no value is negative, exactly equal to another or huge"
BALANCED = "top-k is balanced, and no token ends a text"
ONE = "an unknown integer is 1"
DISTINCT = "unknown values all differ"
SAME_RANKS = "every rank has the same values"

_HUGE = 100
_FIRST_INDEX = (
    0.381  # of the choices: special tokens lie at the ends of a vocabulary, or its middle
)
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")

_guessed_at: Counter[str] = Counter()

Rule = Callable[["Call"], Value | None]


class Call:
    """An op that has run, and some of whose inputs are unknown. A rule guesses its last output."""

    def __init__(self, operator: Operator, args: Arguments, kwargs: Keywords, output: Tensor):
        self.family, self.args, self.output = operator.family, args, output
        self._named = dict(zip(operator.positions, args, strict=False)) | kwargs

    def get(self, name: str, default: Any = None) -> Any:
        found = self._named.get(name)
        return default if found is None else found

    def constant(self, number: float, rule: str) -> Value:
        return constant(self.output, number, rule)


def constant(like: Tensor, number: float, rule: str) -> Value:
    return Value(torch.full((), number, dtype=like.dtype, device="cpu").expand(like.shape), rule)


def _falling() -> float:
    """From 0.9 towards 0.5, so that early stopping sees progress and no target is reached."""
    line = place()
    _guessed_at[line] += 1
    return 0.5 + 4 / (9 + _guessed_at[line])


def anything(tensor: Tensor) -> Value:
    """For a tensor of which nothing is known."""
    if is_float(tensor):
        return constant(tensor, _falling(), FALLING)
    return constant(tensor, 1, FULL if tensor.dtype == torch.bool else ONE)


def _not_finite(call: Call) -> Value:
    return call.constant(0, FINITE)


def _comparison(call: Call) -> Value | None:
    """isfinite() and isinf() are made of comparisons with the tensor itself and with infinity."""
    tensor, other = call.args[:2]
    if not is_float(tensor):
        return None
    compare = getattr(float, f"__{call.family}__")
    if other is tensor:
        return call.constant(compare(1.0, 1.0), FINITE)
    if isinstance(other, int | float):
        if not math.isfinite(other) or abs(other) >= torch.finfo(tensor.dtype).max:
            return call.constant(compare(1.0, float(other)), FINITE)
        is_low = call.family in ("lt", "le") and other <= 0
        if is_low or call.family == "eq" or (call.family in ("gt", "ge") and other >= _HUGE):
            store.mark_rare(call.output)
    return None


def _all(call: Call) -> Value | None:
    return call.constant(1, ALL) if call.output.numel() == 1 else None


def _any(call: Call) -> Value | None:
    if call.output.numel() != 1:
        return None
    return call.constant(0, NONE_EXTREME) if store.is_rare(call.args[0]) else call.constant(1, FULL)


def _count(call: Call) -> Value | None:
    source = call.args[0]
    if is_float(source) and call.family == "sum":
        return None
    is_mask = source.dtype == torch.bool or call.family != "sum"
    return call.constant(source.numel() // call.output.numel(), FULL if is_mask else ONE)


def _running_count(call: Call) -> Value | None:
    mask = call.args[0]
    if mask.dtype != torch.bool or not is_small(call.output):
        return None
    return Value(anything(mask).tensor.cumsum(call.get("dim")), FULL)


def _indices(call: Call) -> Value | None:
    """The rows take the choices in turn."""
    source, output = call.args[0], call.output
    if output.dtype != torch.long or not is_small(output) or source is output:
        return None
    is_sampling = call.family in ("topk", "sort", "multinomial")
    dim = call.get("dim", -1 if is_sampling else None)
    if dim is None and call.family in ("max", "min"):  # these give no index
        return None
    choices = source.numel() if dim is None or not source.dim() else source.shape[dim]
    if not is_sampling or not source.dim():
        turns = torch.arange(output.numel(), device="cpu").view(output.shape)
    else:
        shape = output.movedim(dim, -1).shape
        rows = torch.arange(output.numel() // shape[-1], device="cpu")[:, None]
        turns = rows * (shape[-1] % choices or 1) + torch.arange(shape[-1], device="cpu")
        turns = turns.view(shape).movedim(-1, dim)
    return Value((turns + int(_FIRST_INDEX * choices)) % choices, BALANCED)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("isnan", "isinf", "isposinf", "isneginf"), _not_finite),
    **dict.fromkeys(_COMPARISONS, _comparison),
    "all": _all,
    "any": _any,
    "sum": _count,
    "count_nonzero": _count,
    "cumsum": _running_count,
    **dict.fromkeys(("argmax", "argmin", "max", "min", "topk", "sort", "multinomial"), _indices),
}


def untrained_loss(loss: Tensor, classes: int) -> Value:
    """A little under the cross entropy of a model that knows nothing."""
    return constant(loss, _falling() * max(1, math.log(classes)), FALLING)
