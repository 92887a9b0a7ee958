"""Takes the place of PyTorch's CUDA kernels in its dispatcher.

Unlike a dispatch mode, that holds for every thread and for calls from C++, and what lies above
the kernels (autograd, autocast, tensor subclasses, the program's own modes) sees no difference.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet
from torch._C._dynamo import eval_frame

from .operators import Arguments, Keywords, Operator, as_a_kernel, overriding

Run = Callable[[Operator, Arguments, Keywords], Any]

# These have CUDA kernels, but only allocate, make views or answer questions.
NO_WORK = {
    "aten::_efficientzerotensor",
    "aten::_fused_sdp_choice",
    "aten::_nested_view_from_buffer",
    "aten::_reshape_alias",
    "aten::_use_cudnn_ctc_loss",
    "aten::_use_miopen_ctc_loss",
    "aten::as_strided",
    "aten::empty",
    "aten::empty_strided",
    "aten::is_set_to",
    "aten::record_stream",
    "aten::resize_",
    "aten::set_",
    "aten::unfold",
    "aten::view",
    "aten::view_as_complex",
    "aten::view_as_real",
}
# These have one kernel for all devices, which does more than call other operators.
SHARED_KERNELS = [
    "aten::convolution",
    "aten::convolution_backward",
    "aten::copy_",
    "aten::mode.values",
]


class _Thread(threading.local):
    in_operator = False


class Interceptor:
    """Hands each op whose name has the prefix to `run`.

    With `declare`, it then declares the op to the clock and the race detector.
    """

    def __init__(self, run: Run, *, declare: bool = False, prefix: str = "") -> None:
        self._run, self._prefix = run, prefix
        self._declare = None
        self._thread = _Thread()
        self._seen: set[str] = set()
        self._libraries: dict[str, Any] = {}  # a kernel lasts as long as its library
        if declare:
            from . import declaring

            self._begin, self._declare = declaring.begin, declaring.declare

    def start(self) -> None:
        # torch.compile would otherwise trace the kernels that it meets between its graphs.
        skip = eval_frame._FrameAction.SKIP
        strategy = eval_frame._FrameExecStrategy(skip, skip)
        eval_frame.set_code_exec_strategy(self.__torch_dispatch__.__code__, strategy)
        self._intercept_new_operators()
        ops: Any = torch.ops
        load_library = ops.load_library

        @functools.wraps(load_library)
        def load_and_intercept(path: str) -> None:
            load_library(path)
            self._intercept_new_operators()

        ops.load_library = load_and_intercept

    def _intercept_new_operators(self) -> None:
        names = {*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *SHARED_KERNELS}
        with overriding():
            for name in names - self._seen:
                is_wanted = name.startswith(self._prefix) and name.partition(".")[0] not in NO_WORK
                if is_wanted and torch._C._dispatch_has_kernel(name):
                    self._intercept(name)
        self._seen |= names

    def _intercept(self, name: str) -> None:
        try:
            operator = Operator(name)
        except AttributeError:  # a kernel whose operator is yet to be defined
            return
        if operator.namespace not in self._libraries:
            library = torch._C._dispatch_library("IMPL", operator.namespace, "")
            self._libraries[operator.namespace] = library
        library = self._libraries[operator.namespace]
        if operator.is_collective:
            kernel = functools.partial(self._call_collective, operator)
            library.impl(operator.name, "BackendSelect", kernel, True)
        else:
            library.impl(
                operator.name, "CUDA", functools.partial(self.__torch_dispatch__, operator), False
            )

    def _call_collective(
        self, operator: Operator, keys: DispatchKeySet, /, *args: Any, **kwargs: Any
    ) -> Any:
        if keys.has(DispatchKey.CUDA):
            return self.__torch_dispatch__(operator, *args, **kwargs)
        return operator.overload.redispatch(keys.remove(DispatchKey.BackendSelect), *args, **kwargs)

    # By this name, a profiler knows that the frames inside carry out an operator.
    def __torch_dispatch__(self, operator: Operator, /, *args: Any, **kwargs: Any) -> Any:
        thread = self._thread
        if not self._declare or thread.in_operator:  # an op's parts are not declared again
            return self._run(operator, args, kwargs)
        self._begin()
        thread.in_operator = True
        try:
            result = self._run(operator, args, kwargs)
            with as_a_kernel():
                self._declare(operator.overload, args, kwargs, result)
        finally:
            thread.in_operator = False
        return result
