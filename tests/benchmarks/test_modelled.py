"""A replay must give the modelled time that running the program gives."""

import pytest
import torch
import torch._dynamo  # optimisers import it, which would take seconds in each process
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import simcuda
from benchmarks import allocators, machine, published
from benchmarks.measure import memory, modelled, recording
from benchmarks.workloads.sequence import Action, Sequence
from support import ROOT
from support.forking import in_fork

pytestmark = pytest.mark.simulated(devices=1)


def program():
    """FSDP2's streams, a loader's, growing batches and each kind of wait on the host."""
    torch.distributed.init_process_group("fake", rank=0, world_size=8, store=FakeStore())
    mesh = torch.distributed.init_device_mesh("cuda", (8,))
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, device="cuda") for _ in range(2)))
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    for rows in (2048, 4096, 8192, 16384):
        with torch.cuda.stream(side):
            batch = torch.randn(rows, 4096, device="cuda")
        main.wait_stream(side)
        batch.record_stream(main)
        loss = model(batch).sum()
        forward = main.record_event()
        loss.backward()
        loss.item() if rows == 4096 else forward.synchronize()
        del batch, loss
        yield


def record(path, program=program):
    recording.record_steps(program).save(path)


def run(allocator, clock):
    machine.choose_clock(clock)
    allocators.install(allocator)
    steps = program()
    next(steps)
    torch.cuda.synchronize()
    start = simcuda.clock()
    count = sum(1 for _ in steps)
    torch.cuda.synchronize()
    return (simcuda.clock() - start) / count


@pytest.mark.timeout(900)
def test_a_replay_takes_as_long_as_the_program(tmp_path):
    in_fork(record, path := tmp_path / "program.npy")
    recorded = set(Sequence.load(path, with_work=True).events["action"])
    assert set(Action) - recorded <= {
        Action.ALLOCATE_BUFFER,
        Action.FREE_BUFFER,
        Action.AWAIT_DEVICE,
        Action.EMPTY_CACHE,
        Action.BEGIN_CAPTURE,
        Action.END_CAPTURE,
    }
    for allocator, clock in [(allocators.DEFAULT, "overlapping"), (allocators.OURS, "blocking")]:
        replayed = in_fork(modelled.measure, allocator, path, clock, None, 1)
        # A fence has an event for each stream that was made, and a replay makes only those in use.
        assert replayed["step_seconds"] == pytest.approx(in_fork(run, allocator, clock), rel=5e-4)
        if allocator == allocators.DEFAULT:  # which adds none to the program's own
            assert replayed["host_waits"] == replayed["stream_waits"] == 0
    with pytest.raises(MemoryError):
        in_fork(modelled.measure, allocators.DEFAULT, path, "blocking", 64 << 20, 1)


def graphs():
    """Two graphs share 40 MiB and a third has its own. The cache of 100 MiB goes back at once."""
    shared, kept = torch.cuda.graph_pool_handle(), []
    for pool in (shared, shared, None):
        torch.empty(100 << 20, dtype=torch.uint8, device="cuda")
        kept.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(kept[-1], pool=pool):
            torch.zeros(40 << 20, dtype=torch.uint8, device="cuda")
        yield


def test_a_replay_has_the_graph_pools_and_empties_the_cache(tmp_path):
    path = tmp_path / "graphs.npy"
    in_fork(record, path, graphs)
    held = in_fork(memory.measure, allocators.DEFAULT, path)["held_by_step"]
    assert [size >> 20 for size in held] == [100, 140, 140]
    assert in_fork(modelled.measure, allocators.DEFAULT, path, "blocking", None, 1)["calls"] == 2.5


@pytest.mark.slow
@pytest.mark.simulated(clock="overlapping", gib=96)
def test_the_manual_says_how_far_the_model_is_from_a_published_figure():
    speed = published.modelled_tokens_a_second()
    ratio = speed / published.PUBLISHED_TOKENS_A_SECOND
    assert f"{ratio:.2f} times as fast" in (ROOT / "docs" / "simulator.md").read_text()
