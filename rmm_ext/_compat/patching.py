"""Replaces another library's functions, where that library still has them."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Calls of `owner.name(...)` become `wrapper(original, ...)`. A missing name is left alone."""
    original = getattr(owner, name, None)
    if original is None:
        return

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    if isinstance(owner, ModuleType):  # where pickle looks it up, as when it is sent to a worker
        wrapped.__module__, wrapped.__qualname__ = owner.__name__, name
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod | classmethod)
    setattr(owner, name, staticmethod(wrapped) if is_static else wrapped)
