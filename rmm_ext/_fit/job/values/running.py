"""Runs one op: its CUDA kernel for the memory, and then its CPU kernel or a rule for the values."""

import functools
import re
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rmm_ext._fit.job.values import cudnn, guessing, host_weights, reading
from rmm_ext._fit.job.values.store import Value, is_constant, is_float, is_small, store
from rmm_ext._fit.messages import FINITE
from rmm_ext._simulator import inspection
from rmm_ext._simulator.computing.kernels import kernel_for
from rmm_ext._simulator.operators import (
    Arguments,
    Keywords,
    Operator,
    as_a_kernel,
    map_tensors,
    tensors_in,
)

# Never computed: they are what makes a model slow, and their inputs are weights that mean nothing.
_PRODUCTS = re.compile(r"mm(_|$)|mv_?$|dot$|conv|attention|_thnn_fused|cdist")
# These write `self` without reading it.
_FILLS = {"fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_", "exponential_"}
_FILLS |= {"_foreach_zero_", "_foreach_copy_"}
# Given constants, these give a constant, as pointwise ops do.
_KEEP_CONSTANTS = {"fill_", "zero_", "all", "any", "max", "min", "amax", "amin", "mean"}
# What a library says when it cannot start on the simulator, or the simulator lacks a call.
_UNSUPPORTED = re.compile(
    r"cufft|cusolver|cusparse|cudnn|cublas|cutlass|CUDA (driver )?error", re.I
)
_NOTABLE_BYTES = 1 << 16


class _Thread(threading.local):
    in_operator = False
    is_copying = False


@functools.cache
def _is_computable(operator: Operator) -> bool:
    return not _PRODUCTS.search(operator.family)


class Runner:
    def __init__(self, after_op: Callable[[Tensor], None]) -> None:
        self._after_op = after_op
        self._thread = _Thread()
        self._generator = torch.Generator().manual_seed(0)
        self._copies_to_host = inspection.counter("copies_to_host")
        self._copies_seen = self._copies_to_host.value
        self._copying = 0
        cudnn.install()

    def run(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        thread = self._thread
        if thread.in_operator:
            return self._run_part(operator, args, kwargs)
        self._check_reads("what a kernel outside PyTorch's own ops computed")
        store.enter_op()
        thread.in_operator = True
        try:
            with as_a_kernel():
                result = self._run_whole(operator, args, kwargs)
                self._check_reads(f"the result of aten::{operator.name}")
                outputs = tensors_in(result) or operator.written(args, kwargs)
                if large := [t for t in outputs if t.is_cuda and t.nbytes >= _NOTABLE_BYTES]:
                    self._after_op(large[0])
        except RuntimeError as error:
            # Stop here, since the job might catch the error and go on with less.
            first_line = str(error).partition("\n")[0]
            if _UNSUPPORTED.search(first_line) and not isinstance(error, torch.OutOfMemoryError):
                reading.cannot_size(f"aten::{operator.name} ({first_line:.200})")
            raise
        finally:
            thread.in_operator = False
            store.leave_op()
        return result

    def _check_reads(self, what: str) -> None:
        """C++ code that copies a result to the host by itself has read bytes that mean nothing."""
        if self._copies_to_host.value != self._copies_seen and not self._copying:
            reading.cannot_size(what)

    def _run_part(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        """An op that a kernel calls. The kernel's own launches are unseen, so no value is kept."""
        if operator.family == "_local_scalar_dense":  # a check of the arguments, or a fill's value
            value = store.read(args[0]) or guessing.constant(args[0], 0, "")
            return value.tensor.item()
        if operator.family == "copy_":
            return self._copy(operator, args, kwargs)
        if reader := reading.READERS.get(operator.family):
            return reader(operator, *args, **kwargs)
        if stand_in := cudnn.STAND_INS.get(operator.name):
            return stand_in(operator, *args, **kwargs)
        return operator.run_natively(args, kwargs)

    def _copy(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        target, source = args[:2]
        if target.is_cuda or not isinstance(source, Tensor) or self._thread.is_copying:
            return operator.run_natively(args, kwargs)
        self._copying += 1
        self._thread.is_copying = True
        try:
            # Into the target's own type and shape, the kernel would convert on the host.
            operator.run_natively((torch.empty_like(source, device="cpu"), *args[1:]), kwargs)
        finally:
            self._copies_seen = self._copies_to_host.value
            self._copying -= 1
            self._thread.is_copying = False
        reading.copy_to_host(target, source)
        return target

    def _run_whole(self, operator: Operator, args: Arguments, kwargs: Keywords) -> Any:
        if reader := reading.READERS.get(operator.family):
            return reader(operator, *args, **kwargs)
        result = self._run_part(operator, args, kwargs)
        written = operator.written(args, kwargs)
        outputs = list({id(t): t for t in (*written, *tensors_in(result))}.values())
        if not any(tensor.is_cuda and tensor.numel() for tensor in outputs):
            return result
        if torch._C._cuda_isCurrentStreamCapturing():  # it runs later, on other values
            values = None
        elif operator.family == "copy_":
            values = _copied(*args[:2])
        else:
            values = self._compute(operator, args, kwargs, outputs)
        if values is not None:
            for tensor, value in zip(outputs, values, strict=True):
                store.write(tensor, value)
            return result
        for tensor in written:
            store.forget(tensor)
        _guess(operator, args, kwargs, outputs)
        return result

    def _compute(
        self, operator: Operator, args: Arguments, kwargs: Keywords, outputs: list[Tensor]
    ) -> list[Value] | None:
        """The outputs' values, or None if the op is not one to compute."""
        if not _is_computable(operator) or operator.family.startswith("_amp_foreach"):
            return None
        targets = tensors_in([kwargs.get(name) for name in operator.out_names])
        targets += tensors_in(args[0]) if operator.family in _FILLS else []
        inputs = tensors_in(args[operator.family in _FILLS :])
        inputs += tensors_in([v for name, v in kwargs.items() if name not in operator.out_names])
        if (known := _known(inputs)) is None:
            return None
        guess = next((value.guess for value in known.values() if value.guess), "")
        hosts = {key: value.tensor for key, value in known.items()}
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        is_pointwise = torch.Tag.pointwise in operator.tags or operator.family in _KEEP_CONSTANTS
        if not is_random and is_pointwise and all(map(is_constant, hosts.values())):
            hosts = {
                key: host.as_strided([1] * host.dim(), host.stride()) for key, host in hosts.items()
            }
            shapes = {id(tensor): [1] * tensor.dim() for tensor in targets}
        elif all(map(is_small, inputs)) and all(map(store.has_room_for, outputs)):
            shapes = {id(tensor): list(tensor.shape) for tensor in targets}
        elif operator.family == "sum" and is_constant(host := hosts[id(args[0])]):
            total = host.as_strided((), ()).item() * (host.numel() // outputs[0].numel())
            return [guessing.constant(outputs[0], total, guess)]
        else:
            return None
        for tensor in operator.written(args, kwargs):
            if id(tensor) in hosts:
                hosts[id(tensor)] = hosts[id(tensor)].clone()
            else:
                hosts[id(tensor)] = torch.empty(
                    shapes[id(tensor)], dtype=tensor.dtype, device="cpu"
                )
        try:
            results = self._on_host(operator, args, kwargs, hosts, is_random=is_random)
            pairs = zip(outputs, results, strict=True)
            return [
                Value(_healthy(host, guess).expand(tensor.shape), guess) for tensor, host in pairs
            ]
        except (RuntimeError, IndexError, ValueError, TypeError):  # no CPU kernel, or a bad guess
            return None

    def _on_host(
        self,
        operator: Operator,
        args: Arguments,
        kwargs: Keywords,
        hosts: dict[int, Tensor],
        *,
        is_random: bool,
    ) -> list[Tensor]:
        if (kernel := kernel_for(operator)) is None:
            return []
        args = map_tensors(lambda tensor: hosts[id(tensor)], args)
        kwargs = {name: map_tensors(lambda t: hosts[id(t)], v) for name, v in kwargs.items()}
        kwargs.pop("generator", None)
        if "device" in operator.positions:
            kwargs["device"] = torch.device("cpu")
        args = operator.with_numbers_as_tensors(args, unless_taken=True)
        result = kernel(args, kwargs, self._generator if is_random else None)
        outputs = (*operator.written(args, kwargs), *tensors_in(result))
        return list({id(tensor): tensor for tensor in outputs}.values())


def _known(inputs: list[Tensor]) -> dict[int, Value] | None:
    """The value of each input, by its id. Single numbers, such as a loss, are guessed for this."""
    known, missing = {}, []
    for tensor in inputs:
        if value := store.read(tensor):
            known[id(tensor)] = value
        elif tensor.numel() == 1 and is_float(tensor):
            missing.append(tensor)
        else:
            return None
    for tensor in missing:
        if id(tensor) not in known:
            known[id(tensor)] = guessing.anything(tensor)
            store.write(tensor, known[id(tensor)])
    return known


def _healthy(host: Tensor, guess: str) -> Tensor:
    """Arithmetic on guesses must not make a NaN."""
    return host.where(host == host, 1) if guess and host.is_floating_point() else host


def _copied(target: Tensor, source: Any) -> list[Value] | None:
    if not isinstance(source, Tensor):
        return [guessing.constant(target, source, "")]
    if host_weights.is_hollow(source):
        return None
    value = store.read(source)
    if value is None and source.dtype == torch.bool and target.dtype != torch.bool:
        value = guessing.anything(source)
    if value is None and source.numel() == 1 and is_float(source):
        value = (_known([source]) or {}).get(id(source))
    return value and [value]


def _guess(operator: Operator, args: Arguments, kwargs: Keywords, outputs: list[Tensor]) -> None:
    if operator.family == "_amp_foreach_non_finite_check_and_unscale_":
        store.write(args[1], guessing.constant(args[1], 0, FINITE))
    elif operator.family == "nll_loss_forward" and outputs[0].numel() == 1:
        store.write(outputs[0], guessing.untrained_loss(outputs[0], args[0].shape[-1]))
    elif operator.family in guessing.RULES and outputs[-1].numel():
        call = guessing.Call(operator, args, kwargs, outputs[-1])
        if value := guessing.RULES[operator.family](call):
            store.write(outputs[-1], value)
