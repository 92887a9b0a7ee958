import gzip
import random
import struct
from collections import Counter
from pathlib import Path

import pytest

from rmm_ext._trace.analysis.replay import LISTED_GROUPS, replay
from rmm_ext._trace.format.reader import TraceError
from traces import traces
from traces.traces import ALLOCATE, FREE, HEADER, HEADER_2, HELD, MIB, OUT_OF_MEMORY, chunk, event


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.rmmtrace"


def test_version_1_opens_in_every_release():
    # Written by the first release's recorder. Never regenerate it.
    trace = replay(Path(__file__).with_name("version-1.rmmtrace"))

    assert (trace.process.rank, trace.process.world_size, trace.process.device) == (
        1,
        2,
        1,
    )
    assert trace.complete
    stray, own = trace.usages
    assert (stray.device, stray.peak.other_bytes, stray.peak.torch_bytes) == (0, MIB, 0)
    assert (own.peak.torch_bytes, own.peak.other_bytes) == (24 * MIB, 32 * MIB)
    assert (own.allocations, own.failures, own.final_live_bytes) == (4, 1, 8 * MIB)
    assert own.last_failure.requested_bytes == 1 << 40
    assert own.last_failure.state.live_bytes == 24 * MIB


def test_version_2_opens_in_every_release():
    # A bounded trace of a job that was killed, by the first recorder of its version. Keep it as is.
    trace = replay(Path(__file__).with_name("version-2.rmmtrace"))

    [usage] = trace.usages
    assert (trace.complete, trace.process.gpus[0].capacity) == (False, 1 << 30)
    assert (usage.allocations, usage.dropped_peak_bytes) == (422, 360_713_216)
    assert usage.last_failure.requested_bytes == 1 << 40
    holders = usage.peak.holders
    assert holders.regions == (("weights", 64 * MIB),)
    assert [(s.place, s.library, s.nodes, s.bytes // MIB) for s in holders.sites] == [
        ("train.py:3 in step", "rmm", (), 472),
        ("(no Python frame)", "torch", ("MulBackward0",), 64),
        ("train.py:2 in step", "torch", (), 64),
        ("train.py:6 in <module>", "torch", (), 64),
    ]
    assert [(v.kind, v.holders.sites[0].line) for v in usage.verdicts] == [
        ("spike", 10),
        ("leak", 3),
    ]


def test_version_3_opens_in_every_release():
    # Six optimizer steps that each keep 8 MiB, by the first recorder of its version. Keep it as is.
    trace = replay(Path(__file__).with_name("version-3.rmmtrace"))

    [usage] = trace.usages
    [leak] = usage.verdicts
    assert (trace.complete, usage.steps.count, usage.steps.unit) == (True, 6, "optimizer step")
    assert (leak.kind, leak.bytes, leak.growth.steps) == ("leak", 40 * MIB, 5)
    assert leak.holders.sites[0].place == "train.py:5 in <module>"


def played_one_by_one(events, device):
    live, held, states, failure = {}, 0, [], None
    for raw in events:
        time, address, size, stream, its_device, kind, torch = struct.unpack("<QQQQHBB", raw)
        if its_device != device:
            continue
        if kind in (ALLOCATE, FREE):
            live.pop(address, None)
        if kind == ALLOCATE:
            live[address] = size, bool(torch), stream
        held = size if kind == HELD else held
        total = sum(block[0] for block in live.values())
        states.append((total, time, held, Counter(live.values())))
        failure = (size, states[-1]) if kind == OUT_OF_MEMORY else failure
    return states, failure


def assert_same(moment, state):
    total, time, held, blocks = state
    assert (moment.live_bytes, moment.time, moment.held_bytes) == (total, time, held)
    assert moment.torch_bytes == sum(size * n for (size, torch, _), n in blocks.items() if torch)
    assert moment.blocks == blocks.total()
    largest = sorted((key[0] * n for key, n in blocks.items()), reverse=True)[:LISTED_GROUPS]
    assert [group.block_bytes * group.count for group in moment.largest_groups] == largest
    for group in moment.largest_groups:
        assert blocks[group.block_bytes, group.is_torch, group.stream] == group.count


@pytest.mark.parametrize("batch_size", [7, 100, 10_000])
def test_replay_agrees_with_a_simple_model(path, batch_size):
    for seed in range(5):
        events = traces.random_events(random.Random(seed), 600)
        trace = replay(traces.write(path, events, per_chunk=7), batch_size=batch_size, intervals=8)

        assert (trace.events, len(trace.usages)) == (600, 2)
        for usage in trace.usages:
            states, (request, state_at_failure) = played_one_by_one(events, usage.device)
            assert_same(usage.peak, max(states, key=lambda state: state[0]))
            assert_same(usage.last_failure.state, state_at_failure)
            assert usage.last_failure.requested_bytes == request
            assert usage.final_live_bytes == states[-1][0]
            timeline = usage.timeline
            assert len(timeline) <= 32
            assert (timeline["torch"] + timeline["other"]).max() == usage.peak.live_bytes
            assert timeline["held"].max() == usage.peak_held_bytes == max(s[2] for s in states)


def test_a_group_is_as_old_as_its_oldest_block(path):
    events = [event(time, ALLOCATE, MIB, address) for time, address in [(1, 9), (2, 5), (3, 7)]]
    [usage] = replay(traces.write(path, events, per_chunk=1), batch_size=1).usages
    assert [(group.count, group.oldest) for group in usage.peak.largest_groups] == [(3, 1)]


def test_a_trace_cut_at_any_byte_opens(path):
    whole = traces.trace(traces.one_block(MIB), per_chunk=1, rank=3)
    counts = []
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        trace = replay(path)
        assert not trace.complete
        counts.append(trace.events)
    assert counts == sorted(counts)
    assert set(counts) == {0, 1, 2, 3}


@pytest.mark.parametrize("lost", [16, 16 + 36])
def test_zeros_left_by_a_crashed_node_end_the_trace(path, lost):
    whole = traces.trace(traces.one_block(MIB), per_chunk=1)
    path.write_bytes(whole[:-lost] + bytes(5000))
    trace = replay(path)
    assert (trace.events, trace.complete) == (3 if lost == 16 else 2, False)


def test_later_descriptions_update_and_unknown_parts_are_skipped(path):
    later = chunk(b"INFO", b'{"device": 2, "rank": null, "new": []}')
    path.write_bytes(traces.trace([], complete=False, rank=2) + chunk(b"NEW!", b"?") + later)
    process = replay(path).process
    assert (process.rank, process.device) == (2, 2)


GOOD = chunk(b"EVTS", event(5, ALLOCATE, 512))


def after_a_good_event(*events):
    return HEADER + GOOD + chunk(b"EVTS", b"".join(events))


def with_origin_and_weight(*fields):
    return HEADER_2 + chunk(b"EVTS", event(5, ALLOCATE, 512) + struct.pack("<If", *fields))


BAD_FILES = {
    "byte 0: not an rmm_ext trace": b"Thread,Time,Action\n",
    "gunzip": gzip.compress(HEADER),
    "binary mode": HEADER.replace(b"\r\n", b"\n") + GOOD,
    "byte 12: .* version 4.* Upgrade": HEADER[:12] + struct.pack("<I", 4),
    "byte 68: .* fails its checksum": HEADER + GOOD + GOOD[:-9] + b"!" + GOOD[-8:],
    "byte 68: .* whole number of events": after_a_good_event(b"123"),
    "byte 120: .* unknown kind": after_a_good_event(event(5, FREE, 1), event(5, 9, 1)),
    "byte 84: .* order": after_a_good_event(event(4, FREE, 1)),
    "byte 84: .* device": after_a_good_event(event(5, FREE, 1, device=256)),
    "byte 84: .* 16 TiB": after_a_good_event(event(5, ALLOCATE, 1 << 44)),
    "events 0 to 99: .* 1 PiB": traces.trace(
        [event(5, ALLOCATE, (1 << 44) - 1, address) for address in range(100)]
    ),
    "byte 16: .* 16 MiB limit": HEADER + chunk(b"EVTS", bytes(16 * MIB + 20))[:16],
    "byte 16: .* 1 MiB limit": HEADER + chunk(b"INFO", b"{}" + b" " * MIB),
    "byte 16: .* JSON object": HEADER + chunk(b"INFO", b"[" * 100_000),
    "byte 16: .* 'rank'": traces.trace([], rank="<b>"),
    "byte 16: .* 'host'": traces.trace([], host=7),
    "byte 16: .* unknown frame": HEADER_2 + traces.origin_chunk([0]),
    "byte 16: .* origin is cut short": HEADER_2 + chunk(b"ORGN", b"\xff" * 8),
    "byte 32: .* unknown origin": with_origin_and_weight(1, 1),
    "byte 32: .* weight": with_origin_and_weight(0, float("nan")),
    "byte 16: .* earlier events is misplaced": HEADER_2 + chunk(b"PAST", b"123"),
    "byte 16: .* earlier events is out of range": HEADER_2 + chunk(b"PAST", bytes(120)),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_errors_name_the_file_and_the_place(path, message):
    path.write_bytes(BAD_FILES[message])
    with pytest.raises(TraceError, match=message) as error:
        replay(path)
    assert str(error.value).startswith(f"{path}: ")
