"""Opens an untrusted pickle."""

import gc
import os
import pickle
from pathlib import Path
from typing import BinaryIO, NoReturn

from rmm_ext._trace.format.reader import printable
from rmm_ext._trace.snapshot.limits import resource_limits

MAX_FILE_BYTES = 1 << 30
SOURCE = "Snapshots are written by torch.cuda.memory._dump_snapshot()."
SMALLER = "Record it again with a lower max_entries, or with stacks='python'."

# Even without globals, a few bytes can ask for gigabytes of memo or for years of hashing. Real
# snapshots need under a tenth of this time and a third of this memory.
_BASE_SECONDS, _SECONDS_PER_MIB = 2, 1
_BASE_BYTES, _BYTES_PER_BYTE = 64 << 20, 40

_PACKED = {
    b"\x1f\x8b": "It looks compressed: unpack it with gunzip.",
    b"\x28\xb5\x2f\xfd": "It looks compressed: unpack it with unzstd.",
    b"\xfd7zXZ": "It looks compressed: unpack it with unxz.",
    b"PK\x03\x04": f"It is a zip archive, such as torch.save writes. {SOURCE}",
    b"version https://git-lfs": "It is a Git LFS pointer: fetch the file with `git lfs pull`.",
}


class SnapshotError(Exception):
    """Says what is wrong with a file and what to do about it, without naming it."""


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        named = printable(f"{module[:100]}.{name[:100]}")
        raise SnapshotError(
            f"refused: it names the global {named}, which could run code, and a memory snapshot "
            f"holds only plain data. {SOURCE}"
        )


def load(path: Path) -> object:
    """Only for use `in_child`."""
    gc.disable()  # it would walk the millions of new objects again and again
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        _check_ends(file, size)
        with resource_limits(
            cpu_seconds=_BASE_SECONDS + _SECONDS_PER_MIB * size / (1 << 20),
            memory_bytes=_BASE_BYTES + _BYTES_PER_BYTE * size,
        ):
            try:
                return _PlainData(file).load()
            except (SnapshotError, MemoryError, OSError):
                raise
            except Exception:  # a bad pickle raises nearly any type
                raise SnapshotError(
                    f"near byte {file.tell():,}: the pickle is damaged or cut short. Copy it again "
                    "in binary mode."
                ) from None


def _check_ends(file: BinaryIO, size: int) -> None:
    """Finds most wrong files without reading them."""
    head = file.read(32)
    if not head:
        raise SnapshotError("the file is empty. Copy it again, once the job has written it.")
    if not head.startswith(pickle.PROTO):
        hint = next((hint for start, hint in _PACKED.items() if head.startswith(start)), SOURCE)
        raise SnapshotError(f"not a PyTorch memory snapshot. {hint}")
    if size > MAX_FILE_BYTES:
        raise SnapshotError(
            f"it has {size:,} bytes, and the limit for a snapshot is 1 GiB. {SMALLER}"
        )
    file.seek(max(0, size - 8))
    if not file.read().rstrip().endswith(pickle.STOP):
        raise SnapshotError(
            f"cut short after {size:,} bytes, or not a memory snapshot: it does not end as a "
            "pickle does. Copy it again, once the job has written it."
        )
    file.seek(0)
