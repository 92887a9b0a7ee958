"""Programs that use the real torch_memory_saver, as SGLang, verl and slime do."""

import os
import sys
import types
from pathlib import Path

import pytest
import torch

import rmm_ext
import simcuda
from pytorch.helpers import GIB, MIB, block
from regions.helpers import is_mapped, mark_of, marked
from support import run_python
from support.driver import in_thread

pytestmark = pytest.mark.simulated(devices=2, gib=8)


def preload_path():
    from torch_memory_saver.utils import get_binary_path_from_package

    return get_binary_path_from_package("torch_memory_saver_hook_mode_preload")


def start(hook_mode="preload", **options):
    rmm_ext.setup(**options)
    from torch_memory_saver import torch_memory_saver

    torch_memory_saver.hook_mode = hook_mode
    return torch_memory_saver


@pytest.fixture
def like_slime(monkeypatch):
    """Too late to intercept cudaMalloc, which only the test of a whole program needs."""
    monkeypatch.setenv("LD_PRELOAD", str(preload_path()), prepend=":")
    monkeypatch.setenv("TMS_INIT_ENABLE", "1")
    monkeypatch.setenv("TMS_INIT_ENABLE_CPU_BACKUP", "1")


@pytest.mark.parametrize("hook_mode", ["preload", "torch"])
def test_a_tag_is_paused_on_every_gpu_and_only_backups_are_copied(hook_mode, monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    saver = start(hook_mode)
    outside = block(2 * MIB)
    with saver.region(tag="weights", enable_cpu_backup=True):
        weights = [marked(4 * MIB, 1 + device, device) for device in (0, 1)]
    with saver.region(tag="weights"):
        scratch = block(GIB)
    with saver.region(tag="kv_cache"):
        cache = block(2 * GIB)
    assert rmm_ext.stats().live_bytes == 3 * GIB + 6 * MIB

    saver.pause("weights")
    saver.pause("cuda_graph")  # SGLang pauses this tag whether or not it has used it
    assert not any(map(is_mapped, [*weights, scratch]))
    assert (is_mapped(cache), simcuda.host_used()) == (True, 8 * MIB)
    saver.pause()
    assert (simcuda.used(0), simcuda.used(1)) == (outside.nbytes, 0)
    assert torch.cuda.memory_allocated() == outside.nbytes

    saver.resume("weights")
    assert ([mark_of(each) for each in weights], is_mapped(cache)) == ([1, 2], False)
    saver.resume()
    assert is_mapped(cache)


@pytest.mark.filterwarnings("ignore:.*expandable_segments")
def test_expandable_segments_may_be_switched_in_every_turn_as_verl_does():
    saver = start()
    with saver.region(tag="weights", enable_cpu_backup=True):
        weights = marked(4 * MIB, 1)
    for is_on in (False, True, False, True):
        saver.pause("weights")
        assert not is_mapped(weights)
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{is_on}")
        saver.resume("weights")
        assert (mark_of(weights), mark_of(marked(MIB, 2))) == (1, 2)


def test_no_other_gpu_is_touched():
    saver = start()
    with saver.region():
        _kept = block(MIB)
    saver.pause()
    saver.resume()
    assert simcuda.contexts() == {0}


def test_sizes_share_the_memory_of_a_region():
    saver = start()
    with saver.region():
        for size in range(100, 1001, 100):
            block(size * MIB)
    assert simcuda.peak(0) < 1.2 * 1000 * MIB


@pytest.mark.simulated(compute=True)
def test_a_graph_is_paused_and_replays():
    saver = start()
    given, graph = torch.ones(MIB, device="cuda"), torch.cuda.CUDAGraph()
    with saver.cuda_graph(graph, tag="cuda_graph"):
        result = (given * 2).sum()
    saver.pause("cuda_graph")
    assert (is_mapped(result), is_mapped(given)) == (False, True)
    saver.resume("cuda_graph")
    graph.replay()
    assert result.item() == 2 * MIB


def test_a_backup_can_be_read_and_written_while_it_is_paused_or_retained():
    saver = start()
    with saver.region(enable_cpu_backup=True):
        weights = torch.arange(12.0).view(3, 4).cuda()
    with saver.region():
        cache = block(100)
    assert saver.get_cpu_backup(weights) is None

    saver.pause()
    assert saver.get_cpu_backup(weights[1]).tolist() == [4, 5, 6, 7]
    saver.get_cpu_backup(weights).zero_()
    view = saver.get_cpu_backup(weights, zero_copy=True)
    view += 1
    with pytest.raises(RuntimeError, match="without a backup"):
        saver.get_cpu_backup(cache)
    saver.resume()
    assert weights[0].tolist() == [1, 2, 3, 4]
    assert saver.get_cpu_backup(weights) is None  # or slime would send stale weights

    saver.retain_cpu_backup = True
    saver.pause()
    saver.resume()
    assert saver.get_cpu_backup(weights, zero_copy=True).data_ptr() == view.data_ptr()
    rmm_ext.trim()
    assert view[0].tolist() == [1, 2, 3, 4]
    del view
    assert simcuda.host_used() == 0


@pytest.mark.parametrize(("backend", "kept"), [(None, 2 * MIB), ("mmap", 0)])
def test_an_mmap_backup_is_freed_by_its_resume(backend, kept):
    saver = start()
    with saver.region(enable_cpu_backup=True, cpu_backup_backend=backend):
        weights = marked(MIB, 1)
    saver.pause()
    saver.resume()
    assert (mark_of(weights), simcuda.host_used()) == (1, kept)


def test_a_whole_trainer_is_paused_and_can_stage_weights_meanwhile(like_slime):
    torch._C._accelerator_setAllocatorSettings("expandable_segments:False")
    saver = start()
    weights, of_a_thread = marked(4 * MIB, 1), in_thread(lambda: marked(4 * MIB, 2))
    with saver.region(tag="grad_buffer"):
        gradients = block(GIB)
    for _ in range(3):
        saver.pause()
        assert (simcuda.used(0), rmm_ext.stats().paused_bytes > GIB) == (0, True)
        assert simcuda.host_used() < GIB
        with saver.disable():
            bucket = saver.get_cpu_backup(weights, zero_copy=True).cuda()
            assert mark_of(bucket) == 1
            del bucket
        assert simcuda.used(0) == 0
        saver.resume()
    assert (mark_of(weights), mark_of(of_a_thread), is_mapped(gradients)) == (1, 2, True)


@pytest.mark.parametrize(("taken", "held"), [(0, GIB + 4 * MIB), (7 * GIB + MIB, 4 * MIB)])
def test_a_trainer_has_its_cache_back_if_that_fits(like_slime, taken, held):
    saver = start()
    _weights = block(4 * MIB)
    block(GIB)
    saver.pause()
    simcuda.take(0, taken)
    saver.resume()
    assert held <= simcuda.used(0) <= 1.1 * held


@pytest.mark.simulated(host_mib=5)
def test_a_pause_that_the_host_has_no_room_for_changes_nothing():
    saver = start()
    with saver.region(tag="cache"):
        cache = marked(MIB, 1)
    tensors = []
    for tag in ("actor", "critic"):
        with saver.region(tag=tag, enable_cpu_backup=True):
            tensors.append(marked(4 * MIB, 1))
    with pytest.raises(MemoryError, match="host has no room"):
        saver.pause()
    assert ([mark_of(each) for each in (cache, *tensors)], simcuda.host_used()) == ([1] * 3, 0)


def test_a_margin_stays_free_except_in_disable_and_at_a_resume(like_slime):
    saver = start()
    saver.memory_margin_bytes = GIB
    _weights = block(3 * GIB)
    block(3 * GIB)
    with saver.region(tag="later"):
        _gradients = block(4 * GIB)  # only if the idle pages go
    with pytest.raises(torch.OutOfMemoryError, match=r"memory_margin_bytes keeps 1\.00 GiB free"):
        block(100 * MIB)
    with saver.disable():
        block(100 * MIB)
    saver.pause()
    simcuda.take(0, 500 * MIB)
    saver.resume()
    with pytest.raises(ValueError, match="0 or more"):
        saver.memory_margin_bytes = -1


def test_what_is_not_offered_raises():
    saver = start(pool="rmm", initial_pool_size=64 * MIB)
    with pytest.raises(NotImplementedError, match="on disk"), saver.region(enable_disk_backup=True):
        pass
    with saver.region():
        _kept = block(MIB)
    with pytest.raises(RuntimeError, match="Only rmm_ext's pool"):
        saver.pause()


def test_so_does_a_disk_backup_of_everything(like_slime, monkeypatch):
    monkeypatch.setenv("TMS_INIT_ENABLE_DISK_BACKUP", "1")
    for _ in range(2):
        with pytest.raises(NotImplementedError, match="TMS_INIT_ENABLE_DISK_BACKUP"):
            rmm_ext.setup()


def test_in_torch_mode_the_library_keeps_a_disk_backup_to_itself(tmp_path):
    saver = start("torch")
    saver.set_disk_backup_dir(str(tmp_path))
    with saver.region(enable_disk_backup=True):
        weights = marked(MIB, 1)
    saver.pause()
    assert not is_mapped(weights)
    saver.resume()
    assert mark_of(weights) == 1


def test_a_release_that_is_not_known_is_named():
    sys.modules["torch_memory_saver"] = types.ModuleType("torch_memory_saver")
    with pytest.warns(RuntimeWarning, match="does not know this release"):
        rmm_ext.setup()


def test_a_preloaded_trainer_under_run_also_pauses_what_others_take_from_cuda_malloc():
    variables = {
        "LD_PRELOAD": f"{preload_path()}:{os.environ['LD_PRELOAD']}",
        "TMS_INIT_ENABLE": 1,
        "TMS_INIT_ENABLE_CPU_BACKUP": 1,
    }
    script = Path(__file__).parent / "scripts/offloaded_trainer.py"
    run_python("-m", "rmm_ext", "run", script, env=variables)


@pytest.mark.parametrize("has_own_regions", [False, True])
def test_gradients_stay_outside_its_regions(has_own_regions):
    saver = start()
    if has_own_regions:
        rmm_ext.region("ours")(block)(MIB)
    weights = torch.ones(MIB, device="cuda", requires_grad=True)
    with saver.region(tag="activations"):
        (weights * 2).sum().backward()
    saver.pause("activations")
    assert is_mapped(weights.grad)
