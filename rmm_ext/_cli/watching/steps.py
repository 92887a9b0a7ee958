"""Tells a recording when a training step ends, by PyTorch's hook for all optimizers."""

import sys
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

from wrapt import register_post_import_hook


def after_each(callback: Callable[[], None]) -> None:
    stepped: WeakValueDictionary[int, Any] = WeakValueDictionary()  # since the last call, by id

    def hook(optimizer: object, *_: object) -> None:
        if sys.modules["torch"].compiler.is_compiling():  # a compiled step must stay one graph
            return
        # A job may have several optimizers, or one inside another. Count each round of them once.
        if not stepped or id(optimizer) in stepped:
            stepped.clear()
            callback()
        stepped[id(optimizer)] = optimizer

    def install(module: Any) -> None:
        module.register_optimizer_step_post_hook(hook)

    register_post_import_hook(install, "torch.optim.optimizer")
