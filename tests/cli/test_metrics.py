"""`run --metrics`, read with Prometheus's own parser."""

import json
import threading

import pytest
from prometheus_client.parser import text_string_to_metric_families

from cli.programs import under_run
from rmm_ext._base.stats_record import Stats
from rmm_ext._cli import main
from rmm_ext._cli.watching.metrics import render
from rmm_ext._cli.watching.own_file import OwnFile
from rmm_ext._trace.format import Gpu, Process

MIB = 1 << 20
WAIT = """
    from pathlib import Path

    def wait_for(pattern, ending):
        for _ in range(3000):
            for path in Path(os.environ["RMM_EXT_METRICS"]).parent.glob(pattern):
                if f"{ending}\\n" in path.read_text():
                    return
            time.sleep(0.01)
        sys.exit(f"no line of {pattern} ends in {ending}")
"""


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def figures(path, gpu=None):
    found = [s for s in samples(path.read_text()) if gpu in (None, s.labels["gpu"])]
    return {sample.name.removeprefix("rmm_ext_"): sample.value for sample in found}


@pytest.mark.simulated(devices=3, gib=1)
def test_it_follows_the_job_and_touches_no_other_gpu(tmp_path):
    code = """
    import simcuda
    kept = buffer(8 * MIB, 1)
    wait_for("job.prom", 8 * MIB)
    with _cuda.activated(2):  # RMM's own free would otherwise go back to device 0
        buffer(64 * MIB, 2)
    rmm_ext.reset_peak(2)
    try:
        buffer(1 << 40, 2)
    except MemoryError:
        print(sorted(simcuda.contexts()))
    """
    path = tmp_path / "new" / "job.prom"
    assert under_run(tmp_path, WAIT + code, "--metrics", path).stdout == "[1, 2]\n"
    assert list(path.parent.iterdir()) == [path]
    found = samples(path.read_text())
    assert {(s.labels["rank"], s.labels["gpu"]) for s in found} == {("0", "1"), ("0", "2")}
    one, two = figures(path, "1"), figures(path, "2")
    assert (one["live_bytes"], one["torch_live_bytes"]) == (8 * MIB, 0)
    assert (two["live_bytes"], two["peak_live_bytes"]) == (0, 64 * MIB)
    assert (one["failed_requests_total"], two["failed_requests_total"]) == (0, 1)
    assert one["updated_timestamp_seconds"] == pytest.approx(path.stat().st_mtime, abs=60)


@pytest.mark.simulated(devices=2, gib=1)
def test_each_process_that_allocates_has_a_file(tmp_path):
    code = """
    import subprocess
    child = "import rmm; kept = rmm.DeviceBuffer(size={})".format
    if not os.fork():
        sys.exit()
    os.wait()
    kept = buffer(MIB)
    wait_for("job.prom", MIB)
    if not os.fork():
        sys.exit()
    os.wait()
    subprocess.run([sys.executable, "-c", child(2 * MIB)], check=True)
    rank = {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}
    for size in (3, 4):  # as after a restart
        subprocess.run([sys.executable, "-c", child(size * MIB)], env=os.environ | rank, check=True)
    """
    folder = tmp_path / "metrics"
    under_run(tmp_path, WAIT + code, "--metrics", folder / "job.prom")
    files = {figures(path)["live_bytes"] / MIB: path for path in folder.iterdir()}
    labels = {size: samples(path.read_text())[0].labels for size, path in files.items()}
    assert {size: path.name for size, path in files.items()} == {
        1: "job.prom",
        2: "job.{host}-{pid}.prom".format(**labels[2]),
        4: "job.rank1.prom",
    }
    assert labels[4]["rank"] == "1"


@pytest.mark.gpu
@pytest.mark.parametrize("pool", ["virtual", "torch"])
def test_it_goes_on_during_a_capture(tmp_path, pool):
    code = """
    import torch
    try:
        torch.empty(1 << 40, device="cuda")
    except torch.OutOfMemoryError:
        pass
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        kept = torch.empty(48 * MIB, dtype=torch.uint8, device="cuda")
        path = Path(os.environ["RMM_EXT_METRICS"])
        path.unlink(missing_ok=True)
        wait_for("job.prom", "")
    graph.replay()
    """
    path = tmp_path / "job.prom"
    under_run(tmp_path, WAIT + code, "--pool", pool, "--metrics", path)
    found = figures(path)
    assert 48 * MIB <= found["torch_live_bytes"] == found["live_bytes"] <= found["held_bytes"]
    assert found["failed_requests_total"] == 1


@pytest.mark.simulated(devices=1, mib=64)
def test_paused_and_overflowing_bytes_are_told(tmp_path):
    code = """
    with rmm_ext.region("cache"):
        cache = buffer(16 * MIB)
    rmm_ext.pause("cache", keep=False)
    kept = buffer(80 * MIB)
    """
    path = tmp_path / "job.prom"
    under_run(tmp_path, code, "--overflow", "32MiB", "--metrics", path)
    found = figures(path)
    assert (found["paused_bytes"], found["overflow_bytes"]) == (16 * MIB, 16 * MIB)


@pytest.mark.gpu
def test_a_full_disk_gives_one_warning_and_the_file_comes_back(tmp_path):
    code = """
    import resource
    kept = buffer(MIB)
    wait_for("job.prom", MIB)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    kept = buffer(6 * MIB)
    time.sleep(2.5)
    wait_for("job.prom", MIB)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    """
    path = tmp_path / "metrics" / "job.prom"
    result = under_run(tmp_path, WAIT + code, "--metrics", path)
    assert result.stderr.count(f"cannot write {path}: File too large") == 1
    assert list(path.parent.iterdir()) == [path]
    assert figures(path)["live_bytes"] == 6 * MIB


def test_labels_stay_text_and_unknown_figures_are_left_out():
    host = 'a"} 1\nforged{b="\\n\\ é'
    process = Process(rank=3, pid=7, host=host, gpus={0: Gpu(number=5)})
    stats = Stats(device=0, resource="any", live_bytes=1 << 40, driver_calls=0)
    found = samples(render(process, {0: stats}, 1.5))
    assert all(s.labels == {"rank": "3", "gpu": "5", "host": host, "pid": "7"} for s in found)
    assert {sample.name: sample.value for sample in found} == {
        "rmm_ext_live_bytes": 1 << 40,
        "rmm_ext_driver_calls_total": 0,
        "rmm_ext_updated_timestamp_seconds": 1.5,
    }


def test_a_reader_sees_whole_versions_and_a_rival_never_gets_the_name(tmp_path):
    names = [tmp_path / "first", tmp_path / "second"]
    versions = [b"a" * 100_000, b"b" * 50_000]
    file = OwnFile(names)
    file.write(versions[0])
    writer = threading.Thread(target=lambda: [file.write(data) for data in versions * 200])
    writer.start()
    while writer.is_alive():
        assert names[0].read_bytes() in versions
        rival = OwnFile(names)
        assert rival.path == names[1]
        rival.remove()
    file.close()
    assert OwnFile(names).path == names[0]


def test_a_path_is_checked_before_the_job_starts(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    for path, reason in [(".", "plain file"), ("new/", "plain file"), ("file/a", "it is a file")]:
        assert main(["env", "--metrics", path]) == 1
        assert reason in capsys.readouterr().err
    assert main(["env", "--json", "--metrics", " job.prom "]) == 0
    assert json.loads(capsys.readouterr().out)["RMM_EXT_METRICS"] == str(tmp_path / "job.prom")
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.simulated(devices=1, gib=1)
@pytest.mark.parametrize(("pool", "peak"), [("virtual", 64 * MIB), ("rmm", None)])
def test_peaks_outlast_a_new_pool_that_can_tell_its_own(tmp_path, pool, peak):
    code = f"""
    buffer(64 * MIB, 0)
    rmm_ext.reinitialize(pool={pool!r}, initial_pool_size=0)
    buffer(MIB, 0)
    """
    under_run(tmp_path, code, "--metrics", tmp_path / "job.prom")
    found = figures(tmp_path / "job.prom")
    assert (found.get("peak_live_bytes"), found["peak_held_bytes"]) == (peak, 64 * MIB)
