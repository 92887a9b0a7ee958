"""Names this process's trace and hands it to the recorder in _cpp/trace."""

import dataclasses
import json
import os
import re

from rmm_ext._native import _recorder
from rmm_ext._trace.format import NOT_IN_TRACES, SUFFIX, Process


@dataclasses.dataclass(frozen=True)
class Destination:
    folder: str
    keep_bytes: int = 0  # zero keeps everything

    def path(self, process: Process) -> str:
        # Containers reuse process ids, so the start time keeps the names of restarts apart.
        parts = [process.host[:64], str(process.pid), re.sub(r"\D", "", process.started)[:14]]
        if process.rank is not None:
            parts.insert(0, f"rank{process.rank}")
        return os.path.join(self.folder, re.sub(r"[^\w.-]", "_", "-".join(parts)) + SUFFIX)


def record(destination: Destination, process: Process) -> None:
    """Starts recording, or updates the description. The file appears with the first event."""
    path = os.fsencode(destination.path(process))
    _recorder.record(path, description(process), destination.keep_bytes)


def description(process: Process) -> bytes:
    values = dataclasses.asdict(process)
    return json.dumps({key: values[key] for key in values if key not in NOT_IN_TRACES}).encode()
