"""What `run` does inside a process that is about to import its first GPU library.

The driver is not touched until the process allocates: after cuInit, forked children could no longer
use CUDA. Importing this must import none of the libraries that `site/` waits for.
"""

import functools
import sys
from importlib import import_module
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from rmm_ext._cli import settings
from rmm_ext._cli.watching import Watcher
from rmm_ext._compat.importing import import_after
from rmm_ext._setup.libraries import share_pool

# Counting the GPUs would take cuInit, so each one that there could be gets a resource.
_MOST_DEVICES = 64


def activate() -> None:
    keywords, watcher = settings.pool_keywords(), Watcher()
    if settings.pool() == "torch":
        register_post_import_hook(watcher.watch_torch, "torch")
        return
    program = _Program(keywords, watcher)
    import_after("rmm", "rmm_ext._native._resource", program.prepare_rmm)
    import_after("torch", "rmm_ext.allocators.torch", program.swap_torch_allocator)
    share_pool()


class _Program:
    def __init__(self, keywords: dict[str, Any], watcher: Watcher) -> None:
        self.keywords = keywords
        self._watcher = watcher

    def prepare_rmm(self, resources: ModuleType) -> None:
        import rmm

        from rmm_ext._compat import rmm_callbacks
        from rmm_ext._setup import replacement

        rmm_callbacks.install()
        for device in range(_MOST_DEVICES):
            build = functools.partial(self._build_resource, device)
            resources.set_resource(device, resources.DeferredResource(build, device))
        replacement.watch()
        rmm.register_reinitialize_hook(self._before_reinitialize)
        self._watcher.watch_pools()

    def swap_torch_allocator(self, allocators: ModuleType) -> None:
        """This cannot wait for torch.cuda to start: C++ code, such as NCCL's barrier, starts
        torch's own allocator without telling Python."""
        import torch

        if torch.version.cuda is None or not _has_driver():
            return  # nothing can be allocated, so do not compile the adaptor
        import_module("rmm_ext._native._resource")  # which puts the pools in place
        with self._watcher.clock_stopped():  # leave the compiling of the adaptor out of wall time
            torch.cuda.memory.change_current_allocator(allocators.rmm_torch_allocator)

    def _build_resource(self, device: int) -> Any:
        from rmm_ext._base.options import parse_options
        from rmm_ext._setup.reinitialize import build_resources, installed

        # A report tells kinds and steps from stacks, so a recording takes every block's.
        defaults: dict[str, Any] = {"stacks": "all"} if settings.text("record") else {}
        installed[device] = parse_options(**defaults | self.keywords)  # for a later setup() too
        self._watcher.observe()
        return build_resources(installed[device], [device], run_hooks=False)[device]

    def _before_reinitialize(self) -> None:
        self._watcher.observe()
        if self.keywords:
            print(
                "rmm_ext: the program sets up its own pool, to which the pool options of "
                "`rmm-ext run` do not apply.",
                file=sys.stderr,
            )


def _has_driver() -> bool:
    import ctypes

    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True
