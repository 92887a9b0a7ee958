"""The host's copy of what is paused: its reuse, and the container's memory limit."""

import ctypes
import fcntl
import os
import threading

import pytest
import torch

import rmm_ext
import simcuda
from pytorch.helpers import GIB, MIB, block, use_ours
from regions.helpers import is_mapped, mark_of, marked
from rmm_ext import pause, region, resume
from rmm_ext._native import _regions

pytestmark = pytest.mark.simulated(devices=1, gib=8)


def cycle(name=None):
    pause(name)
    resume(name)


def host_bytes():
    assert rmm_ext.stats().host_copy_bytes == simcuda.host_used()
    return simcuda.host_used()


def test_it_is_pinned_once_and_trim_gives_it_back():
    use_ours()
    weights = marked(6 * MIB, 1)
    for mark in range(3):
        weights.copy_(torch.full_like(weights, mark, device="cpu"))
        pause()
        rmm_ext.trim()
        resume()
        torch.cuda.empty_cache()  # as slime does after each resume
        assert (mark_of(weights), host_bytes()) == (mark, 6 * MIB)
    assert (simcuda.calls("cuMemHostAlloc"), simcuda.calls("cuMemFreeHost")) == (1, 0)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        weights.zero_()
        rmm_ext.trim()
    assert host_bytes() == 6 * MIB
    rmm_ext.trim()
    assert host_bytes() == 0


def test_it_also_goes_with_the_cache_of_a_region_that_has_nothing_left():
    use_ours()
    weights = region("a")(block)(6 * MIB)
    cycle("a")
    del weights
    torch.cuda.empty_cache()
    assert host_bytes() == 0


@pytest.mark.simulated(compute=True)
def test_only_what_is_new_is_pinned_and_no_block_is_split():
    use_ours()
    tensors = [marked(2 * MIB, 0), marked(100 * MIB, 1)]
    cycle()
    for mark in range(2, 6):
        tensors += [marked(3 * MIB + 512, mark)]
        pause()
        assert host_bytes() <= rmm_ext.stats().paused_bytes + 8 * MIB
        assert all(_regions.Saved(0, each.data_ptr(), each.nbytes).exists for each in tensors)
        resume()
        assert [mark_of(each) for each in tensors] == list(range(mark + 1))
    assert simcuda.calls("cuMemFreeHost") == 0


def test_a_buffer_that_has_become_too_small_is_freed():
    use_ours()
    for size in (100, 200, 300):
        tensor = block(size * MIB)
        cycle()
        del tensor
        assert host_bytes() == size * MIB


@pytest.mark.simulated(host_mib=100)
def test_what_is_kept_yields_to_another_regions_pause():
    use_ours()
    _kept = [region(name)(block)(60 * MIB) for name in "ab"]
    for name in "abab":
        cycle(name)
        assert host_bytes() == 60 * MIB


class Container:
    """Files as Linux shows them, for a process in /pod/job. The limit is the pod's."""

    def __init__(self, folder, version, mounted):
        self.version, top = version, folder / "cgroup_mount"
        self.pod = top / "pod" if mounted == "/" else top
        (self.pod / "job").mkdir(parents=True)
        self._write(self.pod / "job", "max" if version == 2 else 2**63 - 4096, 0, 0)
        kind = "cgroup2 cgroup2 rw" if version == 2 else "cgroup cgroup rw,memory"
        (folder / "mountinfo").write_text(
            "27 1 254:0 / / rw,relatime - ext4 /dev/vda rw\n"
            f"37 36 0:33 / {folder} rw shared:5 - cgroup cgroup rw,cpu\n"
            f"40 36 0:36 {mounted} {top} rw,relatime shared:9 - {kind}\n"
        )
        own = "0::/pod/job" if version == 2 else "4:memory:/pod/job\n0::/"
        (folder / "cgroup").write_text(f"7:cpu,cpuacct:/other\n{own}\n")
        self._name = bytes(folder)
        core = ctypes.CDLL(_regions.__file__)
        ctypes.c_char_p.in_dll(core, "rmm_ext_proc_self").value = self._name

    def limit(self, size, *, used=0, cached=0):
        self._write(self.pod, size, used, cached)

    def _write(self, folder, limit, used, cached):
        names = ("max", "current") if self.version == 2 else ("limit_in_bytes", "usage_in_bytes")
        for name, value in zip(names, (limit, used), strict=True):
            (folder / f"memory.{name}").write_text(f"{value}\n")
        prefix = "" if self.version == 2 else "total_"
        lines = [f"{prefix}{kind}_file {cached // 2}\n" for kind in ("active", "inactive")]
        (folder / "memory.stat").write_text("shmem 4096\n" + "".join(lines))


@pytest.fixture
def container(tmp_path):
    return Container(tmp_path, 2, "/")


@pytest.mark.parametrize("mounted", ["/", "/pod"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_pause_past_the_containers_limit_changes_nothing(tmp_path, version, mounted):
    use_ours()
    container = Container(tmp_path, version, mounted)
    weights = marked(GIB, 1)
    container.limit(4 * GIB, used=3 * GIB)
    before = rmm_ext.stats()
    with pytest.raises(MemoryError, match=r"container's memory limit of 4\.00 GiB.*keep=False"):
        pause()
    assert (rmm_ext.stats(), mark_of(weights), simcuda.calls("cuMemHostAlloc")) == (before, 1, 0)

    container.limit(4 * GIB, used=3 * GIB, cached=200 * MIB)
    assert pause() == GIB


@pytest.mark.parametrize(("used", "kept"), [(GIB, GIB), (3 * GIB, 0)])
def test_it_is_not_kept_in_a_container_that_is_short_of_memory(container, used, kept):
    use_ours()
    _weights = block(GIB)
    pause()
    container.limit(4 * GIB, used=used)
    resume()
    assert host_bytes() == kept


def test_ranks_do_not_count_on_the_same_room(container):
    use_ours()
    weights = block(GIB)
    container.limit(2 * GIB)
    other_rank = os.open(container.pod, os.O_RDONLY)
    fcntl.flock(other_rank, fcntl.LOCK_EX)

    def finish_pinning():
        container.limit(2 * GIB, used=GIB)
        os.close(other_rank)

    threading.Timer(0.3, finish_pinning).start()
    with pytest.raises(MemoryError, match="container's memory limit"):
        pause()
    assert is_mapped(weights)


@pytest.mark.simulated(devices=2, gib=8, host_mib=8)
def test_a_copy_that_another_gpu_has_kept_makes_room():
    use_ours()
    kept = [marked(4 * MIB, 1, 0), marked(6 * MIB, 2, 1)]
    for device in (0, 1):
        pause(device=device)
        resume(device=device)
    assert ([mark_of(each) for each in kept], simcuda.host_used()) == ([1, 2], 6 * MIB)
