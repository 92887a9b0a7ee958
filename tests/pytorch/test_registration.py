"""What torch's NCCL backends would register. NCCL remembers a buffer by its address."""

import ctypes

import pytest
import torch

import rmm_ext
import simcuda
from pytorch.helpers import GIB, MIB, block, span, use_ours
from rmm_ext import pause, region, resume
from rmm_ext.allocators.torch import rmm_torch_allocator

SEGMENT_ALLOC, SEGMENT_FREE = 3, 4
SIZE = ctypes.c_size_t


class Nccl2:
    """Follows the allocator as nccl2's hook does, and notes the memory behind each registration."""

    def __init__(self, probe):
        self.registers_default_pool = probe.nccl2_registers_default_pool()
        self.registered, self.faults = {}, []
        for segment in torch.cuda.memory_snapshot():
            pool = sum(segment["segment_pool_id"])
            self._hear(SEGMENT_ALLOC, segment["address"], segment["total_size"], pool)
        self._tracker = ctypes.CFUNCTYPE(None, ctypes.c_int, SIZE, SIZE, SIZE)(self._hear)
        probe.track(self._tracker)

    def _hear(self, action, address, size, pool):
        if not (pool or self.registers_default_pool):
            return
        if action == SEGMENT_ALLOC:
            if address in self.registered:
                self.faults.append("registered twice")
            self.registered[address] = size, memory_behind(address, size)
        elif action == SEGMENT_FREE:
            if address not in self.registered or address in self.stale():
                self.faults.append("unknown, or gone before its registration")
            self.registered.pop(address, None)

    def stale(self):
        found = self.registered.items()
        return [start for start, (size, memory) in found if memory_behind(start, size) != memory]

    def covers(self, tensor):
        start, size = span(tensor)
        found = self.registered.items()
        return any(low <= start and start + size <= low + length for low, (length, _) in found)


def memory_behind(address, size):
    return [simcuda.physical(address + offset) for offset in range(0, size, 2 * MIB)]


def churn():
    """Frees every other block and asks for their sum, so that our pool moves pages."""
    blocks = [block(64 * MIB) for _ in range(8)]
    del blocks[::2]
    blocks.append(block(256 * MIB))
    del blocks
    torch.cuda.empty_cache()


@pytest.mark.simulated(devices=1, mib=700)
@pytest.mark.parametrize("pool", ["virtual", "rmm"])
def test_nccl2_registers_private_pools_only_and_nothing_outlives_its_memory(probe, pool):
    use_ours(**{"pool": "rmm"} if pool == "rmm" else {})
    early, late, graph = torch.cuda.MemPool(), torch.cuda.MemPool(), torch.cuda.CUDAGraph()
    plain = [block(30 * MIB)]
    with torch.cuda.use_mem_pool(early):
        private = [block(20 * MIB)]
    nccl = Nccl2(probe)
    plain.append(block(30 * MIB))
    with torch.cuda.use_mem_pool(late):
        private.append(block(20 * MIB))
    with torch.cuda.graph(graph):
        private.append(block(20 * MIB).zero_())
    assert [nccl.covers(tensor) for tensor in plain + private] == [False] * 2 + [True] * 3

    del plain
    if pool == "virtual":
        churn()
        assert rmm_ext.stats().page_moves > 0
    assert nccl.stale() == []
    del private, early, late, graph
    torch.cuda.empty_cache()
    assert (nccl.registered, nccl.faults) == ({}, [])


@pytest.mark.simulated(devices=1, mib=700, lazy=True)
def test_a_segment_that_gives_up_its_gaps_is_registered_again_once_nothing_uses_it(probe):
    use_ours()
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        block(600 * MIB)
        survivor = block(30 * MIB)
    nccl = Nccl2(probe)
    collective = simcuda.enqueue(torch.cuda.Stream().cuda_stream, *span(survivor))
    del pool
    assert simcuda.finished(collective)
    churn()
    assert (len(nccl.registered), nccl.covers(survivor)) == (1, True)
    assert (nccl.stale(), nccl.faults) == ([], [])


@pytest.mark.simulated(devices=1)
@pytest.mark.parametrize("settings", ["", "backend:native, pinned_num_register_threads:4,"])
def test_that_holds_before_torch_starts_cuda_and_under_other_settings(probe, settings, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", settings)
    use_ours(initial_pool_size=64 * MIB)
    assert not probe.nccl2_registers_default_pool()
    torch.cuda.init()
    in_force = torch.cuda.memory._snapshot()["allocator_settings"]
    assert in_force["PYTORCH_CUDA_ALLOC_CONF"].startswith(settings)
    assert in_force["pinned_num_register_threads"] == (4 if "pinned" in settings else 1)


@pytest.mark.simulated(devices=1)
def test_turning_the_setting_off_is_warned_of_since_registrations_then_go_stale(probe, capfd):
    use_ours()
    tensor = block(64 * MIB)
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    nccl = Nccl2(probe)
    assert "expandable_segments was turned off" in capfd.readouterr().err
    del tensor
    torch.cuda.empty_cache()
    assert nccl.stale()


@pytest.mark.simulated(devices=1)
@pytest.mark.filterwarnings("ignore:With expandable_segments")
def test_with_the_setting_off_from_the_start_what_is_registered_stays_put(
    probe, capfd, monkeypatch
):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:False")
    use_ours()
    early = block(30 * MIB)
    nccl = Patient(probe)
    assert nccl.covers(early)
    assert nccl.covers(block(64 * MIB))
    churn()
    assert (nccl.stale(), nccl.faults, capfd.readouterr().err) == ([], [], "")


@pytest.mark.simulated(devices=1)
def test_serving_a_mem_pool_leaves_pytorchs_allocator_as_it_was(probe):
    rmm_ext.reinitialize()
    with torch.cuda.use_mem_pool(_pool := torch.cuda.MemPool(rmm_torch_allocator.allocator())):
        block(MIB)
    assert probe.nccl2_registers_default_pool()


class Patient(Nccl2):
    """A registration keeps its pages, so it may be undone just after they are unmapped."""

    def _hear(self, action, address, size, pool):
        if action == SEGMENT_FREE and self.registered.pop(address, None):
            return
        super()._hear(action, address, size, pool)


def in_mem_pool(name):
    with region(name), torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        return block(20 * MIB), pool


@pytest.mark.simulated(devices=1, gib=1)
def test_registrations_end_with_a_pause_and_are_made_again_by_a_resume(probe, capfd):
    use_ours()
    early = in_mem_pool("a")
    nccl = Patient(probe)
    late, other = in_mem_pool("a"), in_mem_pool("b")

    def covered():
        return [nccl.covers(tensor) for tensor, _ in (early, late, other)]

    for _ in range(2):
        pause("a")
    assert covered() == [False, False, True]
    simcuda.take(0, GIB - 30 * MIB)
    with pytest.raises(MemoryError):
        resume()
    assert covered() == [False, False, True]
    simcuda.take(0, -GIB // 2)
    for _ in range(2):
        resume()
    assert (covered(), nccl.stale()) == ([True] * 3, [])

    pause()
    early = late = other = None
    torch.cuda.empty_cache()
    resume()
    assert (nccl.registered, nccl.faults, capfd.readouterr().err) == ({}, [], "")


@pytest.mark.simulated(devices=1, gib=1)
@pytest.mark.parametrize(
    ("backend", "variables", "is_refused"),
    [
        ("cuda:nccl2", {}, True),
        ("cuda:nccl", {"TORCH_DIST_USE_NCCL2": "1"}, True),
        ("cuda:nccl2", {"NCCL_LOCAL_REGISTER": "0"}, False),
        ("cuda:nccl", {}, False),
    ],
)
def test_a_graph_that_may_keep_a_registration_is_not_paused(
    monkeypatch, backend, variables, is_refused
):
    use_ours()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(torch.distributed.distributed_c10d._world.pg_backend_config, None, backend)
    with region("graph"), torch.cuda.graph(_graph := torch.cuda.CUDAGraph()):
        block(20 * MIB).zero_()
    with region("weights"):
        _weights = block(20 * MIB)
    assert pause("weights") == 20 * MIB
    if is_refused:
        with pytest.raises(RuntimeError, match="NCCL_LOCAL_REGISTER=0"):
            pause("graph")
    else:
        assert pause("graph") >= 20 * MIB


@pytest.mark.real_gpu
def test_nccl2_itself_keeps_the_data_while_pages_move():
    import torch.distributed as dist

    backend = "nccl2" if hasattr(dist.distributed_c10d, "ProcessGroupNCCL2") else "nccl"
    use_ours(maximum_pool_size=600 * MIB)
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    for value in (1, 2, 3):
        sent, received = block(32 * MIB).fill_(value), block(32 * MIB)
        dist.all_gather_into_tensor(received, sent)
        assert (received.min().item(), received.max().item()) == (value, value)
        del sent, received
        churn()
    assert rmm_ext.stats().page_moves > 0
    dist.destroy_process_group()
