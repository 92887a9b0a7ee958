"""What `report` makes of the snapshots that people have."""

import json
import random
import time

import pytest

from rmm_ext._base.sites import Frame
from rmm_ext._trace.format.events import Origin
from rmm_ext._trace.report import page
from rmm_ext._trace.report.summary import summarize
from rmm_ext._trace.snapshot import estimate, replay_snapshot
from rmm_ext._trace.snapshot.origins import Origins
from snapshots.snapshots import (
    GIB,
    MIB,
    block,
    entry,
    failure,
    frame,
    note,
    report,
    segment,
    snapshot,
    stack,
    trace_of,
    write,
)
from support import no_driver, run_python


def passing(address, size, stream=0):
    return [entry(action, address, size, stream) for action in ("alloc", "free_completed")]


@pytest.mark.parametrize("seed", range(8))
def test_a_history_may_start_anywhere(tmp_path, seed):
    """Each block has a segment of its own, which outlives it for a while."""
    draw, live, held, history, totals = random.Random(seed), {}, {}, [], [(0, 0)]
    grow, shrink = [("segment_alloc", "segment_free"), ("segment_map", "segment_unmap")][seed % 2]
    for _ in range(300):
        address = draw.randrange(1, 20) * GIB
        if address not in held:
            held[address] = draw.randrange(1, 50) * 2 * MIB
            history.append(entry(grow, address, held[address]))
        elif address in live:
            history.append(entry("free_requested", address, live[address]))
            totals.append(totals[-1])
            history.append(entry("free_completed", address, live.pop(address)))
        elif draw.random() < 0.7:
            live[address] = draw.randrange(1, held[address])
            history.append(entry("alloc", address, live[address]))
        else:
            history.append(entry(shrink, address, held.pop(address)))
        totals.append((sum(-(-n // 512) * 512 for n in live.values()), sum(held.values())))
    end = [segment(a, n, *([block(a, live[a])] if a in live else [])) for a, n in held.items()]
    start = draw.randrange(len(history) - 20)
    trace = trace_of(tmp_path, end, history[start:])
    [usage] = trace.usages
    assert usage.peak.live_bytes == max(live for live, _ in totals[start:])
    assert usage.peak_held_bytes == max(held for _, held in totals[start:])
    assert usage.final_live_bytes == totals[-1][0]
    assert "disagree" not in note(trace, "partial")


def test_it_needs_no_driver_and_imports_no_torch(tmp_path):
    path = write(tmp_path, snapshot([segment(GIB, GIB)], passing(GIB, 512 * MIB)))
    code = (
        "import sys; sys.modules['torch'] = None; from rmm_ext._cli import main; "
        "sys.exit(main(sys.argv[1:]))"
    )
    out = " ".join(run_python("-c", code, "report", path, env=no_driver()).stdout.split())
    assert "PyTorch held 1.00 GiB for 512.00 MiB live" in out
    assert "rmm_ext would hold 512.00 MiB (50.0% less)" in out
    assert "1.00 GiB cached when the history starts" in out
    assert "rmm_ext would hold 512.00 MiB" in (tmp_path / "report.html").read_text()


def test_without_rmm_only_the_replay_is_left_out(tmp_path):
    path = write(tmp_path, snapshot([segment(GIB, GIB, block(GIB, GIB, stack(7)))]))
    code = (
        "import sys; sys.modules['rmm_ext._native'] = None; from rmm_ext._cli import main; "
        "sys.exit(main(sys.argv[1:]))"
    )
    out = " ".join(run_python("-c", code, "report", path).stdout.split())
    assert "Not replayed" in out
    assert "train.py:7" in out


def test_no_gain_and_a_loss_are_told_too(tmp_path):
    exact = [segment(GIB, 512 * MIB)], passing(GIB, 512 * MIB)
    assert "would hold 512.00 MiB (no gain)" in note(trace_of(tmp_path, *exact), "replay")
    tight = [segment(GIB, MIB)], passing(GIB, MIB)
    assert "would hold 2.00 MiB (100.0% more)" in note(trace_of(tmp_path, *tight), "replay")


def test_a_folder_of_json_and_pages_gives_only_its_snapshots(tmp_path, capsys):
    write(tmp_path, json.dumps(snapshot([segment(GIB, GIB)])).encode(), "rank0.json")
    write(tmp_path, b'{"layers": 12}', "config.json")
    for _ in range(2):  # the second time, the report's own page is there too
        assert report(capsys, tmp_path).count("PyTorch held") == 1


def test_streams_give_a_range(tmp_path):
    history = passing(GIB, GIB) + passing(4 * GIB, GIB, stream=0x55AA_0000_1230)
    trace = trace_of(tmp_path, [segment(GIB, GIB), segment(4 * GIB, GIB)], history)
    assert "would hold 1.00 GiB to 2.00 GiB (50.0% less to no gain)" in note(trace, "replay")


def test_the_replay_empties_the_cache_where_the_program_did(tmp_path):
    history = []
    for stream in range(4):
        history += [entry("segment_alloc", GIB, GIB), *passing(GIB, GIB, stream=stream)]
        history.append(entry("segment_free", GIB, GIB))
    assert "would hold 1.00 GiB (no gain)" in note(trace_of(tmp_path, [], history), "replay")


def test_a_private_pool_keeps_its_segments(tmp_path):
    """Its address was the default pool's before."""
    history = [*passing(GIB, 512 * MIB), entry("segment_free", GIB, GIB)]
    history += [entry("segment_alloc", GIB, GIB), *passing(GIB, 256 * MIB)]
    history += [entry("segment_alloc", 4 * GIB, GIB), *passing(4 * GIB, GIB)]
    for pool, held in [((0, 0), "1.00 GiB"), ((1, 0), "2.00 GiB")]:
        end = [segment(GIB, GIB, segment_pool_id=pool), segment(4 * GIB, GIB)]
        assert f"would hold {held}" in note(trace_of(tmp_path, end, history), "replay")


@pytest.mark.parametrize(
    ("size", "free", "outcome"),
    [(900, 10, "would have served"), (1100, 10, "would also have refused"), (900, 5000, None)],
)
def test_whether_a_failed_request_would_have_fitted(tmp_path, size, free, outcome):
    end = [segment(n * GIB, GIB, block(n * GIB, 512 * MIB)) for n in (1, 2)]
    trace = trace_of(tmp_path, end, [failure(size * MIB, free * MIB)])
    assert trace.usages[0].last_failure.requested_bytes == size * MIB
    assert trace.process.gpus[0].capacity == (outcome and 2 * GIB + free * MIB)
    assert (outcome in note(trace, "replay")) if outcome else "failed" not in note(trace, "replay")


def test_a_replay_that_takes_too_long_leaves_the_rest(tmp_path, monkeypatch):
    """More devices buy a small file no more time."""

    def work(*_):
        deadline = time.process_time() + 0.09  # which the time of all devices together would cover
        while time.process_time() < deadline:
            pass
        raise AssertionError("it was not given up")

    monkeypatch.setattr(estimate, "_BASE_SECONDS", 0.1)
    monkeypatch.setattr(estimate, "_peak_held", work)
    end = [segment(GIB, 15 << 40, device=device) for device in range(20)]
    trace = trace_of(tmp_path, end, *(passing(GIB, 15 << 40) for _ in end))
    assert note(trace, "replay").count("The replay was given up") == 20
    assert trace.usages[0].peak.live_bytes == 15 << 40


def test_devices_are_apart_and_share_a_clock(tmp_path):
    def history(size, *times):
        return [e | {"time_us": t} for e, t in zip(passing(GIB, size), times, strict=True)]

    end = [segment(GIB, GIB, device=0), segment(GIB, GIB, device=2)]
    trace = trace_of(tmp_path, end, history(MIB, 5000, 4990), [], history(2 * MIB, 2000, 9000))
    found = [(usage.device, usage.peak.live_bytes, usage.peak.time) for usage in trace.usages]
    assert found == [(0, MIB, 3_000_000), (2, 2 * MIB, 0)]


def test_only_devices_without_times_count_events(tmp_path):
    timed = [e | {"time_us": 10**6 * n} for n, e in enumerate(passing(GIB, MIB), start=5)]
    end = [segment(GIB, GIB, device=device) for device in range(2)]
    rows = summarize([trace_of(tmp_path, end, timed, passing(GIB, MIB))]).rows
    charts = page.chart_data(rows, rows)["timelines"]
    assert [(chart["tick"], chart["until"]) for chart in charts] == [("s", 1), ("events", 2)]


def test_a_block_is_live_until_its_free_completes(tmp_path):
    history = [entry("alloc", GIB, MIB), entry("free_requested", GIB, MIB), *passing(2 * GIB, MIB)]
    end = [segment(GIB, 2 * GIB, block(GIB, MIB, state="active_pending_free"))]
    trace = trace_of(tmp_path, end, [*history, entry("snapshot", 0, 0), {"action": "new"}])
    assert (trace.usages[0].peak.live_bytes, trace.usages[0].final_live_bytes) == (2 * MIB, MIB)
    assert "disagree" not in note(trace, "partial")
    skipped = trace_of(tmp_path, [segment(GIB, GIB)], history[:2])
    assert skipped.usages[0].final_live_bytes == 0
    assert "disagree" in note(trace_of(tmp_path, [segment(GIB, GIB)], history[:1]), "partial")


def test_each_form_without_a_history_names_its_lines(tmp_path, capsys):
    blocks = [block(GIB, 300 * MIB, stack(7)), block(GIB + 300 * MIB, MIB, state="inactive")]
    old = {"size": 300 * MIB, "state": "active_allocated", "history": [{"frames": stack(7)}]}
    end = [segment(GIB, GIB, *blocks)]
    for content in (snapshot(end, []), {"segments": end}, end, [segment(GIB, GIB, old)]):
        out = report(capsys, write(tmp_path, content))
        assert "train.py:7" in out
        assert "PyTorch held 1.00 GiB for 300.00 MiB live" in out
        assert "there is no history" in out
        assert "unknown: job.pickle, GPU 0: one moment cannot tell whether it grows" in out
        assert "fits" not in out
    assert "no events" in report(capsys, write(tmp_path, snapshot([], [])))


def test_a_history_of_one_entry_tells_nothing_of_growth(tmp_path, capsys):
    end = [segment(GIB, GIB, block(GIB, 300 * MIB, stack(7)))]
    out = report(capsys, write(tmp_path, snapshot(end, passing(GIB + 300 * MIB, MIB))))
    assert "unknown: job.pickle" in out and "too short to show a leak" in out
    out = report(capsys, write(tmp_path, snapshot(end, [failure(GIB, 0)])))
    assert "too large: job.pickle" in out and "a leak or a spike would look the same" in out
    whole = [entry("alloc", GIB, 300 * MIB, frames=stack(7))]
    out = report(capsys, write(tmp_path, snapshot(end, whole)))
    assert "unknown: job.pickle, GPU 0: the recording shows nothing that repeats" in out


def test_a_headline_names_a_line_if_there_is_one(tmp_path, capsys):
    older = block(GIB, 900 * MIB)
    end = [segment(GIB, GIB, older, block(GIB + 900 * MIB, 100 * MIB, stack(7)))]
    out = report(capsys, write(tmp_path, end))
    assert "1000.00 MiB, 10% of it at train.py:7 in step (90% has no stack)." in out
    assert "It had 900.00 MiB." in report(capsys, write(tmp_path, [segment(GIB, GIB, older)]))


def test_the_page_has_the_replay_of_each_of_eight_gpus(tmp_path):
    end = [segment(GIB, GIB, block(GIB, MIB), device=device) for device in range(8)]
    html = page.render(summarize([trace_of(tmp_path, end)]))
    assert html.count("rmm_ext would hold") == 8 and "The terminal has 4 more." in html


def test_missing_stacks_are_pointed_out(tmp_path):
    assert "no stacks" in note(trace_of(tmp_path, [segment(GIB, GIB)], passing(GIB, 9)), "partial")
    history = [entry("free_completed", GIB, GIB), entry("alloc", GIB, MIB, frames=stack(1))]
    trace = trace_of(tmp_path, [segment(GIB, GIB, block(GIB, MIB))], history)
    assert "1.00 GiB in blocks older than the history" in note(trace, "partial")


def test_python_frames_and_the_node_are_picked_from_among_cpp():
    python = [
        Frame("C:\\job\\train.py", 3, "forward"),
        Frame("<ipython-input-4-9f>", 2, "<cell line: 1>"),
        Frame("/env/bin/torchrun", 8, "<module>"),
    ]
    native = [
        frame("", 0, "dynamo__custom_eval_frame"),
        frame("??", 0, "torch::autograd::generated::MmBackward0::apply(std::vector<at::Tensor>&&)"),
        frame("/usr/include/c++/9/thread", 60, "std::thread::_M_run()"),
        frame("/src/Include/cpython/abstract.h", 114, "_PyObject_VectorcallTstate"),
        frame("./x86_64/clone3.S", 81, "__clone3"),
    ]
    origins, frames = Origins(), native + [frame(*place) for place in python] + native
    copy = [dict(found) for found in frames]
    assert origins.number(frames) == origins.number(copy) == 1
    assert list(origins.numbers) == [Origin(), Origin(tuple(python), "MmBackward0")]


def test_gradients_summed_between_nodes_belong_to_the_backward_pass():
    engine = frame("??", 0, "torch::autograd::Engine::evaluate_function(std::shared_ptr<Task>&)")
    node = frame("??", 0, "torch::autograd::AccumulateGrad::apply(std::vector<at::Tensor>&&)")
    origins, stacks = Origins(), [[node, engine], [engine]]
    assert [origins.number(frames) for frames in stacks] == [1, 2]
    assert [origin.node for origin in origins.numbers] == ["", "AccumulateGrad", "autograd"]


def test_names_stay_text(tmp_path, capsys):
    frames = [frame("/job/<script>alert(1)</script>\x1b[2J\ud800.py", 1, "[bold]<b>")]
    path = write(tmp_path, [segment(GIB, GIB, block(GIB, GIB, frames))], "<i>\x1b.pickle")
    out = report(capsys, path)
    assert "\x1b" not in out
    assert "[bold]<b>" in out
    page = (tmp_path / "report.html").read_text()
    assert [text for text in ("<script>alert", "[bold]<b>", "<i> .pickle") if text in page] == []


def test_files_are_found_by_folder_suffix_or_content(tmp_path, capsys):
    content = [segment(GIB, GIB, block(GIB, GIB))]
    for folder in "ab":
        (tmp_path / folder).mkdir()
        write(tmp_path / folder, content, "rank0.PICKLE")
    write(tmp_path / "a", content, "rank1.pkl")
    out = report(capsys, tmp_path / "a", tmp_path / "b", write(tmp_path, content, "dump"))
    for name in ("a/rank0.PICKLE", "b/rank0.PICKLE", "rank1.pkl", "dump"):
        assert f"{name}, GPU 0: PyTorch held" in out
    assert replay_snapshot(tmp_path / "dump", "dump").complete
