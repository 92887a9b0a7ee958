"""Makes a message with one of our tensors bring along the code that opens it.

The receiver may never have imported rmm_ext, or have started before the sender did. So on
multiprocessing's own queues and pipes, and for a new process's arguments, such a pickle travels
inside a call of `_receive`. Other messages, and pickles that a program makes itself, are unchanged.

A `Pool` loses a task or a result that cannot be unpickled, and waits for it for ever. So the error
takes that message's place. Tried on Python 3.11, 3.13 and 3.14.
"""

import functools
import io
import operator
import pickle
import pickletools
import re
import sys
from collections.abc import Callable
from copy import copy
from multiprocessing import connection, queues, reduction
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from rmm_ext._compat.patching import wrap
from rmm_ext._compat.pytorch import sending

_MARK = re.compile(re.escape(sending.MARK))  # which searches a buffer without copying it
_POOL = "multiprocessing.pool"
_CARRIERS = (__name__, connection.__name__, queues.__name__)


@functools.cache
def install() -> None:
    for module in (connection, queues):
        if getattr(module, "_ForkingPickler", None) is reduction.ForkingPickler:
            vars(module)["_ForkingPickler"] = _Messages
    wrap(reduction, "dump", _dump_process)


class _Call:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _Messages(reduction.ForkingPickler):
    @classmethod
    def dumps(cls, obj: Any, protocol: int | None = None) -> memoryview:
        data = reduction.ForkingPickler.dumps(obj, protocol)
        if _MARK.search(data):
            return memoryview(pickle.dumps(_Call(_receive, bytes(data)), protocol))
        return data

    @staticmethod
    def loads(data: Any) -> Any:  # type: ignore[override]
        try:
            return reduction.ForkingPickler.loads(data)
        except Exception as error:
            reader = _reader()
            if reader == (_POOL, "worker"):
                return _failing_task(*_job_and_index(data), error)
            if reader == (_POOL, "_handle_results"):
                return *_job_and_index(data), (False, error)
            raise


def _receive(data: bytes) -> Any:
    sending.install()
    return _Messages.loads(data)


def _reader() -> tuple[str, str]:
    """The module and the function that asked for the message."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__") in _CARRIERS:
        frame = frame.f_back
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name


def _job_and_index(data: Any) -> tuple[int, int]:
    """A task and a result both start with these."""
    steps = pickletools.genops(bytes(data))
    numbers = (
        value for opcode, value, _ in steps if "INT" in opcode.name or "LONG1" in opcode.name
    )
    return next(numbers), next(numbers)  # type: ignore[return-value]


def _failing_task(job: int, index: int, error: Exception) -> tuple[Any, ...]:
    return job, index, _raise, (error,), {}


def _raise(error: Exception) -> NoReturn:
    raise error


def _dump_process(original: Callable[..., None], obj: Any, file: Any, protocol: Any = None) -> None:
    if not isinstance(obj, BaseProcess) or not isinstance(file, io.BytesIO):
        return original(obj, file, protocol)
    start = file.tell()
    original(_with_initializer_apart(obj, original), file, protocol)
    if file.getvalue().find(sending.MARK, start) >= 0:
        data = file.getvalue()[start:]
        file.seek(start)
        file.truncate()
        original(_Call(_receive, data), file, protocol)


def _with_initializer_apart(process: Any, dump: Callable[..., None]) -> Any:
    """A `Pool` would go on replacing a worker that cannot unpickle its `initargs`."""
    if getattr(getattr(process, "_target", None), "__module__", None) != _POOL:
        return process
    dump(process._args[2:], file := io.BytesIO())
    channels, rest = process._args[:2], file.getvalue()
    process = copy(process)
    if sending.MARK in rest:
        process._args = _Call(_worker_arguments, *channels, rest)
    else:
        process._args = _Call(operator.add, channels, _Call(pickle.loads, rest))
    return process


def _worker_arguments(tasks: Any, results: Any, rest: bytes) -> tuple[Any, ...]:
    try:
        return tasks, results, *pickle.loads(rest)
    except Exception as error:
        tasks.get = functools.partial(_fail_next_task, tasks.get, error)
        return tasks, results


def _fail_next_task(get: Callable[[], Any], error: Exception) -> Any:
    task = get()
    return task and _failing_task(task[0], task[1], error)
