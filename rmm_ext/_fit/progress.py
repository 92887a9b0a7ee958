"""Says on stderr how far the runs have got."""

import re
import sys
import threading
import time
from collections.abc import Callable

from rmm_ext._base.sizes import format_bytes
from rmm_ext._fit.messages import Report

_QUIET_SECONDS = 10


def as_text(text: str) -> str:
    """What the job wrote must not drive the terminal."""
    text = re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", text).replace("\r", "\n")
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "?", text)


class Progress:
    """On a terminal it keeps one line up to date. Elsewhere it writes a line now and then."""

    def __init__(self, *, echoed: str | None) -> None:
        """`echoed` names the allocator under which the job's own output is shown."""
        self._echoed = echoed
        self._is_live = sys.stderr.isatty() and echoed is None
        self._lock = threading.Lock()
        self._start = time.monotonic()
        self._states: dict[str, str] = {}
        self._written: dict[str, tuple[object, float]] = {}

    def say(self, text: str) -> None:
        self._write(f"rmm-ext fit: {as_text(text)}\n")

    def close(self) -> None:
        self._write("")

    def start(
        self, name: str, remark: str, steps: int
    ) -> tuple[Callable[[list[Report]], None], Callable[[str], None]]:
        """For one run: what to call with its reports, and what to call with its output."""

        def show(reports: list[Report]) -> None:
            done = max((report.steps for report in reports), default=0)
            peak = max((report.peak_allocated for report in reports), default=0)
            state = f"{done} of {steps} steps, {format_bytes(peak)}" if peak else "starting"
            self._update(name, f"{name} {remark}".strip() + f": {state}", (remark, done))

        def echo(text: str) -> None:
            if name == self._echoed:
                self._write(as_text(text))

        return show, echo

    def _update(self, name: str, state: str, stage: object) -> None:
        seconds = time.monotonic() - self._start
        self._states[name] = state
        last_stage, last_time = self._written.get(name, (None, 0))
        if self._is_live:
            line = f"{seconds:.0f} s  {'  |  '.join(list(self._states.values()))}"
            self._write(f"\x1b[?7l{line}\x1b[?7h")  # cut off at the edge, and not wrapped
        elif stage != last_stage or seconds - last_time > _QUIET_SECONDS:
            self._written[name] = stage, seconds
            self.say(f"{seconds:.0f} s, {state}")

    def _write(self, text: str) -> None:
        with self._lock:
            sys.stderr.write(f"\r\x1b[K{text}" if self._is_live else text)
            sys.stderr.flush()
