"""Seeded fuzzing. RMM_EXT_FUZZ_ROUNDS raises the number of files that each test tries."""

import json
import os
import random
import struct
import tracemalloc
from pathlib import Path

import pytest

from rmm_ext._trace.analysis.replay import replay
from rmm_ext._trace.format.reader import TraceError
from rmm_ext._trace.report import page, terminal
from rmm_ext._trace.report.summary import summarize
from traces import traces

ROUNDS = int(os.environ.get("RMM_EXT_FUZZ_ROUNDS", "400"))
EXTREMES = [0, 1, 255, (1 << 44) - 1, 1 << 44, (1 << 62) - 1, 1 << 63, (1 << 64) - 1]
VALUES = [
    None,
    -1,
    0,
    3,
    2**31 - 1,
    10**30,
    1.5,
    True,
    "",
    "\ud800\x1b[2J",
    "x" * 9000,
    [],
    {},
]


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        match rng.randrange(5):
            case 0:
                data[at : at + 1] = rng.randbytes(1)
            case 1:
                at -= at % 36 % 8  # onto a field of an event
                data[at : at + 8] = rng.choice(EXTREMES).to_bytes(8, "little")
            case 2:
                del data[at : at + rng.choice([1, 36, 1000])]
            case 3:
                data[at:at] = data[at : at + rng.choice([16, 36, 360])]
            case 4:
                data[at:at] = rng.randbytes(rng.choice([1, 36]))
    return bytes(data)


def opened(path, data):
    """The trace, or None if it is refused properly. Any other exception fails the test."""
    path.write_bytes(data)
    try:
        return replay(path)
    except TraceError as error:
        assert str(error).startswith((f"{path}: byte ", f"{path}: events "))
        return None


def test_no_flipped_bit_goes_unnoticed(tmp_path):
    whole = traces.trace(traces.one_block(512), per_chunk=2, rank=0)
    for bit in range(8 * len(whole)):
        data = bytearray(whole)
        data[bit // 8] ^= 1 << bit % 8
        assert opened(tmp_path / "a", data) is None, f"bit {bit}"


def test_damaged_files_give_an_error_or_only_true_events(tmp_path):
    refused = 0
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        events = traces.random_events(rng, 30)
        trace = opened(tmp_path / "a", mutated(traces.trace(events, per_chunk=8), rng))
        refused += trace is None
        if trace and trace.events:
            expected = opened(tmp_path / "b", traces.trace(events[: trace.events]))
            assert [u.peak for u in trace.usages] == [u.peak for u in expected.usages], seed
    assert refused > ROUNDS / 2


@pytest.mark.filterwarnings("error")
def test_nonsense_behind_valid_checksums_is_refused_or_reported(tmp_path):
    accepted = []
    for seed in range(ROUNDS):
        rng = random.Random(seed)
        parts = list(traces.chunks(traces.random_events(rng, 30), per_chunk=8, rank=1))
        index = rng.randrange(len(parts))
        if rng.random() < 0.3:
            key = rng.choice(["rank", "world_size", "device", "pid", "host", "command", "new"])
            parts.insert(index, (b"INFO", json.dumps({key: rng.choice(VALUES)}).encode()))
        else:
            parts[index] = parts[index][0], mutated(parts[index][1], rng)
        data = traces.HEADER + b"".join(traces.chunk(*part) for part in parts)
        if trace := opened(tmp_path / "a", data):
            assert all(usage.final_live_bytes >= 0 for usage in trace.usages), seed
            summarize([trace])
            accepted.append(trace)
    assert ROUNDS / 10 < len(accepted) < ROUNDS
    assert len(page.render(summarize(accepted)).encode()) < 5_000_000


@pytest.mark.filterwarnings("error")
def test_nonsense_among_stacks_and_the_past_is_refused_or_reported(tmp_path):
    data, at, whole = Path(__file__).with_name("version-2.rmmtrace").read_bytes(), 16, []
    while at < len(data):
        tag, length = struct.unpack_from("<4sI", data, at)
        at += 16 + length
        whole.append((tag, data[at - length : at]))
    accepted = []
    for seed in range(ROUNDS // 2):
        rng, parts = random.Random(seed), list(whole)
        tag = rng.choice([b"PAST", b"PAST", b"EVTS", b"FRAM", b"ORGN"])
        index = rng.choice([n for n, part in enumerate(parts) if part[0] == tag])
        payload = bytearray(parts[index][1])
        if tag == b"PAST":
            at = rng.randrange(0, len(payload), 8)
            payload[at : at + 8] = rng.choice(EXTREMES).to_bytes(8, "little")
        parts[index] = tag, payload if tag == b"PAST" else mutated(payload, rng)
        data = traces.HEADER_2 + b"".join(traces.chunk(*part) for part in parts)
        if trace := opened(tmp_path / "a", data):
            terminal.show(summarize([trace]))
            accepted.append(trace)
    assert ROUNDS / 20 < len(accepted) < ROUNDS // 2
    assert len(page.render(summarize(accepted)).encode()) < 5_000_000


@pytest.mark.parametrize(
    "body",
    [
        traces.chunk(b"EVTS", traces.event(1, traces.HELD, 1)) * 20_000,
        traces.chunk(b"EVTS") * 50_000,
        traces.chunk(b"INFO", b'{"x":[' + b"{}," * 300_000 + b"0]}"),
        traces.chunk(b"EVTS", b"".join(traces.event(n, 1, n, n) for n in range(30_000))),
        traces.chunk(b"EVTS", b"".join(traces.event(1, 3, 1, device=n) for n in range(256))),
    ],
    ids=[
        "tiny chunks",
        "empty chunks",
        "bushy description",
        "all live",
        "every device",
    ],
)
def test_memory_stays_within_40_times_the_file_plus_1_mib(tmp_path, body):
    opened(tmp_path / "a", traces.trace(traces.one_block(512)))  # NumPy imports on first use
    tracemalloc.start()
    assert opened(tmp_path / "a", traces.HEADER + body) is not None
    assert tracemalloc.get_traced_memory()[1] < 40 * len(body) + (1 << 20)
