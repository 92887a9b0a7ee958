"""Reads environment variables. A blank one counts as unset; a malformed one is named."""

import os
import re
import reprlib
import warnings
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")

_BOOLEANS = {"1": True, "true": True, "yes": True, "on": True}
_BOOLEANS |= {"0": False, "false": False, "no": False, "off": False}
_SHORT = reprlib.Repr()
_SHORT.maxstring = 100


def text(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def parsed(name: str, parse: Callable[[str], _T]) -> _T | None:
    if (value := text(name)) is None:
        return None
    try:
        return parse(value)
    except ValueError as error:
        raise malformed(name, str(error)) from None


def number(name: str) -> int | None:
    return parsed(name, whole_number)


def whole_number(value: str) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", value):
        raise ValueError("expected a whole number, 0 or more")
    return int(value)


def malformed(name: str, reason: str) -> ValueError:
    return ValueError(
        f"The environment variable {name}={_SHORT.repr(os.environ.get(name))} cannot be used: "
        f"{reason}. Correct it, or unset it if it is left over from another job."
    )


def read_switch(variable: str) -> bool | None:
    if (value := text(variable)) is None:
        return None
    if value.lower() not in _BOOLEANS:
        raise ValueError(f"{variable}={value!r} is neither on nor off; use 1 or 0.")
    return _BOOLEANS[value.lower()]


def keep_nccl_registration_off() -> None:
    """NCCL caches registered buffers by address, and the pages behind ours can change.

    The adaptor keeps torch from registering tensors; this is for what NCCL does in graphs.
    """
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    for prefix in ("TORCH_", ""):
        name = f"{prefix}NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"
        if (text(name) or "").lower() in ("1", "y", "yes", "t", "true"):
            warnings.warn(
                f"{name} has no effect under rmm_ext, whose pool can move the pages behind a "
                "tensor. Unset it, and register a MemPool that has NCCL's allocator.",
                RuntimeWarning,
                stacklevel=1,
            )
