"""PyTorch's allocator settings, from `PYTORCH_ALLOC_CONF` or given at run time."""

import functools
import os
import re
import warnings

import torch

from rmm_ext._adaptor import choice

# torch's own parts read these, as they do those that start with "pinned_".
_LEFT_TO_TORCH = {"throw_on_cudamalloc_oom"}
_FRACTION, _THRESHOLD = "per_process_memory_fraction", "garbage_collection_threshold"
_EXPANDABLE, _REUSE = "expandable_segments", "graph_capture_record_stream_reuse"
_OBEYED = {_FRACTION, _THRESHOLD, _EXPANDABLE, _REUSE}
_SETTING = re.compile(r"(\w+):(\[[^\]]*\]|[^,]*)")

_in_force: dict[str, str] = {}


def parse(text: str) -> dict[str, str]:
    return dict(_SETTING.findall("".join(text.split())))


def change(given: dict[str, str]) -> None:
    _in_force.update({_THRESHOLD: "0"} | given)  # torch resets that one, too
    if torch.cuda.is_initialized() and choice.serves_torch():
        _apply(given)


def start(latest: dict[str, str]) -> None:
    """As torch initialises CUDA. `latest` is what torch was last given."""
    if not choice.serves_torch():
        return
    text = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", ""))
    at_start = parse(text)
    _in_force.update(at_start | latest | _in_force)
    _apply(_in_force)
    if not _is_on(_EXPANDABLE, default=True) and _EXPANDABLE in at_start:
        warnings.warn(
            "With expandable_segments:False, PyTorch's tensors come from cudaMalloc, as legacy "
            "CUDA IPC needs, and can fragment. Leave that setting out unless you need it.",
            RuntimeWarning,
            stacklevel=1,
        )


def _is_on(key: str, *, default: bool) -> bool:
    return _in_force[key].lower() == "true" if key in _in_force else default


def _apply(given: dict[str, str]) -> None:
    from rmm_ext._native._resource import apply_torch_settings

    for device in range(torch._C._cuda_getDeviceCount()):
        if _FRACTION in given:
            torch._C._cuda_setMemoryFraction(float(given[_FRACTION]), device)
        apply_torch_settings(
            device,
            collection_threshold=float(_in_force.get(_THRESHOLD, 0)),
            expandable_segments=_is_on(_EXPANDABLE, default=True),
            reuse_in_capture=_is_on(_REUSE, default=False),
        )
    for key in given:
        if key not in _OBEYED | _LEFT_TO_TORCH and not key.startswith("pinned_"):
            _warn_of_no_effect(key)


@functools.cache
def _warn_of_no_effect(key: str) -> None:
    warnings.warn(
        f"PyTorch's allocator setting {key} has no effect under rmm_ext, whose pool takes the "
        "place of PyTorch's cache. It can be left out.",
        RuntimeWarning,
        stacklevel=1,
    )
