"""Computes one op: at once, or each time that the graph which captures it is launched."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ..operators import Arguments, Keywords, Operator, as_a_kernel, map_tensors, tensors_in
from . import library, memory, randomness
from .kernels import Kernel

ToHost = Callable[[torch.Tensor], torch.Tensor]


def compute(
    operator: Operator, kernel: Kernel, args: Arguments, kwargs: Keywords, device: int
) -> Any:
    call = _Call(operator, kernel, args, kwargs, device)
    if not torch._C._cuda_isCurrentStreamCapturing():
        library.enqueue(device)
        return call.run(memory.alias, call.source and randomness.draw(call.source))
    result = call.rehearse()
    replay = call.for_replay(result)
    library.record(library.enqueue(device), replay)
    return result


class _Call:
    def __init__(
        self, operator: Operator, kernel: Kernel, args: Arguments, kwargs: Keywords, device: int
    ) -> None:
        self.operator, self.device, self.kernel = operator, device, kernel
        self.args, self.kwargs = operator.with_numbers_as_tensors(args, unless_taken=True), kwargs
        self.source: torch.Generator | None = None
        if "device" in operator.positions:
            self.kwargs = kwargs | {"device": memory.CPU}
        if torch.Tag.nondeterministic_seeded in operator.tags and not self.kernel.is_backward:
            self._take_generator()

    def _take_generator(self) -> None:
        position = self.operator.positions.get("generator", len(self.args))
        self.kwargs = dict(self.kwargs)
        generator = self.kwargs.pop("generator", None)
        if position < len(self.args):  # what follows it must now go by name
            generator, *later = self.args[position:]
            names = [parameter.name for parameter in self.operator.parameters[position + 1 :]]
            self.args = self.args[:position]
            self.kwargs |= zip(names, later, strict=False)
        self.source = randomness.source(generator, self.device)

    def run(self, to_host: ToHost, generator: torch.Generator | None) -> Any:
        """Runs the kernel on what `to_host` gives, and allocates for its results."""
        written = self.operator.written(self.args, self.kwargs)
        try:
            return self._run(to_host, generator, written, [t for t in written if not t.numel()])
        except RuntimeError as error:
            outs = tensors_in([self.kwargs[name] for name in self.operator.out_names])
            if not outs or "not resizable" not in str(error):
                raise
        return self._run(to_host, generator, written, outs)

    def _run(
        self,
        to_host: ToHost,
        generator: torch.Generator | None,
        written: list[torch.Tensor],
        growing: list[torch.Tensor],
    ) -> Any:
        # An alias cannot grow, so a tensor that may have to is written elsewhere first.
        hosts = {id(t): torch.empty(t.shape, dtype=t.dtype, device=memory.CPU) for t in growing}
        originals = {id(hosts[id(tensor)]): tensor for tensor in growing}

        def on_host(tensor: torch.Tensor) -> torch.Tensor:
            if (host := hosts.get(id(tensor))) is None:
                host = hosts[id(tensor)] = to_host(tensor) if tensor.is_cuda else tensor
                originals[id(host)] = tensor
            return host

        def on_device(host: torch.Tensor) -> torch.Tensor:
            original = originals.get(id(host))
            return memory.to_device(host, self.device) if original is None else original

        result = self.kernel(*self._arguments(on_host), generator)
        for tensor in written:
            host = hosts[id(tensor)]
            if host.shape != tensor.shape or any(tensor is other for other in growing):
                values = host.clone()
                tensor.resize_(values.shape).as_strided_(values.shape, values.stride())
                to_host(tensor).copy_(values)
        return map_tensors(on_device, result)

    def _arguments(self, on_host: ToHost) -> tuple[Arguments, Keywords]:
        kwargs = {name: map_tensors(on_host, value) for name, value in self.kwargs.items()}
        return map_tensors(on_host, self.args), kwargs

    def rehearse(self) -> Any:
        """Finds the results' shapes, without reading or changing the arguments."""
        generator = self.source and torch.Generator()
        try:
            return self.run(functools.partial(memory.filled_like, value=0), generator)
        except RuntimeError as error:  # zeros are valid indices, but no divisors or probabilities
            if isinstance(error, torch.OutOfMemoryError):
                raise
        return self.run(functools.partial(memory.filled_like, value=1), generator)

    def for_replay(self, result: Any) -> Callable[[], None]:
        """As a graph does, it keeps addresses and the host's values, and no CUDA tensor."""
        args, kwargs = self._arguments(lambda t: memory.alias(t) if t.is_cuda else t.clone())
        targets = [memory.alias(tensor) for tensor in tensors_in(result)]
        kernel, source, name = self.kernel, self.source, self.operator.name

        def replay() -> None:
            with as_a_kernel():
                values = tensors_in(kernel(args, kwargs, source and randomness.draw(source)))
                for target, value in zip(targets, values, strict=True):
                    if target.shape != value.shape:
                        raise RuntimeError(f"the shape of {name}'s result changed since capture")
                    if target.data_ptr() != value.data_ptr():
                        target.copy_(value)

        return replay
