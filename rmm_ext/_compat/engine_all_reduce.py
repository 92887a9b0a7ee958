"""vLLM's and SGLang's all-reduce shares its input by legacy IPC while a graph is being captured.

That works for what the graph allocates outside regions. An input that is older than the capture, or
in a region, lies on mapped pages, so the all-reduce is given a copy. Written from the source of
vLLM 0.36 and SGLang 1.0, and tried on a stand-in that makes the same calls.
"""

import ctypes
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from wrapt import register_post_import_hook

from rmm_ext._adaptor import core
from rmm_ext._compat.patching import wrap

_CLASSES = {
    "vllm.distributed.device_communicators.custom_all_reduce": "CustomAllreduce",
    "sglang.srt.distributed.device_communicators.custom_all_reduce": "CustomAllreduce",
    "sglang.srt.distributed.device_communicators.custom_all_reduce_v2": "CustomAllReduceV2",
}
_REGION = "copies for all-reduce"


@functools.cache
def install() -> None:
    for module, name in _CLASSES.items():
        register_post_import_hook(functools.partial(_patch, name), module)


def _patch(name: str, module: ModuleType) -> None:
    wrap(getattr(module, name, None), "custom_all_reduce", _with_shareable_input)


def _with_shareable_input(original: Callable[..., Any], self: object, input: torch.Tensor) -> Any:
    if torch.cuda.is_current_stream_capturing() and _is_paged(input):
        from rmm_ext._native._regions import Entrance

        with Entrance(_REGION, legacy_ipc=True):
            input = input.clone()
    return original(self, input)


def _is_paged(tensor: torch.Tensor) -> bool:
    is_paged = core.symbols().rmm_ext_is_paged
    is_paged.restype = ctypes.c_bool
    return bool(is_paged(ctypes.c_void_p(tensor.data_ptr())))
