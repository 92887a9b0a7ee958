"""Reads and checks a trace, a batch of events at a time. docs/trace-format.md is the format."""

import contextlib
import json
import struct
import zlib
from collections.abc import Callable, Iterator
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

import numpy as np

from rmm_ext._base.sites import Frame
from rmm_ext._trace.format import MAGIC, NOT_IN_TRACES, VERSION, Gpu, Kind, Process
from rmm_ext._trace.format.events import EVENT, STRETCH, Events, Origin, Stretches

MAX_CHUNK_BYTES = 16 << 20
MAX_DESCRIPTION_BYTES = 1 << 20
MAX_TEXT = 500
DEVICE_LIMIT = 256
BYTES_LIMIT = 1 << 44
LIVE_BYTES_LIMIT = 1 << 50
ALLOCATIONS_LIMIT = 1 << 50
TIME_LIMIT = 1 << 62
NUMBER_LIMIT = 1 << 31
TOTAL_LIMIT = 1 << 63

_LARGE_FIELDS = ("wall_ms", "driver_calls", "allocations", "capacity")
_DEVICES = frozenset(map(str, range(DEVICE_LIMIT)))
_EVENT_BYTES = {1: 36, 2: 44, 3: 44}  # by version; new fields go at the end
_CHUNK_HEADER = struct.Struct("<4sIII")


class TraceError(ValueError):
    """A file that is damaged, or not a trace. The message names the file and the place."""


class TraceReader:
    """One process's events. The attributes are final once `batches()` is exhausted."""

    def __init__(self, path: Path, on_progress: Callable[[int], object] = lambda _: None) -> None:
        self.path = path
        self.process = Process()
        self.complete = False
        self._on_progress = on_progress
        self._pinned: BinaryIO | None = None
        self._furthest = 0
        self._rewind()

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        """Keeps the file open, so that it can be read twice even if a running job replaces it."""
        with self.path.open("rb") as self._pinned:
            try:
                yield
            finally:
                self._pinned = None

    def batches(self, size: int = 1 << 20) -> Iterator[Events]:
        """Yields all events in order, about `size` at a time. Each call starts over."""
        self._rewind()
        batch = bytearray()
        places: list[tuple[int, int]] = []  # of each chunk: its offset in the batch and the file
        with contextlib.nullcontext(self._pinned) if self._pinned else self.path.open("rb") as file:
            for tag, payload, offset in self._chunks(file):
                if tag == b"EVTS" and payload:
                    if len(payload) % self._event_bytes:
                        self._damaged(offset, "the chunk does not hold a whole number of events")
                    places.append((len(batch), offset + _CHUNK_HEADER.size))
                    batch += payload
                    self._may_have_past = False
                else:
                    self._read_metadata(tag, payload, offset)
                self.complete = tag == b"DONE"
                # Capping the chunks too bounds `places` when each holds a single event.
                if len(batch) >= size * self._event_bytes or len(places) >= 1 << 16:
                    yield self._checked(batch, places)
                    batch, places = bytearray(), []
        if batch:
            yield self._checked(batch, places)

    def _rewind(self) -> None:
        self.origins = [Origin()]  # indexed by the events' `origin`
        self.past: Stretches = np.empty(0, STRETCH)  # the envelope of what --keep dropped
        self._frames: list[Frame] = []
        self._may_have_past = True
        self._event_bytes: int = EVENT.itemsize
        self._latest_time = 0

    def _chunks(self, file: BinaryIO) -> Iterator[tuple[bytes, bytes, int]]:
        file.seek(0)
        self._check_file_header(file.read(len(MAGIC) + 4))
        while True:
            offset = file.tell()
            header = file.read(_CHUNK_HEADER.size)
            if len(header) < _CHUNK_HEADER.size:
                return
            tag, length, checksum, header_checksum = _CHUNK_HEADER.unpack(header)
            if zlib.crc32(header[:-4]) != header_checksum:
                if _ends_in_zeros(header, file):
                    return
                self._damaged(offset, "a chunk's header fails its checksum")
            if length > MAX_CHUNK_BYTES:
                self._damaged(offset, f"a chunk of {length} bytes is over the 16 MiB limit")
            payload = file.read(length)
            if len(payload) < length:
                return
            if zlib.crc32(payload) != checksum:
                # A sound event can end in zeros, so require a whole event of them.
                if payload and _ends_in_zeros(payload[-self._event_bytes :], file):
                    return
                self._damaged(offset, f"a chunk of {length} bytes fails its checksum")
            if offset > self._furthest:
                self._furthest = offset
                self._on_progress(len(header) + length)
            yield tag, payload, offset

    def _read_metadata(self, tag: bytes, payload: bytes, offset: int) -> None:
        if tag == b"INFO":
            self._read_description(payload, offset)
        elif tag == b"FRAM":
            line, file, function = self._numbers_and_texts(payload, 1, offset)
            self._frames.append(Frame(file, line[0], function))
        elif tag == b"ORGN":
            count = 1 + int.from_bytes(payload[:4], "little")
            numbers, node, region = self._numbers_and_texts(payload, count, offset)
            if max(numbers[1:], default=-1) >= len(self._frames):
                self._damaged(offset, "an origin has an unknown frame")
            self.origins.append(Origin(tuple(self._frames[n] for n in numbers[1:]), node, region))
        elif tag == b"PAST":
            self._read_past(payload, offset)

    def _numbers_and_texts(
        self, payload: bytes, count: int, offset: int
    ) -> tuple[tuple[int, ...], str, str]:
        first, between, second = payload[4 * count :].partition(b"\0")
        if not between:
            self._damaged(offset, "a frame or an origin is cut short")
        # The end of a long path says more than its start.
        texts = [printable(text.decode(errors="replace")[-MAX_TEXT:]) for text in (first, second)]
        return struct.unpack_from(f"<{count}I", payload), texts[0], texts[1]

    def _read_past(self, payload: bytes, offset: int) -> None:
        if not self._may_have_past or len(payload) % STRETCH.itemsize:
            self._damaged(offset, "the summary of earlier events is misplaced or cut short")
        past = np.frombuffer(payload, STRETCH)
        numbers = np.frombuffer(payload, "<u8")
        same_device = np.diff(past["device"]) == 0
        if (
            (numbers >= TIME_LIMIT).any()
            or (past["device"] >= DEVICE_LIMIT).any()
            or (np.diff(past["device"]) < 0).any()
            or (np.diff(past["start"])[same_device] <= 0).any()
            or (past["start"][1:] != past["end"][:-1])[same_device].any()
            or (past["end"] <= past["start"]).any()
            or (past["end"] > ALLOCATIONS_LIMIT).any()
            or any((past[side]["allocation"] >= past["end"]).any() for side in ("low", "high"))
            or any(
                (past[side][field] > LIVE_BYTES_LIMIT).any()
                for side in ("low", "high")
                for field in ("torch", "other", "held", "blocks")
            )
        ):
            self._damaged(offset, "the summary of earlier events is out of range or order")
        self.past, self._may_have_past = past, False

    def _check_file_header(self, header: bytes) -> None:
        for known, event_bytes in _EVENT_BYTES.items():
            # Perhaps cut short, by a kill or a full disk.
            if (MAGIC + struct.pack("<I", known)).startswith(header):
                self._event_bytes = event_bytes
                return
        if not header.startswith(MAGIC):
            hint = "Traces are written by `rmm-ext run --record DIR`."
            if header.startswith(b"\x1f\x8b"):
                hint = "It looks compressed: unpack it with gunzip."
            elif b"RMMTRACE" in header:
                hint = "It looks like one that was copied as text: copy it again in binary mode."
            raise TraceError(f"{self.path}: byte 0: not an rmm_ext trace. {hint}")
        version = int.from_bytes(header[len(MAGIC) :], "little")
        raise TraceError(
            f"{self.path}: byte {len(MAGIC)}: the trace has format version {version}, and this "
            f"release reads up to version {VERSION}. Upgrade rmm-ext to open it."
        )

    def _read_description(self, payload: bytes, offset: int) -> None:
        if len(payload) > MAX_DESCRIPTION_BYTES:
            self._damaged(offset, "the description is over the 1 MiB limit")
        try:
            values = json.loads(payload)
        except (ValueError, RecursionError):
            values = None
        if not isinstance(values, dict):
            self._damaged(offset, "the description is not a JSON object")
        known = self._plain_fields(Process, values, offset)
        if (gpus := values.get("gpus")) is not None:
            known["gpus"] = self._gpus(gpus, offset)
        self.process = replace(self.process, **known)

    def _gpus(self, gpus: object, offset: int) -> dict[int, Gpu]:
        if not isinstance(gpus, dict) or not all(
            key in _DEVICES and isinstance(gpu, dict) for key, gpu in gpus.items()
        ):
            self._damaged(offset, "the description's 'gpus' is not valid")
        return {int(key): Gpu(**self._plain_fields(Gpu, gpu, offset)) for key, gpu in gpus.items()}

    def _plain_fields(
        self, record: type[Process | Gpu], values: dict[str, Any], offset: int
    ) -> dict[str, Any]:
        known: dict[str, Any] = {}
        for field in fields(record):
            if field.name in ("gpus", *NOT_IN_TRACES) or (value := values.get(field.name)) is None:
                continue
            limit = TOTAL_LIMIT if field.name in _LARGE_FIELDS else NUMBER_LIMIT
            if field.type is str and isinstance(value, str):
                value = printable(value[:MAX_TEXT])
            elif field.type is str or type(value) is not int or not 0 <= value < limit:
                self._damaged(offset, f"the description's {field.name!r} is not valid")
            known[field.name] = value
        return known

    def _checked(self, batch: bytearray, places: list[tuple[int, int]]) -> Events:
        rows = np.frombuffer(batch, np.uint8).reshape(-1, self._event_bytes)
        if missing := EVENT.itemsize - self._event_bytes:
            rows = np.pad(rows, [(0, 0), (0, missing)])
        events = rows.view(EVENT).ravel()
        time, kind, weight = events["time"], events["kind"], events["weight"]
        before = np.concatenate([np.array([self._latest_time], np.uint64), time[:-1]])
        faults = {
            "is of an unknown kind": (kind < Kind.ALLOCATE) | (kind > Kind.STEP),
            "has an unknown owner": events["is_torch"] > 1,
            "has an unknown origin": events["origin"] >= len(self.origins),
            "has a weight out of range": ~((weight >= 0) & (weight < BYTES_LIMIT)),
            f"is on a device above {DEVICE_LIMIT - 1}": events["device"] >= DEVICE_LIMIT,
            "has 16 TiB or more": (events["bytes"] >= BYTES_LIMIT) & (kind != Kind.OUT_OF_MEMORY),
            "has a time out of range or order": (time < before) | (time >= TIME_LIMIT),
        }
        found = [(int(mask.argmax()), fault) for fault, mask in faults.items() if mask.any()]
        if found:
            index, fault = min(found)
            position = index * self._event_bytes
            start, offset = max(place for place in places if place[0] <= position)
            self._damaged(offset + position - start, f"an event {fault}")
        self._latest_time = int(time[-1])
        return events

    def _damaged(self, offset: int, fault: str) -> NoReturn:
        raise TraceError(
            f"{self.path}: byte {offset}: damaged: {fault}. Copy the file again, or keep what "
            f"comes before by running `truncate --size {offset}` on a copy."
        )


def printable(text: str) -> str:
    """Control characters would act on a terminal, and lone surrogates would not encode."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else " " for character in text)


def _ends_in_zeros(just_read: bytes, file: BinaryIO) -> bool:
    """Whether only zeros are left, as when a node goes down before its data is on the disk."""
    while just_read:
        if just_read.count(0) != len(just_read):
            return False
        just_read = file.read(1 << 20)
    return True
