"""Running a command, with or without a time limit."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
GRACE_SECONDS = 10

Result = dict[str, Any]


def output(*command: object, **options: Any) -> str:
    words = [str(word) for word in command]
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def step(command: Sequence[object], seconds: float, log: Path, **variables: str) -> Result:
    """Runs a command for at most this long. Interrupted, it may still write what it has."""
    started, timed_out = time.monotonic(), False
    logged_before = log.stat().st_size
    tee = subprocess.Popen(["tee", "--append", log], stdin=subprocess.PIPE)
    process = subprocess.Popen(
        [str(word) for word in command],
        cwd=ROOT,
        env=os.environ | {"PYTHONUNBUFFERED": "1"} | variables,
        stdin=subprocess.DEVNULL,
        stdout=tee.stdin,
        stderr=subprocess.STDOUT,
        process_group=0,
    )
    tee.stdin.close()
    try:
        process.wait(max(seconds - GRACE_SECONDS, 0))
    except subprocess.TimeoutExpired:
        timed_out = True
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS - 2)
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    with contextlib.suppress(subprocess.TimeoutExpired):
        tee.wait(2)
    tee.kill()
    return {
        "passed": process.wait() == 0 and not timed_out,
        "status": process.returncode,
        "timed_out": timed_out,
        "seconds": round(time.monotonic() - started, 1),
        "output": log.read_bytes()[logged_before:][-20_000:].decode(errors="replace"),
    }
