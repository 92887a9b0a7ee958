"""Times `rmm-ext report` on ten million events: `python -m benchmarks.report_scale`.

Exits with 1 if a job takes 30 s or 2 GB, or its page 5 MB. Needs no GPU.
"""

import argparse
import json
import os
import struct
import subprocess
import sys
import tempfile
import time
import zlib
from pathlib import Path

import numpy as np

from rmm_ext._trace.format import MAGIC, VERSION, Kind
from rmm_ext._trace.format.events import EVENT, Events

STEP_EVENTS = 4000
STACKS = 200
JOBS = {
    "one rank": (1, True),
    "64 ranks": (64, True),
    "one rank, nothing freed": (1, False),
}


def chunk(tag: bytes, payload: bytes) -> bytes:
    head = struct.pack("<4sII", tag, len(payload), zlib.crc32(payload))
    return head + struct.pack("<I", zlib.crc32(head)) + payload


def step(number: int, random: np.random.Generator, frees: bool) -> Events:
    """A step's blocks, allocated and then freed in another order."""
    events = np.zeros(STEP_EVENTS, EVENT)
    events["time"] = (number * STEP_EVENTS + np.arange(STEP_EVENTS)) * 20_000
    events["address"] = random.integers(0, 1 << 40, STEP_EVENTS) * 512
    events["bytes"] = random.integers(1, 1 << 15, STEP_EVENTS) * 512
    events["is_torch"] = random.random(STEP_EVENTS) < 0.9
    events["kind"] = Kind.ALLOCATE
    events["weight"] = (random.random(STEP_EVENTS) < 0.25) * 4
    events["origin"] = random.integers(1, STACKS + 1, STEP_EVENTS) * (events["weight"] > 0)
    if frees:
        half = STEP_EVENTS // 2
        for field in ("address", "bytes", "is_torch"):
            events[field][half:] = events[field][:half][::-1]
        events["kind"][half:] = Kind.FREE
        events["origin"][half:] = events["weight"][half:] = 0
    return events


def write_job(folder: Path, events: int, ranks: int, frees: bool) -> None:
    random = np.random.default_rng(0)
    for rank in range(ranks):
        with (folder / f"{rank}.rmmtrace").open("wb") as file:
            file.write(MAGIC + struct.pack("<I", VERSION))
            file.write(chunk(b"INFO", json.dumps({"rank": rank}).encode()))
            for line in range(STACKS):
                file.write(chunk(b"FRAM", struct.pack("<I", line) + b"model.py\0layer"))
                file.write(chunk(b"ORGN", struct.pack("<III", 2, line, line // 10) + b"\0"))
            for number in range(-(-events // ranks // STEP_EVENTS)):
                file.write(chunk(b"EVTS", step(number, random, frees).tobytes()))
            file.write(chunk(b"DONE", b""))


def measure(folder: Path) -> tuple[float, float, int, int]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "rmm_ext", "report", str(folder)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the report failed")
    return (
        time.perf_counter() - start,
        usage.ru_utime + usage.ru_stime,
        usage.ru_maxrss * 1024,
        (folder / "report.html").stat().st_size,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=10_000_000)
    events = parser.parse_args().events
    missed = False
    for name, (ranks, frees) in JOBS.items():
        with tempfile.TemporaryDirectory() as folder:
            write_job(Path(folder), events, ranks, frees)
            seconds, cpu_seconds, memory, page = measure(Path(folder))
        print(
            f"{name:<24}{seconds:5.1f} s ({cpu_seconds:.1f} s of CPU), "
            f"{memory / 1e9:.2f} GB, page {page / 1e6:.1f} MB"
        )
        missed |= seconds >= 30 or memory >= 2e9 or page >= 5e6
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
