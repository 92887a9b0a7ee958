"""UCX and Mooncake export or register only the allocation under a buffer's first byte."""

import os
import random

import pytest
import rmm
import torch

import rmm_ext
import simcuda
from libraries.helpers import (
    has_legacy_ipc,
    import_stand_in,
    is_whole,
    leave_idle_pages,
    load_empty_library,
)
from pytorch.helpers import GIB, MIB, block, use_ours
from support import driver, run_python

pytestmark = pytest.mark.simulated(devices=1, gib=8)


def churn(seed, allocate=block):
    """Yields blocks of all sizes, while it frees others."""
    chance, live = random.Random(seed), []
    for _ in range(300):
        live.append(allocate(int(2 ** chance.uniform(9, 27))))
        yield live[-1]
        if len(live) > 20:
            del live[chance.randrange(len(live))]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("library", ["nixl", "ucxx", "mooncake"])
def test_once_a_transport_is_imported_no_new_block_spans_allocations(
    tmp_path, capfd, library, when
):
    if when == "before":
        import_stand_in(tmp_path, library)
    use_ours()
    leave_idle_pages()
    import_stand_in(tmp_path, library)
    assert all(map(is_whole, churn(0)))
    buffers = churn(1, lambda size: rmm.DeviceBuffer(size=size))
    assert all(driver.is_in_one_allocation(buffer.ptr, buffer.size) for buffer in buffers)
    [line] = capfd.readouterr().err.splitlines()
    assert "one allocation" in line
    assert "fragment" in line
    assert "UCX_SHM_DEVICES" not in os.environ


def test_nor_does_one_in_a_graph_a_mem_pool_or_overflow(tmp_path):
    use_ours(maximum_pool_size=GIB, overflow=GIB)
    pool, graph = torch.cuda.MemPool(), torch.cuda.CUDAGraph()
    with torch.cuda.use_mem_pool(pool):
        assert not is_whole(block(100 * MIB))
    import_stand_in(tmp_path, "nixl")
    with torch.cuda.use_mem_pool(pool):
        tensors = [block(100 * MIB)]
    with torch.cuda.graph(graph):
        tensors += [block(70 * MIB).zero_(), block(200 * MIB)]
    with pytest.warns(RuntimeWarning, match="host memory"):
        tensors.append(block(800 * MIB))
    assert all(map(is_whole, tensors))


@pytest.mark.parametrize("name", ["cache", None])
def test_nor_after_a_resume_which_also_mends_older_blocks(tmp_path, name):
    use_ours()
    with rmm_ext.region("cache"):
        tensors = [block(size * MIB + 512) for size in (70, 3, 300, 41, 90)]
        import_stand_in(tmp_path, "nixl")
        tensors += list(churn(2))[::7]
    tensors += [] if name else [block(300 * MIB)]
    live = torch.cuda.memory_allocated()
    for _ in range(2):
        assert rmm_ext.pause(name, keep=False) >= live
        rmm_ext.resume(name)
        assert all(map(is_whole, tensors))
        del tensors[-2]
        live = torch.cuda.memory_allocated()
        with rmm_ext.region("cache"):
            assert all(map(is_whole, churn(3)))


def test_a_full_card_gives_whole_idle_segments_back(tmp_path):
    import_stand_in(tmp_path, "nixl")
    use_ours()
    blocks = [block(GIB) for _ in range(7)]
    del blocks[1:]
    assert is_whole(block(7 * GIB))


def test_the_initial_size_follows(tmp_path):
    use_ours(initial_pool_size=GIB)
    import_stand_in(tmp_path, "nixl")
    calls = simcuda.memory_calls()
    assert is_whole(block(GIB))
    assert (simcuda.memory_calls(), simcuda.used(0)) == (calls, GIB)


def test_older_blocks_keep_ucx_off_the_path_that_mishandles_them(tmp_path, capfd):
    use_ours()
    weights = block(300 * MIB)
    import_stand_in(tmp_path, "nixl")
    assert not is_whole(weights)
    assert os.environ["UCX_SHM_DEVICES"] == "memory"
    assert "300.00 MiB of older blocks" in capfd.readouterr().err
    load_empty_library(tmp_path, "libuct_cuda.so.0")
    assert has_legacy_ipc(block(64 * MIB))


def test_ucx_that_is_only_linked_changes_nothing(tmp_path, capfd):
    load_empty_library(tmp_path, "libucp.so.0")
    load_empty_library(tmp_path, "libuct.so.0")
    use_ours()
    assert not is_whole(block(300 * MIB))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("size", [300 * MIB, 900 << 10])
def test_ucx_that_an_extension_starts_is_noticed_even_by_a_warm_pool(tmp_path, size):
    use_ours()
    warm = [block(size) for _ in range(4)]
    assert not any(map(has_legacy_ipc, warm))
    del warm
    load_empty_library(tmp_path, "libuct_cuda.so.0")
    tensors = [block(size) for _ in range(4)]
    assert all(map(is_whole, tensors))
    assert has_legacy_ipc(tensors[-1])


def test_and_if_it_is_too_late_for_older_blocks_the_job_fails_with_the_cure(tmp_path):
    use_ours()
    _weights = block(300 * MIB)
    load_empty_library(tmp_path, "libuct_cuda.so.0")
    with pytest.raises(RuntimeError, match=r"wrong bytes.*UCX_SHM_DEVICES=memory"):
        block(64 * MIB)
    assert torch.cuda.memory_allocated() == 300 * MIB


def test_mpi_without_cuda_changes_nothing(capfd):
    use_ours()
    _weights = block(300 * MIB)
    from mpi4py import MPI

    assert MPI.Is_initialized()
    assert not is_whole(block(300 * MIB))
    assert capfd.readouterr().err == ""


def test_mpi_with_cuda_gets_memory_from_cuda_malloc(tmp_path, monkeypatch):
    monkeypatch.setenv("MPICH_GPU_SUPPORT_ENABLED", "1")
    use_ours()
    import_stand_in(tmp_path, "mpi4py.MPI")
    assert has_legacy_ipc(block(300 * MIB))


def test_the_doctor_shows_the_rows_of_installed_and_of_imported_libraries(tmp_path):
    for name in ("nixl", "sglang"):
        (tmp_path / f"{name}.py").touch()
    paths = {"PYTHONPATH": f"{tmp_path}:{os.environ['PYTHONPATH']}"}
    shown = run_python("-m", "rmm_ext", "doctor", "--import", "sglang", env=paths).stdout
    assert "For NIXL, each new block" in shown
    assert "For SGLang, graphs" in shown
    assert "after those imports: SGLang\n" in shown
    assert "Mooncake" not in shown
