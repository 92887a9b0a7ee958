"""Files that are cut, foreign, too large, or small but costly."""

import collections
import copy
import gzip
import json
import os
import pickle
import random

import pytest

from rmm_ext._cli import main
from rmm_ext._trace.format.reader import TraceError
from rmm_ext._trace.snapshot import loading, replay_snapshot, tables
from snapshots.snapshots import (
    GIB,
    MIB,
    block,
    entry,
    failure,
    frame,
    page_of,
    segment,
    snapshot,
    stack,
    trace_of,
    write,
)

GOOD = snapshot(
    [segment(GIB, GIB, block(GIB, MIB, stack(1)), segment_pool_id=(0, 1), stream=0)],
    [entry("segment_alloc", GIB, GIB), entry("alloc", GIB, MIB, time_us=5), failure(GIB, MIB)],
)
WHOLE = pickle.dumps(GOOD)
SHARED = segment(GIB, GIB, block(GIB, MIB))
REFUSED = {
    "empty": (b"", "is empty"),
    "text": (b"op,id\n", "not a PyTorch memory snapshot"),
    "gzip twice": (gzip.compress(gzip.compress(WHOLE)), "gunzip"),
    "gzip cut": (gzip.compress(WHOLE)[:-9], "gzip file is damaged or cut short"),
    "gzip of a global": (gzip.compress(pickle.dumps(collections.OrderedDict())), "the global"),
    "gzip of a costly pickle": (gzip.compress(b"\x80\x04Nr\xff\xff\xff\x7f."), "more memory"),
    "json cut": (json.dumps(GOOD).encode()[:-9], "JSON is damaged or cut short"),
    "json nested": (b"[" * 100_000, "JSON is damaged"),
    "json of other data": (b'{"loss": [1.0]}', "not a PyTorch memory snapshot"),
    "other page": (b"<!doctype html><p>Hello", "without a whole snapshot"),
    "page cut": (page_of(WHOLE)[:-60], "without a whole snapshot"),
    "page of a global": (page_of(pickle.dumps(collections.OrderedDict())), "the global"),
    "annotation": (GOOD | {"external_annotations": [{"stage": "END"}]}, "external_annotations"),
    "checkpoint": (b"PK\x03\x04....", "torch.save"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "cut": (WHOLE[:-9], "cut short"),
    "cut at a full stop": (WHOLE[: WHOLE.index(b".py") + 1], "cut short"),
    "other data": ({"loss": [1.0]}, "not a PyTorch memory snapshot"),
    "other list": ([1, 2], "not a PyTorch memory snapshot"),
    "harmless global": (collections.OrderedDict(GOOD), "global collections.OrderedDict"),
    "field": (snapshot([], [entry("alloc", GIB, "1")]), "device_traces[0][0]"),
    "device": ([segment(GIB, GIB, device=-1)], "segments[0]"),
    "negative": (snapshot([], [entry("alloc", GIB, -1)]), "out of range"),
    "total": (snapshot([], [entry("segment_map", 0, 1 << 43)] * 2), "out of range"),
    "shared blocks": ([SHARED, SHARED], "twice"),
    "shared history": (snapshot([], *[[failure(1, 1)]] * 2), "twice"),
    "memo index": (b"\x80\x04Nr\xff\xff\xff\x7f.", "more memory"),
    "claimed length": (b"\x80\x04\x8e" + (1 << 40).to_bytes(8, "little") + b".", "more memory"),
    "key that doubles": (b"\x80\x04})" + b"2\x86" * 80 + b"Ns.", "more time"),
}


def refusal(capsys, path):
    assert main(["report", str(path)]) == 1
    assert list(path.parent.iterdir()) == [path]
    out, error = capsys.readouterr()
    assert (out, error.count("\n")) == ("", 1)
    assert str(path) in error
    return error.replace(str(path), "")


@pytest.mark.parametrize(("content", "reason"), REFUSED.values(), ids=REFUSED)
def test_a_bad_file_gets_one_clear_line(tmp_path, capsys, content, reason):
    assert reason in refusal(capsys, write(tmp_path, content))


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_no_code_runs(tmp_path, capsys, protocol):
    class Folder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    error = refusal(capsys, write(tmp_path, pickle.dumps(GOOD | {"more": Folder()}, protocol)))
    assert ("global posix.mkdir" if protocol >= 2 else "not a PyTorch") in error


def test_the_limits(tmp_path, capsys, monkeypatch):
    path = write(tmp_path, GOOD)
    monkeypatch.setattr(tables, "MAX_ENTRIES", 4)
    assert "5 entries, and the limit is 4" in refusal(capsys, path)
    os.truncate(path, loading.MAX_FILE_BYTES + 1)
    assert "the limit for a snapshot is 1 GiB" in refusal(capsys, path)


def test_the_size_limit_holds_after_unpacking(tmp_path, capsys, monkeypatch):
    path = write(tmp_path, gzip.compress(WHOLE + bytes(2 * MIB)))
    monkeypatch.setattr(loading, "MAX_FILE_BYTES", MIB)
    assert "it unpacks to more than that" in refusal(capsys, path)


@pytest.mark.timeout(60)
def test_what_is_shared_is_read_once(tmp_path):
    """Read again at each use, these would be 10**10 frames and 10**11 characters."""
    name = "x" * 10**7 + ".py"
    frames = [frame(name, line) for line in range(1, 10_001)] * 10
    history = [entry("alloc", GIB, MIB, frames=frames), entry("free_completed", GIB, MIB)] * 100_000
    [usage] = trace_of(tmp_path, [segment(GIB, GIB)], history).usages
    assert (usage.allocations, usage.peak.live_bytes) == (100_000, MIB)


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_any_wrong_value_or_byte_is_read_or_refused(tmp_path):
    draw, outcomes = random.Random(0), collections.Counter()
    values = [None, -1, 0, (1 << 63) - 1, 1 << 70, 1.5, "text", b"", [], [[]], {}, {1: 2}, (0,)]
    for turn in range(90):
        if turn % 3:
            content = copy.deepcopy(GOOD)
            holder, key = draw.choice(list(places(content)))
            holder[key] = draw.choice(values)
        else:
            at = draw.randrange(len(WHOLE))
            content = WHOLE[:at] + draw.randbytes(1) + WHOLE[at + 1 :]
        try:
            outcomes[type(replay_snapshot(write(tmp_path, content), "job")).__name__] += 1
        except TraceError:
            outcomes["refused"] += 1
    assert min(outcomes["Trace"], outcomes["refused"]) > 10
