"""Writes traces from docs/trace-format.md alone, sharing no code with the product."""

import json
import struct
import zlib

MIB = 1 << 20
HEADER = b"\x89RMMTRACE\r\n\n" + struct.pack("<I", 1)
HEADER_2 = HEADER[:12] + struct.pack("<I", 2)
ALLOCATE, FREE, OUT_OF_MEMORY, HELD, STEP = 1, 2, 3, 4, 6
HEADER_3 = HEADER[:12] + struct.pack("<I", 3)


def event(time, kind, size, address=0, *, torch=True, stream=0, device=0):
    return struct.pack("<QQQQHBB", time, address, size, stream, device, kind, torch)


def chunk(tag, payload=b""):
    head = struct.pack("<4sII", tag, len(payload), zlib.crc32(payload))
    return head + struct.pack("<I", zlib.crc32(head)) + payload


def chunks(events, *, per_chunk=4096, complete=True, **description):
    yield b"INFO", json.dumps(description).encode()
    for start in range(0, len(events), per_chunk):
        yield b"EVTS", b"".join(events[start : start + per_chunk])
    if complete:
        yield b"DONE", b""


def trace(events, **options):
    return HEADER + b"".join(chunk(*parts) for parts in chunks(events, **options))


def write(path, events, **options):
    path.write_bytes(trace(events, **options))
    return path


def frame_chunk(file, line, function):
    return chunk(b"FRAM", struct.pack("<I", line) + f"{file}\0{function}".encode())


def origin_chunk(frames, node="", region=""):
    numbers = struct.pack(f"<{len(frames) + 1}I", len(frames), *frames)
    return chunk(b"ORGN", numbers + f"{node}\0{region}".encode())


class Script:
    """A trace of version 3, in which each event takes a millisecond and every block is sampled."""

    def __init__(self, **description):
        self.parts = [HEADER_3, chunk(b"INFO", json.dumps(description).encode())]
        self.events = []
        self.frames = self.origins = 0
        self.weight = 1

    def line(self, *frames, node="", region=""):
        """An origin. A frame is a line of train.py, or a file, a line and a function."""
        for frame in frames:
            place = ("train.py", frame, "main") if isinstance(frame, int) else frame
            self.parts.append(frame_chunk(*place))
        self.parts.append(origin_chunk(range(self.frames, self.frames + len(frames)), node, region))
        self.frames += len(frames)
        self.origins += 1
        return self.origins

    def add(self, kind, size, address=0, origin=0):
        head = event(len(self.events) * 10**6, kind, size, address)
        self.events.append(head + struct.pack("<If", origin, self.weight * (kind == ALLOCATE)))

    def allocate(self, origin, size, count=1):
        blocks = []
        for _ in range(count):
            blocks.append((size, len(self.events) + 1))
            self.add(ALLOCATE, *blocks[-1], origin)
        return blocks

    def free(self, blocks):
        for block in blocks:
            self.add(FREE, *block)

    def write(self, path):
        events = chunk(b"EVTS", b"".join(self.events))
        path.write_bytes(b"".join([*self.parts, events, chunk(b"DONE")]))
        return path


def one_block(size, device=0):
    return [
        event(10, HELD, size + MIB, device=device),
        event(10, ALLOCATE, size, 0x1000, device=device),
        event(10**9, FREE, size, 0x1000, device=device),
    ]


def random_events(random, count, devices=2):
    """Includes what a sound recorder never writes: double frees, and addresses given out twice."""
    time, events = 0, []
    for _ in range(count):
        time += random.choice([0, 1, 1000, random.randrange(10**7)])
        events.append(
            event(
                time,
                random.choices([ALLOCATE, FREE, OUT_OF_MEMORY, HELD], [20, 20, 1, 3])[0],
                random.choice([512, 4096, random.randrange(1 << 34)]),
                random.choice([0, 1 << 63]) + 512 * random.randrange(20),
                torch=random.random() < 0.7,
                stream=random.choice([0, 0x7F00]),
                device=random.randrange(devices),
            )
        )
    return events
