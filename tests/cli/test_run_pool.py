"""What `run` sets up in the program and its workers."""

import re
import threading

import pytest
import rmm

from cli.programs import traces_in, under_run
from launch.helpers import srun, torchrun
from rmm_ext._native import _cuda
from rmm_ext._native._resource import DeferredResource
from rmm_ext._trace.report.summary import summarize
from support import run_python
from traces.traces import MIB


@pytest.mark.simulated
def test_no_driver_call_until_an_allocation_and_then_only_on_its_device(tmp_path):
    code = """
        import simcuda, torch
        from rmm_ext.allocators.torch import rmm_torch_allocator
        assert simcuda.driver_calls() == 0 and not _cuda.driver_loaded()
        assert rmm_torch_allocator._is_active()

        torch.cuda.set_device(5)
        tensor = torch.empty(24 * MIB, dtype=torch.uint8, device="cuda")
        assert torch.cuda.memory_allocated() == rmm_ext.stats(5).live_bytes == 24 * MIB
        held = torch.cuda.memory_reserved()
        assert held == simcuda.used(5)
        del tensor
        frame = rmm.DeviceBuffer(size=20 * MIB)
        assert simcuda.used(5) == held
        assert simcuda.contexts() == {5}
    """
    result = under_run(tmp_path, code, "--stats", "--record", tmp_path)

    assert re.search(r"rank 0, GPU 5: live 20.0* MiB, peak live 24.0* MiB, held", result.stderr)
    [trace] = traces_in(tmp_path)
    [usage] = trace.usages
    assert (usage.allocations, usage.peak.torch_bytes, usage.peak.other_bytes) == (
        2,
        24 * MIB,
        0,
    )


@pytest.mark.simulated
def test_spawned_children_get_pools_while_parent_and_loader_hold_nothing(tmp_path):
    code = """
        import simcuda, torch

        def collate(batch):
            return simcuda.driver_calls()

        def child(index):
            device = 2 * index
            torch.cuda.set_device(device)
            tensor = torch.empty((index + 1) * MIB, dtype=torch.uint8, device="cuda")
            assert rmm_ext.stats(device).live_bytes == tensor.nbytes
            assert simcuda.contexts() == {device}
            loader = torch.utils.data.DataLoader([1], num_workers=1, multiprocessing_context="fork")
            assert len(list(loader)) == 1

        if __name__ == "__main__":
            torch.multiprocessing.spawn(child, nprocs=2)
            loader = torch.utils.data.DataLoader(
                [1], num_workers=1, collate_fn=collate, multiprocessing_context="spawn"
            )
            assert list(loader) == [0]
            assert simcuda.driver_calls() == 0
    """
    result = under_run(tmp_path, code, "--stats", "--record", tmp_path)

    assert sorted(re.findall(r"rmm_ext: rank (\d), GPU (\d)", result.stderr)) == [
        ("0", "0"),
        ("1", "2"),
    ]
    found = [
        (t.process.rank, t.complete, t.usages[0].peak.torch_bytes) for t in traces_in(tmp_path)
    ]
    assert found == [(0, True, MIB), (1, True, 2 * MIB)]


@pytest.mark.gpu(devices=2)
def test_under_torchrun_a_rank_that_never_selects_its_device_is_shown_up(tmp_path):
    (tmp_path / "train.py").write_text("import torch; x = torch.empty(1 << 18, device='cuda')")
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]
    ours = ["-m", "rmm_ext", "run", "--stats", "--record", "traces", "train.py"]

    result = run_python(*launcher, "--local-addr=127.0.0.1", *ours, cwd=tmp_path)

    assert re.search(r"rank 0, GPU 0: live 1.*MiB\n", result.stderr)
    assert re.search(r"rank 1, GPU 0: live 1.*but this rank's GPU is 1\n", result.stderr)
    report = run_python("-m", "rmm_ext", "report", tmp_path / "traces").stdout
    assert re.findall(r"wrong GPU: (rank \d)", report) == ["rank 1"]


@pytest.mark.simulated
def test_ranks_that_see_one_gpu_each_are_shown_on_their_physical_ones(tmp_path):
    for rank, gpu in enumerate([6, 3]):
        env = torchrun(rank, 2) | {"CUDA_VISIBLE_DEVICES": gpu}
        result = under_run(tmp_path, "buffer(MIB)", "--stats", "--record", tmp_path, env=env)
        assert re.fullmatch(rf"rmm_ext: rank {rank}, GPU {gpu}: .*MiB\n", result.stderr)
    summary = summarize(traces_in(tmp_path))
    assert ([row.gpu for row in summary.rows], summary.findings) == (["6", "3"], [])


@pytest.mark.simulated(devices=1)
def test_a_gpu_is_named_by_its_uuid_where_the_scheduler_hides_the_others(tmp_path):
    result = under_run(tmp_path, "buffer(MIB)", "--stats", env=srun(1, 2))
    assert f"rank 1, GPU {_cuda.device_uuid(0)[4:12]}: " in result.stderr


@pytest.mark.gpu(devices=2)
def test_a_rank_may_choose_gpu_0(tmp_path):
    code = "import torch; torch.cuda.set_device(0); buffer(MIB)"
    result = under_run(tmp_path, code, "--stats", "--record", tmp_path, env=torchrun(1, 2))
    assert re.fullmatch(r"rmm_ext: rank 1, GPU \w+: .*MiB\n", result.stderr)
    assert not summarize(traces_in(tmp_path)).rows[0].is_stray


@pytest.mark.gpu
def test_a_forked_worker_that_is_the_first_to_import_rmm_reports(tmp_path):
    code = (
        "import multiprocessing\n"
        "work = lambda: __import__('rmm').DeviceBuffer(size=1 << 20)\n"
        "multiprocessing.get_context('fork').Process(target=work).start()"
    )
    run_python("-m", "rmm_ext", "run", "--record", tmp_path, "-c", code)
    assert [trace.complete for trace in traces_in(tmp_path)] == [True]


@pytest.mark.gpu
def test_a_program_may_import_our_allocator_first_and_call_setup(tmp_path):
    (tmp_path / "train.py").write_text(
        "from rmm_ext.allocators.torch import rmm_torch_allocator\n"
        "import rmm_ext, torch\n"
        "assert rmm_torch_allocator._is_active()\n"
        "torch.cuda.memory.change_current_allocator(rmm_torch_allocator)\n"
        "rmm_ext.setup(maximum_pool_size='1GiB')\n"
        "x = torch.empty(1 << 18, device='cuda')\n"
        "assert rmm_ext.stats().maximum_bytes == 1 << 30\n"
    )
    options = ["--maximum-pool-size=2GiB", "--record", "."]
    result = run_python("-m", "rmm_ext", "run", *options, "train.py", cwd=tmp_path)
    assert result.stderr.count("sets up its own pool") == 1
    assert traces_in(tmp_path)[0].usages[0].peak.torch_bytes == MIB


@pytest.mark.gpu
def test_forked_workers_of_an_untouched_parent_each_report(tmp_path):
    code = """
        import multiprocessing
        for size in (MIB, 2 * MIB):
            worker = multiprocessing.get_context("fork").Process(target=buffer, args=[size])
            worker.start()
            worker.join()
            assert worker.exitcode == 0
    """
    result = under_run(tmp_path, code, "--stats", "--record", tmp_path)
    assert re.findall(r"pid \d+, GPU 0: live 0 B, peak live (\d)", result.stderr) == [
        "1",
        "2",
    ]
    found = sorted((t.usages[0].peak.other_bytes, t.complete) for t in traces_in(tmp_path))
    assert found == [(MIB, True), (2 * MIB, True)]


@pytest.mark.simulated(gib=8)
@pytest.mark.parametrize(
    ("options", "env", "expected"),
    [
        (
            [],
            {"RMM_EXT_MAXIMUM_POOL_SIZE": " 1 gib "},
            f"VirtualPoolMemoryResource {1 << 30}",
        ),
        (
            ["--maximum-pool-size", "25%"],
            {"RMM_EXT_MAXIMUM_POOL_SIZE": "1GiB"},
            f"VirtualPoolMemoryResource {2 << 30}",
        ),
        (["--maximum-pool-size", "0.5"], {}, f"VirtualPoolMemoryResource {4 << 30}"),
        (
            ["--pool", "RMM", "--initial-pool-size", "8MiB"],
            {},
            "PoolMemoryResource None",
        ),
        (
            [],
            {"RMM_EXT_POOL": "none", "RMM_EXT_MOVE_PAGES": ""},
            "CudaMemoryResource None",
        ),
        (["--managed-memory"], {}, "ManagedMemoryResource None"),
    ],
)
def test_pool_options(tmp_path, options, env, expected):
    code = "buffer(MIB); stats = rmm_ext.stats(0); print(stats.resource, stats.maximum_bytes)"
    assert under_run(tmp_path, code, *options, env=env).stdout.strip() == expected


@pytest.mark.gpu
def test_stats_show_a_replaced_resource(tmp_path):
    code = "rmm.mr.set_per_device_resource(0, rmm.mr.CudaMemoryResource()); buffer(MIB)"
    assert (
        "on CudaMemoryResource, not rmm_ext's pool" in under_run(tmp_path, code, "--stats").stderr
    )


@pytest.mark.simulated
def test_the_first_pool_gives_its_memory_back_when_the_program_replaces_it(tmp_path):
    code = """
        import simcuda
        kept = buffer(64 * MIB)
        buffer(64 * MIB)
        rmm_ext.reinitialize(devices=0)
        assert simcuda.used(0) == 64 * MIB
        del kept
        rmm_ext.trim(0)
        assert simcuda.used(0) == 0
    """
    under_run(tmp_path, code)


@pytest.mark.gpu
def test_a_deferred_resource_is_built_once_and_tried_again_after_a_failure():
    outcomes = [
        MemoryError("too large"),
        ValueError("no such pool"),
        rmm.mr.CudaMemoryResource(),
    ]
    sizes = []

    def factory():
        outcome = outcomes.pop(0)
        threading.Event().wait(0.05)  # lets the other threads arrive
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def allocate():
        with _cuda.activated(0):
            sizes.append(rmm.DeviceBuffer(size=100, mr=deferred).size)

    deferred = DeferredResource(factory, 0)
    with pytest.raises(MemoryError, match="too large"):
        allocate()
    with pytest.raises(RuntimeError, match="no such pool"):
        allocate()
    threads = [threading.Thread(target=allocate) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert sizes == [100] * 4
