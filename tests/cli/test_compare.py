"""`run --pool torch`, and `report` of its folder beside ours."""

import re

import pytest

from cli.programs import traces_in, under_run
from rmm_ext._cli import main
from traces import traces
from traces.traces import ALLOCATE, MIB, OUT_OF_MEMORY, event

JOB = """
    import torch

    def block(size):
        return torch.empty(size, dtype=torch.uint8, device="cuda")

    block(64 * MIB)
    block(96 * MIB)
    print(torch.cuda.get_allocator_backend(), torch.cuda.max_memory_reserved())
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    kept = block(20 * MIB)
    try:
        block(1 << 40)
    except torch.OutOfMemoryError:
        time.sleep(0.2)
    print(type(rmm.mr.get_per_device_resource(0)).__name__, rmm_ext.stats(0).driver_calls)
"""


def report(capsys, *paths):
    assert main(["report", *map(str, paths)]) == 0
    return re.sub(" +", " ", capsys.readouterr().out)


@pytest.mark.gpu
def test_one_job_under_both_allocators(tmp_path, capsys):
    plain, pooled = tmp_path / "plain", tmp_path / "pooled"
    theirs = under_run(tmp_path, JOB, "--pool", "torch", "--stats", "--record", plain)
    ours = under_run(tmp_path, JOB, "--record", pooled)

    assert theirs.stdout.split() == ["native", str(160 * MIB), "CudaMemoryResource", "None"]
    assert re.search(
        r"rmm_ext: rank 0, GPU \w+: live 20.00 MiB, peak live 96.00 MiB, held 20.00 MiB, "
        r"peak held 160.00 MiB, on PyTorch's allocator, not rmm_ext's pool\n",
        theirs.stderr,
    )
    [trace] = traces_in(plain)
    assert (trace.complete, trace.usages[0].final_live_bytes) == (True, 20 * MIB)

    out = report(capsys, plain, pooled)
    _, held, _, calls = ours.stdout.split()
    assert "Allocator PyTorch's allocator rmm_ext's pool\n" in out
    assert f"Peak held 160.00 MiB {int(held) / MIB:.2f} MiB {int(held) / MIB / 160:.2f}\n" in out
    assert "Peak live 96.00 MiB 96.00 MiB 1.00\n" in out
    assert f"Driver calls 5 {calls} " in out  # three cudaMalloc and two cudaFree
    assert all(float(n) > 0.2 for n in re.search(r"Wall time (\S+) s (\S+) s", out).groups())
    assert (
        len(re.findall(r"^[AB]: rank 0 .* 20.00 MiB 3 out of memory too large$", out, re.MULTILINE))
        == 2
    )
    assert out.count("PyTorch asked for 1.00 TiB with 20.00 MiB live") == 2
    assert "Runs side by side" in (plain / "report.html").read_text()


@pytest.mark.gpu
def test_a_killed_job_on_pytorchs_allocator_leaves_its_samples(tmp_path):
    code = """
        import pathlib, torch
        from torch.testing._internal.distributed.fake_pg import FakeStore
        torch.cuda.init()
        torch.distributed.init_process_group("fake", rank=5, world_size=8, store=FakeStore())
        torch.distributed.destroy_process_group()
        kept = torch.empty(3 * MIB, dtype=torch.uint8, device="cuda")
        from rmm_ext._trace.analysis.replay import replay
        folder = pathlib.Path(os.environ["RMM_EXT_RECORD"])
        while not any(replay(path).events for path in folder.glob("*.rmmtrace")):
            time.sleep(0.01)
        os.kill(os.getpid(), 9)
    """
    under_run(tmp_path, code, "--pool=torch", "--record", tmp_path, check=False, timeout=120)
    [trace] = traces_in(tmp_path)
    assert (trace.complete, trace.usages[0].peak.live_bytes) == (False, 3 * MIB)
    assert trace.process.rank == 5  # of a group that came after CUDA, and has gone


@pytest.mark.gpu
def test_a_program_that_installs_our_allocator_is_not_shown_as_pytorchs(tmp_path):
    code = "import torch; rmm_ext.setup(); kept = torch.empty(MIB, device='cuda')"
    notice, stats = under_run(tmp_path, code, "--pool=torch", "--stats").stderr.splitlines()
    assert "in spite of `--pool torch`" in notice
    assert "live 4.00 MiB" in stats and stats.endswith("MiB")


def write_run(folder, ranks, events=None, **description):
    folder.mkdir()
    for rank in ranks:
        peak = traces.one_block((rank + 1) * MIB)
        traces.write(folder / f"{rank}.rmmtrace", events or peak, rank=rank, **description)
    return folder


def test_the_folders_of_a_jobs_nodes_are_one_run(tmp_path, capsys):
    totals = {"wall_ms": 1500, "gpus": {"0": {"driver_calls": 1 << 32}}}
    nodes = [write_run(tmp_path / f"node{n}", [2 * n, 2 * n + 1], **totals) for n in range(2)]
    assert "B / A" not in report(capsys, *nodes)

    out = report(capsys, *nodes, write_run(tmp_path / "[red]early", [0, 1]))
    assert "Folder node0 [red]early\n" in out
    assert "Peak live 4.00 MiB 2.00 MiB 0.50\n" in out
    assert f"Driver calls {4 << 32:,} unknown\nWall time 1.50 s unknown\n" in out
    assert "repeated" not in out


def test_it_says_that_other_libraries_count_on_one_side_only(tmp_path, capsys):
    plain = write_run(tmp_path / "plain", [0], sample_ms=50)
    pooled = write_run(tmp_path / "pooled", [0], [event(1, ALLOCATE, MIB, 0x10, torch=False)])
    assert "other libraries' memory is not counted" in report(capsys, plain, pooled)


def test_each_run_is_timed_from_its_own_first_event(tmp_path, capsys):
    def failing(name, start):
        events = [event(start, ALLOCATE, MIB, 0x10), event(start + 10**9, OUT_OF_MEMORY, MIB)]
        return write_run(tmp_path / name, [0], events)

    assert report(capsys, failing("a", 0), failing("b", 7 * 10**9)).count(" at 1.00 s: ") == 2
