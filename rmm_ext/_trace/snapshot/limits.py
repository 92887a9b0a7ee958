"""Reads an untrusted file in a child process, whose time and memory can be limited."""

import contextlib
import multiprocessing
import resource
import signal
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import TypeVar

import psutil

_T = TypeVar("_T")


class LimitExceeded(Exception):
    """The work did not finish. The message says why, and follows "it"."""


def in_child(work: Callable[[], _T]) -> _T:
    """Returns or raises what `work` does, or raises `LimitExceeded`."""
    forking = multiprocessing.get_context("fork")
    receiver, sender = forking.Pipe(duplex=False)
    child = forking.Process(target=_serve, args=(work, receiver, sender))
    with receiver:
        with sender:
            child.start()
        try:
            outcome: _T | Exception = receiver.recv()
        except (EOFError, OSError):
            child.join()
            raise LimitExceeded(_cause_of_death(child.exitcode)) from None
        finally:
            child.kill()
            child.join()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


@contextlib.contextmanager
def resource_limits(*, cpu_seconds: float, memory_bytes: int) -> Iterator[None]:
    """Only for use `in_child`: running out of time ends the process."""
    soft, hard = resource.getrlimit(resource.RLIMIT_AS)
    limit = psutil.Process().memory_info().vms + memory_bytes
    if soft == resource.RLIM_INFINITY or limit < soft:
        resource.setrlimit(resource.RLIMIT_AS, (limit, hard))
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, (soft, hard))


def _serve(work: Callable[[], object], receiver: Connection, sender: Connection) -> None:
    receiver.close()  # or a parent that was killed would leave this waiting to send
    for ending in (signal.SIGINT, signal.SIGPIPE, signal.SIGPROF):
        signal.signal(ending, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    try:
        outcome = work()
    except MemoryError:
        outcome = LimitExceeded("took more memory than its size allows, or than is free")
    except Exception as error:
        outcome = error
    sender.send(outcome)


def _cause_of_death(status: int | None) -> str:
    if status == -signal.SIGPROF:
        return "took more time than its size allows"
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"crashed with status {status}"
