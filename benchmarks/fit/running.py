"""Runs `rmm-ext fit`, and measures what that costs the host."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil


@dataclass(frozen=True)
class Run:
    answer: dict[str, Any]
    seconds: float
    cpu_seconds: float
    host_bytes: int
    """The most that all its processes held at once, with shared pages counted once."""


def fit(options: list[str], command: list[str], folder: Path, *, weighs: bool) -> Run:
    """Only with `weighs` is the host's memory measured, which takes a tenth of a core."""
    words = [sys.executable, "-m", "rmm_ext", "fit", "--json", *options, "--", *command]
    start, most = time.monotonic(), 0
    cpu: dict[psutil.Process, float] = {}
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as errors:
        process = psutil.Popen(words, cwd=folder, stdout=out, stderr=errors)
        while True:
            held = 0
            with contextlib.suppress(psutil.Error):
                for each in (process, *process.children(recursive=True)):
                    with contextlib.suppress(psutil.Error):
                        held += each.memory_full_info().pss if weighs else 0
                        cpu[each] = sum(each.cpu_times()[:2])
            most = max(most, held)
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.wait(0.5)
                break
        out.seek(0)
        errors.seek(0)
        if not (text := out.read()):
            raise RuntimeError(errors.read().decode())
    return Run(json.loads(text), time.monotonic() - start, sum(cpu.values()), most)
