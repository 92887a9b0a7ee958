"""What `run --stats` prints."""

import contextlib
import os

from rmm_ext._base.sizes import format_bytes
from rmm_ext._base.stats_record import Stats
from rmm_ext._trace.format import OUR_POOL, Process


def write(process: Process, stats: dict[int, Stats]) -> None:
    lines = [_describe(process, device, stats[device]) for device in sorted(stats)]
    with contextlib.suppress(OSError):  # a closed stderr
        os.write(2, "".join(lines).encode())  # in one piece, as ranks share the terminal


def _describe(process: Process, device: int, stats: Stats) -> str:
    amounts = {
        "live": stats.live_bytes,
        "peak live": stats.peak_live_bytes,
        "held": stats.held_bytes,
        "peak held": stats.peak_held_bytes,
    }
    parts = [f"{name} {format_bytes(n)}" for name, n in amounts.items() if n is not None]
    if stats.resource != OUR_POOL:
        parts.append(f"on {stats.resource}, not rmm_ext's pool")
    if process.device is not None and process.has_strayed_to_default(device):
        parts.append(f"but this rank's GPU is {process.gpu_name(process.device)}")
    who = f"pid {process.pid}" if process.rank is None else f"rank {process.rank}"
    return f"rmm_ext: {who}, GPU {process.gpu_name(device)}: {', '.join(parts)}\n"
