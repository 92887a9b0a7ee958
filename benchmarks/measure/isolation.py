"""Runs each measurement in a process of its own, without importing torch each time.

An allocator is chosen once for a process's life. So a server imports torch, never touches CUDA,
and forks for each call.
"""

import contextlib
import functools
import importlib
import multiprocessing
import os
import threading
import traceback
from multiprocessing.connection import Connection
from typing import Any

from benchmarks.allocators import Allocator
from benchmarks.measure import native


class MeasurementError(RuntimeError):
    """A measurement raised or crashed."""


def _ran_out(error: BaseException) -> bool:
    # torch's own error is no MemoryError, and RMM's arrives through torch as a RuntimeError.
    text = str(error)
    return isinstance(error, MemoryError) or "CUDA out of memory" in text or "bad_alloc" in text


def _call_in_fork(function: Any, arguments: tuple[Any, ...]) -> tuple[str, Any]:
    receiver, sender = multiprocessing.Pipe(duplex=False)
    if not (child := os.fork()):
        try:
            sender.send(("returned", function(*arguments)))
        except BaseException as error:
            outcome_of_error = "out of memory" if _ran_out(error) else "failed"
            sender.send((outcome_of_error, traceback.format_exc()))
        finally:
            os._exit(0)
    sender.close()
    outcome: tuple[str, Any] | None = None
    with receiver, contextlib.suppress(EOFError):
        outcome = receiver.recv()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return outcome or ("failed", f"the process ended with status {status}")


@functools.cache
def _preload() -> None:
    """What each fork would otherwise load, which takes longer than most replays."""
    for module in ("torch", "rmm_ext.allocators.torch", "rmm_ext._setup.reinitialize"):
        importlib.import_module(module)
    native.library()


def _serve(connection: Connection, torch_settings: str) -> None:
    os.environ.pop("PYTORCH_ALLOC_CONF", None)
    os.environ.update(
        PYTORCH_CUDA_ALLOC_CONF=torch_settings,
        PYTORCH_NVML_BASED_CUDA_CHECK="1",  # so that no import initialises CUDA
        RMM_EXT_REQUIRE_ADAPTOR="1",
        TORCH_CPP_LOG_LEVEL="ERROR",  # torch logs each time that it is short of memory
    )
    with contextlib.suppress(EOFError, KeyboardInterrupt):
        while True:
            name, arguments = connection.recv()
            module, _, function = name.rpartition(".")
            try:
                _preload()
                loaded = getattr(importlib.import_module(f"benchmarks.{module}"), function)
            except Exception:
                connection.send(("failed", traceback.format_exc()))
            else:
                connection.send(_call_in_fork(loaded, arguments))


class Servers(contextlib.ExitStack):
    """One server for each value of torch's settings, which it reads at import, and each thread."""

    def __init__(self) -> None:
        super().__init__()
        self._running = self.enter_context(contextlib.ExitStack())  # closed after all else
        self._connections: dict[tuple[str, bool, int], Connection] = {}

    def call(self, allocator: Allocator, name: str, *arguments: Any) -> Any:
        """`benchmarks.<name>(allocator, *arguments)`, for a name like "pausing.peer"."""
        # Forks are slower once the model libraries are loaded, so those get their own server.
        key = (
            allocator.torch_settings,
            name.startswith(("measure.recording.", "measure.steps.")),
            threading.get_ident(),
        )
        if key not in self._connections:
            self._connections[key] = self._start(allocator.torch_settings)
        self._connections[key].send((name, (allocator, *arguments)))
        outcome, value = self._connections[key].recv()
        if outcome == "out of memory":
            raise MemoryError(f"{name} under {allocator.name}: {value}")
        if outcome == "failed":
            raise MeasurementError(f"{name} under {allocator.name} failed:\n{value}")
        return value

    def attempt(self, allocator: Allocator, name: str, *arguments: Any) -> Any:
        """The same, but None if the GPU runs out of memory."""
        try:
            return self.call(allocator, name, *arguments)
        except MemoryError:
            return None

    def _start(self, torch_settings: str) -> Connection:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        server = context.Process(target=_serve, args=(theirs, torch_settings))
        server.start()
        theirs.close()
        self._running.callback(server.join)
        return self._running.enter_context(ours)
