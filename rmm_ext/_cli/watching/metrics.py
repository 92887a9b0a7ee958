"""What `run --metrics` writes: a Prometheus text file, renewed by a thread of its own."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from rmm_ext._base.stats_record import Stats
from rmm_ext._cli.watching.own_file import OwnFile
from rmm_ext._trace.format import Process

_PERIOD_SECONDS = 1
_EXIT_WAIT_SECONDS = 5  # for a disk that hangs

# By the field of `Stats`.
_GAUGES = {
    "live_bytes": "Allocated and not yet freed.",
    "peak_live_bytes": "The most that was ever live.",
    "torch_live_bytes": "PyTorch's part of the live bytes.",
    "held_bytes": "Taken from the driver, live or not.",
    "peak_held_bytes": "The most that was ever held.",
    "maximum_bytes": "The most that the pool may hold.",
    "paused_bytes": "Given back to the driver until a resume.",
    "host_copy_bytes": "Pinned on the host for what is paused, or kept for the next pause.",
    "overflow_bytes": "In pages that the host's memory backs.",
}
_COUNTERS = {
    "failed_requests": "Requests that ran out of memory.",
    "driver_calls": "Calls that took, mapped, unmapped or gave back memory.",
    "page_moves": "Pages moved to another address.",
    "stream_waits": "Times a stream was made to wait for memory.",
    "host_waits": "Times the pool waited for the device.",
}
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class Metrics:
    """`read` must be safe while another thread captures a graph. Set `process` as it changes."""

    def __init__(self, path: str, read: Callable[[], dict[int, Stats]]) -> None:
        self.process = Process()
        self._path = Path(path)
        self._read = read
        self._file: OwnFile | None = None
        self._has_warned = False
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._run, name="rmm_ext metrics", daemon=True)

    def start(self) -> None:
        with contextlib.suppress(RuntimeError):  # started already, or Python is exiting
            self._thread.start()

    def finish(self) -> None:
        self._finished.set()
        if self._thread.ident is None:  # as when the program has set a resource of its own
            self._run()
        else:
            self._thread.join(_EXIT_WAIT_SECONDS)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._finished.wait(_PERIOD_SECONDS)
            try:
                self._update(self.process)
            except OSError as error:
                self._warn(error.strerror)
        if self._file:
            self._file.close()

    def _update(self, process: Process) -> None:
        if not (stats := self._read()):
            return
        names = _names(self._path, process)
        if self._file and self._file.path not in names:  # a process group has given it a rank
            self._file.remove()
            self._file = None
        self._file = self._file or OwnFile(names)
        self._file.write(render(process, stats, time.time()).encode(errors="replace"))

    def _warn(self, reason: object) -> None:
        if not self._has_warned:
            self._has_warned = True
            text = f"rmm_ext: warning: cannot write {self._path}: {reason}. The program goes on.\n"
            with contextlib.suppress(OSError):  # a closed stderr
                os.write(2, os.fsencode(text))


def _names(path: Path, process: Process) -> list[Path]:
    """The file names to try, best first. The last is unique to this process."""

    def tagged(tag: str) -> Path:
        return path.with_name(f"{path.stem}.{tag}{path.suffix}")

    unique = f"{process.host.replace('/', '_')}-{process.pid}"
    if process.rank is None:
        return [tagged(unique)]
    if not process.launcher and process.world_size in (None, 1):
        return [path, tagged(unique)]
    return [tagged(f"rank{process.rank}"), tagged(f"rank{process.rank}.{unique}")]


def render(process: Process, stats: dict[int, Stats], now: float) -> str:
    # Not by prometheus_client: its import fixes PROMETHEUS_MULTIPROC_DIR, which is the program's.
    rank = "" if process.rank is None else process.rank
    lines = []

    def family(name: str, kind: str, meaning: str, values: Mapping[int, float | None]) -> None:
        known = {device: value for device, value in values.items() if value is not None}
        if known:
            lines.extend([f"# HELP rmm_ext_{name} {meaning}", f"# TYPE rmm_ext_{name} {kind}"])
        for device, value in sorted(known.items()):
            gpu = process.gpu_name(device)
            labels = _labels(rank=rank, gpu=gpu, host=process.host, pid=process.pid)
            lines.append(f"rmm_ext_{name}{{{labels}}} {value}")

    for fields, suffix, kind in ((_GAUGES, "", "gauge"), (_COUNTERS, "_total", "counter")):
        for field, meaning in fields.items():
            values = {device: getattr(totals, field) for device, totals in stats.items()}
            family(field + suffix, kind, meaning, values)
    times = dict.fromkeys(stats, round(now, 3))
    family("updated_timestamp_seconds", "gauge", "When these figures were read.", times)
    return "\n".join(lines) + "\n"


def _labels(**values: object) -> str:
    return ",".join(f'{name}="{str(value).translate(_ESCAPES)}"' for name, value in values.items())
