"""Opens an untrusted snapshot: a pickle, JSON or the page of PyTorch's viewer, perhaps gzipped."""

import base64
import gc
import gzip
import io
import json
import os
import pickle
import re
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, cast

from rmm_ext._trace.format.reader import printable
from rmm_ext._trace.snapshot.limits import resource_limits

MAX_FILE_BYTES = 1 << 30
SOURCE = "Snapshots are written by torch.cuda.memory._dump_snapshot()."
SMALLER = "Record it again with a lower max_entries, or with stacks='python'."
_COPY_AGAIN = "Copy it again, once the job has written it."

# Even without globals, a few bytes can ask for gigabytes of memo or for years of hashing. Real
# snapshots need under a tenth of this time and a third of this memory.
_BASE_SECONDS, _SECONDS_PER_MIB = 2, 1
_BASE_BYTES, _BYTES_PER_BYTE = 64 << 20, 40

_HEAD_BYTES = 4096
_GZIP = b"\x1f\x8b"
_BEFORE_TEXT = b"\xef\xbb\xbf\xff\xfe\0 \t\r\n"  # byte order marks, and blanks in any encoding
_PICKLE_IN_PAGE = re.compile(rb'local_files = \[\{[^{}]{0,200}"base64": "([^"]*)"')
_HINTS = {
    _GZIP: "It is compressed twice: unpack it with gunzip.",
    b"\x89RMMTRACE": "It is a compressed trace: unpack it with gunzip.",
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


def looks_like_snapshot(path: Path) -> bool:
    """Tells snapshots from the other JSON files and pages in a folder."""
    try:
        with _open(path) as file:
            return bool(re.search(rb"segments|device_traces|local_files", file.read(_HEAD_BYTES)))
    except (OSError, EOFError, zlib.error):
        return False


def load(path: Path) -> object:
    """Only for use `in_child`."""
    gc.disable()  # it would walk the millions of new objects again and again
    try:
        with _open(path) as file:
            parse = _parser_for(file.read(_HEAD_BYTES))
            size = _checked_size(file)
            file.seek(0)
            with resource_limits(
                cpu_seconds=_BASE_SECONDS + _SECONDS_PER_MIB * size / (1 << 20),
                memory_bytes=_BASE_BYTES + _BYTES_PER_BYTE * size,
            ):
                return parse(file)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise SnapshotError(f"the gzip file is damaged or cut short. {_COPY_AGAIN}") from None


def _open(path: Path) -> BinaryIO:
    with path.open("rb") as file:
        is_gzipped = file.read(len(_GZIP)) == _GZIP
    return cast("BinaryIO", gzip.open(path)) if is_gzipped else path.open("rb")


def _parser_for(head: bytes) -> Callable[[BinaryIO], object]:
    """The content decides, since people give a pickle any suffix, even .json."""
    if not head:
        raise SnapshotError(f"the file is empty. {_COPY_AGAIN}")
    if head.startswith(pickle.PROTO):
        return _parse_pickle
    text = head.lstrip(_BEFORE_TEXT)
    if text.startswith((b"{", b"[")):
        return _parse_json
    if text.startswith(b"<"):
        return _parse_page
    usual = f"{SOURCE} Traces are written by `rmm-ext run --record DIR`."
    hint = next((hint for start, hint in _HINTS.items() if head.startswith(start)), usual)
    raise SnapshotError(f"not a PyTorch memory snapshot, and not an rmm_ext trace. {hint}")


def _checked_size(file: BinaryIO) -> int:
    if isinstance(file, gzip.GzipFile):
        size = file.seek(MAX_FILE_BYTES + 1)  # unpacks no further than that, and keeps nothing
        amount = "it unpacks to more than that"
    else:
        size = os.fstat(file.fileno()).st_size
        amount = f"it has {size:,} bytes"
    if size > MAX_FILE_BYTES:
        raise SnapshotError(f"the limit for a snapshot is 1 GiB, and {amount}. {SMALLER}")
    return size


def _parse_pickle(file: BinaryIO) -> object:
    try:
        return _PlainData(file).load()
    except (SnapshotError, MemoryError, OSError):
        raise
    except Exception:  # a bad pickle raises nearly any type
        raise SnapshotError(
            f"near byte {file.tell():,}: the pickle is damaged or cut short. Copy it again in "
            "binary mode, once the job has written it."
        ) from None


def _parse_json(file: BinaryIO) -> object:
    frames: dict[object, dict[str, Any]] = {}

    def share_frames(found: dict[str, Any]) -> dict[str, Any]:
        # A pickle stores each frame once, and reading the stacks relies on that for its speed.
        return frames.setdefault(str(found), found) if "filename" in found else found

    try:
        return json.load(file, object_hook=share_frames)
    except (ValueError, RecursionError) as error:
        raise SnapshotError(f"the JSON is damaged or cut short ({error}). {_COPY_AGAIN}") from None


def _parse_page(file: BinaryIO) -> object:
    if not (found := _PICKLE_IN_PAGE.search(file.read())):
        raise SnapshotError(
            "an HTML page without a whole snapshot in it. Give the page that "
            "torch.cuda._memory_viz wrote, or the snapshot that it was made from."
        )
    try:
        return _parse_pickle(io.BytesIO(base64.b64decode(found[1])))
    except ValueError:
        raise SnapshotError(f"the snapshot in the page is damaged. {_COPY_AGAIN}") from None
