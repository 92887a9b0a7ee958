"""Graph captures that another library begins, of which nobody tells the pool."""

import pytest
import rmm
import torch
from cuda.bindings import driver

import rmm_ext
import simcuda
from core.helpers import on
from pytorch.helpers import MIB, block, overlap, span, use_ours
from support.driver import Mode, in_thread, new_stream, ok

pytestmark = pytest.mark.simulated(devices=1, gib=8)


def allocate_in_every_way():
    """Borrows between streams, moves pages and reuses addresses, each of which takes a fence."""
    for stream in (torch.cuda.Stream(), torch.cuda.current_stream()) * 6:
        with torch.cuda.stream(stream):
            blocks = [block(48 * MIB) for _ in range(8)]
            del blocks[::2]
            block(150 * MIB + 2 * MIB * simcuda.mappings() % (64 * MIB))
            blocks += [block(MIB) for _ in range(50)]
            del blocks


@pytest.mark.parametrize("mode", ["GLOBAL", "THREAD_LOCAL", "RELAXED"])
@pytest.mark.parametrize("kind", ["own", "blocking", "torch"])
def test_a_capture_survives_allocations_on_another_thread(kind, mode):
    use_ours()
    with torch.cuda.stream(torch.cuda.Stream()):
        block(64 * MIB)
    streams = {
        "own": new_stream,
        "blocking": lambda: simcuda.create_stream(blocking=True),
        "torch": lambda: torch.cuda.Stream().cuda_stream,
    }
    theirs = streams[kind]()
    rmm.DeviceBuffer(size=32 * MIB, stream=on(theirs))
    ok(driver.cuStreamBeginCapture(theirs, getattr(Mode, f"CU_STREAM_CAPTURE_MODE_{mode}")))
    in_thread(allocate_in_every_way)
    assert ok(driver.cuStreamEndCapture(theirs))


def test_streams_go_on_sharing_during_it():
    use_ours()
    with torch.cuda.stream(torch.cuda.Stream()):
        first = span(block(64 * MIB))
    ok(driver.cuStreamBeginCapture(theirs := new_stream(), Mode.CU_STREAM_CAPTURE_MODE_RELAXED))
    assert span(block(64 * MIB)) == first
    assert ok(driver.cuStreamEndCapture(theirs))


@pytest.mark.simulated(devices=1, gib=8, lazy=True)
@pytest.mark.parametrize("make", [torch.cuda.Stream, lambda: torch.Stream("cuda")])
def test_a_stream_that_only_reads_is_still_waited_for_as_fsdp2_needs(make):
    use_ours()
    owner, reader = torch.cuda.Stream(), make()
    with torch.cuda.stream(owner):
        gradient = block(64 * MIB)
    freed = span(gradient)
    handle = torch.cuda.Stream(
        stream_id=reader.stream_id, device_index=0, device_type=1
    ).cuda_stream
    simcuda.enqueue(handle, *freed)
    del gradient
    early = block(64 * MIB)
    simcuda.finish(handle)
    assert (overlap(span(early), freed), span(block(64 * MIB))) == (False, freed)


def test_what_is_freed_in_the_capture_is_kept_until_the_graph_dies():
    use_ours()
    torch.cuda.synchronize()
    ok(driver.cuStreamBeginCapture(theirs := new_stream(), Mode.CU_STREAM_CAPTURE_MODE_RELAXED))
    scratch = rmm.DeviceBuffer(size=64 * MIB, stream=on(theirs)).ptr, 64 * MIB
    graph = ok(driver.cuStreamEndCapture(theirs))
    executable = ok(driver.cuGraphInstantiate(graph, 0))
    ok(driver.cuGraphDestroy(graph))
    assert not overlap(span(block(64 * MIB)), scratch)
    rmm_ext.trim()
    assert simcuda.used(0) == 64 * MIB
    ok(driver.cuGraphExecDestroy(executable))
    rmm_ext.trim()
    assert simcuda.used(0) == 0
