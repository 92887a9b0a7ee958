"""Snapshots that PyTorch's own allocator writes, against what it and our pool really held."""

import gzip
import json
import os
import pickle
import random

import pytest
import torch

import rmm_ext
from rmm_ext._base.sizes import format_bytes
from rmm_ext._trace.snapshot import replay_snapshot
from snapshots.snapshots import MIB, note, report
from traces import healthy

pytestmark = pytest.mark.simulated(devices=2, gib=4)


def tensor(size, device=0):
    return torch.empty(size, dtype=torch.uint8, device=device)


def steps(allocate):
    draw, live = random.Random(0), {}
    for _ in range(400):
        live[draw.randrange(12)] = allocate(int(2 ** draw.uniform(10, 27)))
    return live


def dumped(folder):
    torch.cuda.memory._dump_snapshot(folder / "job.pickle")
    return replay_snapshot(folder / "job.pickle", "job")


@pytest.mark.parametrize("expandable", [False, True])
def test_both_figures_are_what_the_allocators_hold(tmp_path, monkeypatch, expandable):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", f"expandable_segments:{expandable}")
    torch.cuda.memory._record_memory_history(stacks="python")
    steps(tensor)
    torch.cuda.empty_cache()
    trace = dumped(tmp_path)
    assert trace.usages[0].peak_held_bytes == torch.cuda.max_memory_reserved()

    import rmm

    rmm_ext.reinitialize()
    steps(lambda size: rmm.DeviceBuffer(size=size))
    ours = rmm_ext.stats()
    assert trace.usages[0].peak.live_bytes == ours.peak_live_bytes
    assert f"would hold {format_bytes(ours.peak_held_bytes)} (" in note(trace, "replay")


def test_each_form_that_people_pass_on_gives_the_same_report(tmp_path, capsys):
    torch.cuda.memory._record_memory_history(stacks="python")
    steps(tensor)
    taken = torch.cuda.memory._snapshot()
    forms = {
        "a.pickle": pickle.dumps(taken),
        "pickle.json": pickle.dumps(taken),
        "a.json": json.dumps(taken).encode(),
        "windows.json": json.dumps(taken, indent=1).replace("\n", "\r\n").encode("utf-16"),
        "a.html": torch.cuda._memory_viz.trace_plot(taken).encode(),
    }
    forms |= {f"{name}.gz": gzip.compress(content) for name, content in forms.items()}
    reports = set()
    for name, content in forms.items():
        (tmp_path / name).write_bytes(content)
        out = report(capsys, "--json", tmp_path / name)
        reports.add(out.replace(name, ""))
    [out] = reports
    assert json.loads(out)["processes"][0]["peak_held_bytes"] == torch.cuda.max_memory_reserved()


@pytest.mark.parametrize(("warm_up", "accumulated"), [(0, 0), (2, 0), (0, 2)])
def test_would_hold_is_true_of_the_job_once_it_repeats(tmp_path, warm_up, accumulated):
    def train(steps):
        for _ in range(steps):
            for _ in range(accumulated):
                job.accumulate()
            job.train(512)

    if not (child := os.fork()):  # before CUDA starts, since a process has one allocator
        try:
            rmm_ext.setup()
            job = healthy.Job(layers=6)
            train(20)
            (tmp_path / "stats").write_text(json.dumps(vars(rmm_ext.stats())))
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    torch.cuda.memory._record_memory_history(stacks="python")
    job = healthy.Job(layers=6)
    train(warm_up + 1)
    text = note(trace := dumped(tmp_path), "replay")
    assert ("If the job repeats" in text) == (warm_up == 0)
    real = json.loads((tmp_path / "stats").read_text())
    [usage] = trace.usages
    assert f"would hold {format_bytes(usage.would_hold_bytes)}" in text
    assert usage.would_be_live_bytes == pytest.approx(real["peak_live_bytes"], rel=0.02)
    assert usage.would_hold_bytes == pytest.approx(real["peak_held_bytes"], rel=0.1)


def test_optimizer_steps_come_from_the_annotations(tmp_path, capsys):
    torch.cuda.memory._record_memory_history(context=None)  # no stacks
    job, kept = healthy.Job(), []
    for _ in range(6):
        job.train()
        kept.append(tensor(16 * MIB))
    dumped(tmp_path)
    assert "grows by 16.00 MiB a step" in report(capsys, tmp_path / "job.pickle")


def test_a_full_ring_with_streams_a_graph_and_two_devices(tmp_path):
    kept = [tensor(100 * MIB, 1)]
    torch.cuda.memory._record_memory_history(max_entries=200, stacks="python")
    steps(tensor)
    torch.cuda.reset_peak_memory_stats()
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor(700 * MIB).record_stream(torch.cuda.default_stream())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tensor(1500 * MIB)
    kept.append(tensor(1000 * MIB))
    trace = dumped(tmp_path)
    assert [usage.final_live_bytes for usage in trace.usages] == [
        torch.cuda.memory_allocated(device) for device in (0, 1)
    ]
    assert trace.usages[0].peak_held_bytes == torch.cuda.max_memory_reserved(0)
    assert "disagree" not in note(trace, "partial")
    assert "would have held 2.4" in note(trace, "replay")  # the graph's 1500 MiB stay


@pytest.mark.parametrize(("leaks", "max_entries"), [(True, 10**6), (True, 400), (False, 400)])
def test_the_verdict_names_the_line(tmp_path, capsys, leaks, max_entries):
    def keep():
        return torch.empty(4 * MIB, device="cuda")

    torch.cuda.memory._record_memory_history(max_entries=max_entries, stacks="python")
    kept = [tensor(500 * MIB)]
    for _ in range(100):
        kept[len(kept) if leaks else 1 :] = [keep()]
        [tensor(50 * MIB) for _ in range(3)]
    dumped(tmp_path)
    out = report(capsys, tmp_path / "job.pickle", "-o", "/dev/null").replace(str(tmp_path), "")
    _, is_leak, verdict = out.partition("leak")
    assert bool(is_leak) == leaks
    if leaks:
        place = verdict.partition("test_snapshots_from_torch.py:")[2]
        assert place.startswith(f"{keep.__code__.co_firstlineno + 1} in keep")
