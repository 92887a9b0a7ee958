import pickle
import time

import pytest
import rmm
import torch
from torch.cuda import _memory_viz, memory

from pytorch.helpers import (
    MIB,
    block,
    functions,
    leaving_cuda_alone,
    same_under_both,
    trace,
    use_ours,
)

with leaving_cuda_alone():
    import torch._inductor  # or torch 2.10 spends seconds on it in each fork's first snapshot

pytestmark = pytest.mark.gpu


def make_weights():
    return block(3 * MIB + 1)


def workload():
    weights, scratch = make_weights(), block(40 * MIB)
    del scratch
    with torch.cuda.stream(torch.cuda.Stream()):
        small = block(700)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = block(5 * MIB).zero_()
    torch.cuda.empty_cache()
    return weights, small, graph, output


@pytest.mark.parametrize("context", [None, "state", "alloc", "all"])
def test_the_trace_has_pytorchs_events_sizes_and_stacks(context):
    def scenario():
        memory._record_memory_history(context=context, stacks="python")
        _kept = workload()
        return [(e["action"], e["size"], "workload" in functions(e)) for e in trace()]

    assert ("alloc", 40 * MIB, context in ("alloc", "all")) in same_under_both(scenario)


def test_a_snapshot_has_pytorchs_fields(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # as ours always are

    def scenario():
        memory._record_memory_history(stacks="python")
        _kept = make_weights()
        snapshot = memory._snapshot()
        segment, settings = snapshot["segments"][0], snapshot["allocator_settings"]
        return (set(snapshot), set(segment), set(segment["blocks"][0]), set(trace()[0]), settings)

    same_under_both(scenario)


def test_pytorchs_viewer_reads_the_dump(resource, tmp_path):
    use_ours(**resource)
    memory._record_memory_history(stacks="python")
    _kept = workload()
    memory._dump_snapshot(tmp_path / "dump.pickle")
    snapshot = pickle.loads((tmp_path / "dump.pickle").read_bytes())
    assert "total_allocated: 8.0MiB" in _memory_viz.segsum(snapshot)
    assert "40.0MiB" in _memory_viz.trace(snapshot)
    assert "make_weights" in _memory_viz.memory(snapshot, format_flamegraph=str)
    assert "make_weights" in _memory_viz.segments(snapshot, format_flamegraph=str)
    assert "<html>" in _memory_viz.trace_plot(snapshot)


def test_segments_add_up_to_the_statistics_and_to_the_trace(resource):
    """The interactive viewer replays the trace against the segments, so the two must agree."""
    use_ours(**resource)
    memory._record_memory_history(stacks="python")
    _kept = workload()
    segments, reserved, allocated = torch.cuda.memory_snapshot(), set(), 0

    def units(address, size):
        return set(range(address // 512, -(-(address + size) // 512)))

    for entry in trace(("segment_alloc", "segment_map", "segment_free", "segment_unmap", "alloc")):
        extent = units(entry["addr"], entry["size"])
        if entry["action"] in ("segment_alloc", "segment_map"):
            assert not extent & reserved
            reserved |= extent
        else:
            assert extent <= reserved
            reserved -= set() if entry["action"] == "alloc" else extent
    assert reserved == set().union(*(units(s["address"], s["total_size"]) for s in segments))
    for segment in segments:
        assert sum(part["size"] for part in segment["blocks"]) == segment["total_size"]
        allocated += segment["allocated_size"]
    assert allocated == torch.cuda.memory_allocated()
    assert sum(s["total_size"] for s in segments) == torch.cuda.memory_reserved()


def test_another_librarys_block_is_shown_as_taken_but_not_as_a_tensor():
    use_ours()
    tensor, buffer = block(4 * MIB), rmm.DeviceBuffer(size=4 * MIB)
    states = {b["address"]: b["state"] for s in torch.cuda.memory_snapshot() for b in s["blocks"]}
    assert states[tensor.data_ptr()] == "active_allocated"
    assert states[buffer.ptr] == "active_pending_free"


def test_the_trace_keeps_the_newest_entries_with_wall_clock_times(either_allocator):
    memory._record_memory_history(max_entries=4, stacks="python")
    _kept = [block(size) for size in range(1, 11)]
    entries = trace()
    assert [entry["size"] for entry in entries] == [7, 8, 9, 10]
    assert abs(entries[-1]["time_us"] / 1e6 - time.time()) < 60


def test_history_can_be_cleared_and_stopped(either_allocator):
    memory._record_memory_history(stacks="python")
    block(1)
    memory._record_memory_history(stacks="python", clear_history=True)
    block(2)
    assert [entry["size"] for entry in trace()] == [2, 2, 2]
    assert torch._C._cuda_isHistoryEnabled()
    memory._record_memory_history(None)
    block(3)
    assert trace() == []
    assert not torch._C._cuda_isHistoryEnabled()


def test_running_out_of_memory_is_in_the_trace(either_allocator):
    memory._record_memory_history(stacks="python")
    with pytest.raises(torch.OutOfMemoryError):
        block(2**42)
    assert [(entry["action"], entry["size"]) for entry in trace()] == [("oom", 2**42)]


def test_the_profiler_shows_allocations(resource):
    def scenario():
        block(1)
        activities = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
            kept = block(20 * MIB)
            block(1000)
            del kept
        events = profile.profiler.kineto_results.events()
        empty = next(row for row in profile.key_averages() if row.key == "aten::empty")
        return [e.nbytes() for e in events if e.name() == "[memory]"], empty.device_memory_usage

    sizes, by_empty = same_under_both(scenario, **resource)
    assert sizes == [20 * MIB, 1024, -1024, -20 * MIB]
    assert by_empty == 20 * MIB + 1024
