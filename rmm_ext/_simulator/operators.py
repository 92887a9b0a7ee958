"""What the simulator needs to know of a PyTorch operator and its arguments."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

_CUDA = DispatchKeySet(DispatchKey.CUDA)
_BACKEND_SELECT = DispatchKeySet(DispatchKey.BackendSelect)
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list):
        return [map_tensors(function, item) for item in value]
    if isinstance(value, tuple):
        return tuple([map_tensors(function, item) for item in value])
    return value


_ABOVE_KERNELS = torch._C._dispatch_keyset_full_after(DispatchKey.PythonDispatcher) - (
    torch._C._dispatch_keyset_full_after(DispatchKey.ZeroTensor)
)


@contextlib.contextmanager
def as_a_kernel() -> Iterator[None]:
    """Hides what is done inside from autograd, autocast and the program's modes."""
    with torch._C._ForceDispatchKeyGuard(_BACKEND_SELECT, _ABOVE_KERNELS):  # noqa: SIM117
        with torch._C.DisableTorchFunction():
            yield


@contextlib.contextmanager
def overriding() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield


class Operator:
    """One overload, with the kernel that CUDA tensors reached before it was intercepted."""

    def __init__(self, qualified_name: str, key: str = "CUDA") -> None:
        self.namespace, _, self.name = qualified_name.partition("::")
        self.family, _, overload = self.name.partition(".")
        packet = getattr(getattr(torch.ops, self.namespace), self.family)
        self.overload: OpOverload = getattr(packet, overload or "default")
        self.parameters = self.overload._schema.arguments
        self.positions = {parameter.name: i for i, parameter in enumerate(self.parameters)}
        self.tags = frozenset(self.overload.tags)
        self.is_collective = self.namespace == "c10d"
        self._keys = DispatchKeySet(getattr(DispatchKey, key))
        self._kernel = torch.library.get_kernel(qualified_name, key)
        self.out_names = [parameter.name for parameter in self.parameters if parameter.is_out]
        self._written = [(i, p.name) for i, p in enumerate(self.parameters) if p.is_write]
        self._takes_numbers = torch._C._should_allow_numbers_as_tensors(self.family)
        self._tensor_positions = [
            position
            for position, parameter in enumerate(self.parameters)
            if str(parameter.type) in ("Tensor", "Optional[Tensor]")
        ]

    def run_natively(self, args: Arguments, kwargs: Keywords) -> Any:
        # call_boxed keeps the GIL, which gloo's threads ask for while they hold gloo's lock. So
        # collectives are intercepted one key earlier, and their own kernels stay within reach.
        if self.is_collective:
            return self.overload.redispatch(_CUDA, *args, **kwargs)
        if self.name in ("pow.Scalar", "pow.Scalar_out"):
            # Its kernel wraps the base in a CUDA tensor of a kind that cannot pass through Python.
            base, exponent = args
            with as_a_kernel():
                dtype = torch.result_type(base, exponent)
                return torch.pow(exponent.new_full((), base, dtype=dtype), exponent, **kwargs)
        return self._kernel.call_boxed(self._keys, *self.with_numbers_as_tensors(args), **kwargs)

    def written(self, args: Arguments, kwargs: Keywords) -> list[torch.Tensor]:
        return tensors_in(
            [args[i] if i < len(args) else kwargs.get(name) for i, name in self._written]
        )

    def with_numbers_as_tensors(self, args: Arguments, *, unless_taken: bool = False) -> Arguments:
        """The 2 of `x * 2` is a tensor to the dispatcher, but reaches Python as a number.

        A few overloads take the number back, which keeps all of its digits.
        """
        if unless_taken and self._takes_numbers:
            return args
        for position in self._tensor_positions:
            if position < len(args) and type(number := args[position]) in _NUMBERS:
                with as_a_kernel():
                    tensor = torch.scalar_tensor(number, dtype=_NUMBERS[type(number)])
                    tensor = tensor.to(torch.result_type(tensors_in(args)[0], number))
                args = (*args[:position], tensor, *args[position + 1 :])
        return args
