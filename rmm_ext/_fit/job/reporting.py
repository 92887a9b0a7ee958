"""This process's report: when it is written, and how the process's end is noticed."""

import atexit
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, NoReturn

from rmm_ext._base.sites import Frame, model_frame, site_frame
from rmm_ext._compat.patching import wrap
from rmm_ext._fit.job.launching import launched_rank, ranks_here
from rmm_ext._fit.messages import Plan, Report, State

_OFFLINE_ERRORS = {"LocalEntryNotFoundError", "OfflineModeIsEnabled"}
_MOST_GUESSES = 1000


def _frames(walk: Iterable[tuple[FrameType, int]]) -> list[Frame]:
    return [
        Frame(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in walk
    ]


def place(frames: list[Frame] | None = None) -> str:
    """The user's line in the stack, and the line of a model or framework that it called."""
    frames = frames or _frames(traceback.walk_stack(sys._getframe()))
    site, model = site_frame(frames), model_frame(frames)
    if site is None:
        return "a backward pass"  # autograd's threads have no frames but ours
    return f"{site}, through {model}" if model else str(site)


def _missing_model(error: BaseException | None) -> str | None:
    """The repository that huggingface_hub could not fetch, if that caused the error."""
    for _ in range(20):  # a chain of causes can be a cycle
        if error is None:
            break
        if type(error).__name__ in _OFFLINE_ERRORS:
            for frame, _ in traceback.walk_tb(error.__traceback__):
                name, kind = map(frame.f_locals.get, ("repo_id", "repo_type"))
                if isinstance(name, str) and kind in (None, "model"):
                    return name
        error = error.__cause__ or error.__context__
    return None


class Reporter:
    def __init__(self) -> None:
        self.plan = Plan.from_environment()
        self._restart()
        os.register_at_fork(after_in_child=self._restart)

    def _restart(self) -> None:
        rank, world_size = launched_rank()
        self.report = Report(os.getpid(), rank=rank, world_size=world_size)
        self.report.ranks_here = ranks_here(world_size)
        self.measure: Callable[[bool], None] | None = None
        """Brings the figures up to date; its argument says whether this is the last time."""
        self._lock = threading.RLock()
        self._thread_error = ""

    def begin(self, measure: Callable[[bool], None]) -> None:
        """Call when the process starts to use a GPU."""
        self.measure = measure
        self.report.uses_gpu, self.report.started = True, time.time()
        self.write()

    def write(self) -> None:
        with self._lock:
            if self.report.state == "running":
                self._write(is_last=False)

    def _write(self, *, is_last: bool) -> None:
        if self.measure:
            self.measure(is_last)
        self.report.updated = time.time()
        self.report.started = self.report.started or self.report.updated
        self.report.write(self.plan.folder)

    def guess(self, rule: str) -> None:
        """Notes that the calling line read a value which this rule guessed."""
        guesses = self.report.guesses
        if len(guesses) < _MOST_GUESSES and (text := f"{place()}: {rule}") not in guesses:
            guesses.append(text)

    def uses(self, feature: str) -> None:
        if feature not in self.report.features:
            self.report.features.append(feature)

    def finish(self, state: State, cause: str = "", line: str = "") -> None:
        """Only the first call counts."""
        with self._lock:
            if self.report.state == "running":
                self.report.state, self.report.cause, self.report.line = state, cause, line
                self._write(is_last=True)

    def stop(self, state: State, cause: str = "") -> NoReturn:
        """Waits for the command to end the job. Exiting would run the job's own cleanup."""
        self.finish(state, cause, place())
        for stream in (sys.stdout, sys.stderr):
            if stream and not stream.closed:
                stream.flush()
        while True:
            time.sleep(60)

    def watch_exits(self) -> None:
        atexit.register(self._exit, 0)
        wrap(os, "_exit", self._around_exit)  # as a forked worker ends
        wrap(sys, "exit", self._around_sys_exit)
        wrap(sys, "excepthook", self._around_excepthook)
        wrap(threading, "excepthook", self._around_thread_excepthook)

    def _exit(self, status: object) -> None:
        if not self.measure:
            return
        if status:
            self.finish("failed", f"it exited with status {status}")
        elif self._thread_error:
            self.finish("failed", self._thread_error)
        else:
            self.finish("ended")

    def _around_exit(self, original: Callable[[int], None], status: int) -> None:
        try:
            self._exit(status)
        finally:
            original(status)

    def _around_sys_exit(self, original: Callable[[object], None], status: object = None) -> None:
        # A shell script around the job may drop its status.
        atexit.register(self._exit, status)
        if status and (error := sys.exception()):  # as multiprocessing's workers report a failure
            atexit.register(self._fail, error)
        original(status)

    def _around_excepthook(self, original: Callable[..., None], *arguments: Any) -> None:
        original(*arguments)
        self._fail(arguments[1])

    def _around_thread_excepthook(self, original: Callable[[Any], None], arguments: Any) -> None:
        if arguments.exc_type is not SystemExit:
            self._thread_error = f"a thread raised {_summary(arguments.exc_value)}"
        original(arguments)

    def _fail(self, error: BaseException) -> None:
        cause = _summary(error)
        if model := _missing_model(error):
            cause = (
                f"{model} is not in the Hugging Face cache, and the job has no network. Add "
                f"`--fetch {model}`, which downloads its small files and no weights."
            )
        frames = _frames(traceback.walk_tb(error.__traceback__))[::-1]
        self.finish("failed", cause, place(frames) if frames else "")


def _summary(error: BaseException) -> str:
    text = str(error).strip()
    if type(error).__name__ == "ProcessRaisedException":  # it quotes the worker's traceback
        return text.splitlines()[-1]
    return f"{type(error).__name__}: {text.partition(chr(10))[0]:.400}"


reporter = Reporter()
