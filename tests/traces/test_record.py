import re
import signal

import numpy as np
import pytest

from cli.programs import traces_in, under_run
from rmm_ext._trace.format.reader import TraceReader
from traces.traces import ALLOCATE, FREE, MIB, OUT_OF_MEMORY

pytestmark = pytest.mark.gpu


def recorded(folder, code, *options, **keywords):
    result = under_run(folder, code, "--record", folder, *options, **keywords)
    [trace] = traces_in(folder)
    return result, trace


def test_every_field_is_recorded(tmp_path):
    code = """
        from rmm.pylibrmm.stream import Stream
        os.chdir("/")
        with _cuda.activated(0):
            stream = Stream()
            block = rmm.DeviceBuffer(size=3 * MIB, stream=stream)
            print(block.ptr, stream.__cuda_stream__()[1], rmm_ext.stats(0).held_bytes, os.getpid())
            time.sleep(0.05)
            try:
                rmm.DeviceBuffer(size=2 << 30)
            except MemoryError:
                del block
    """
    env = {"RANK": 5, "WORLD_SIZE": 8, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
    result, trace = recorded(tmp_path, code, "--maximum-pool-size=1GiB", env=env)

    address, stream, held, pid = map(int, result.stdout.split())
    [events] = TraceReader(trace.path).batches()
    events = events[np.isin(events["kind"], [ALLOCATE, FREE, OUT_OF_MEMORY])]
    assert events[["kind", "address", "bytes", "stream", "is_torch"]].tolist() == [
        (ALLOCATE, address, 3 * MIB, stream, 0),
        (OUT_OF_MEMORY, 0, 2 << 30, 0, 0),
        (FREE, address, 3 * MIB, stream, 0),
    ]
    assert events["time"][1] - events["time"][0] >= 50_000_000
    assert trace.usages[0].peak.held_bytes == held
    process = trace.process
    assert (process.rank, process.world_size, process.device, process.pid) == (
        5,
        8,
        0,
        pid,
    )
    assert (
        trace.complete and trace.path.name.startswith("rank5-") and "program.py" in process.command
    )


def test_threads_lose_nothing_and_host_memory_stays_flat(tmp_path):
    code = """
        import resource, threading

        def churn():
            with _cuda.activated(0):
                pool = rmm.mr.get_per_device_resource(0)
                for _ in range(50_000):
                    pool.deallocate(pool.allocate(512), 512)

        def peak_after_churning():
            threads = [threading.Thread(target=churn) for _ in range(4)]
            [thread.start() for thread in threads]
            [thread.join() for thread in threads]
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

        before = peak_after_churning()
        assert peak_after_churning() - before < 10 * MIB  # the round's events take 14 MiB
    """
    _, trace = recorded(tmp_path, code)
    [usage] = trace.usages
    assert (usage.allocations, usage.final_live_bytes) == (400_000, 0)
    assert usage.peak.live_bytes <= 4 * 512


def test_a_killed_job_leaves_a_trace_that_opens(tmp_path):
    code = """
        from rmm_ext._trace.analysis.replay import replay
        from pathlib import Path
        blocks = [buffer(MIB) for _ in range(10)]
        folder = Path(os.environ["RMM_EXT_RECORD"])
        while not any(replay(path).events > 10 for path in folder.glob("*.rmmtrace")):
            time.sleep(0.01)
        os.kill(os.getpid(), 9)
    """
    result, trace = recorded(tmp_path, code, check=False, timeout=60)
    assert result.returncode == -signal.SIGKILL
    assert (trace.complete, trace.usages[0].peak.live_bytes) == (False, 10 * MIB)


def test_a_full_disk_stops_the_recording_and_not_the_program(tmp_path):
    # A limit on file size fails a write half-way as a full disk does, and needs no privilege.
    code = """
        import resource
        buffer(512)  # the simulated GPUs' pages are files too
        with _cuda.activated(0):
            resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
            for _ in range(150_000):  # more than the buffers hold
                rmm.DeviceBuffer(size=512)
        print("trained")
    """
    result, trace = recorded(tmp_path, code)
    assert result.stdout == "trained\n"
    [warning] = result.stderr.splitlines()
    assert re.search(f"stopped recording to {re.escape(str(trace.path))}: File too large", warning)
    assert not trace.complete and trace.events > 4000


def test_a_folder_that_vanishes_is_a_warning(tmp_path):
    code = "os.rmdir(os.environ['RMM_EXT_RECORD']); buffer(MIB)"
    result = under_run(tmp_path, code, "--record", tmp_path / "gone")
    assert re.search("stopped recording to .*gone.*: No such file", result.stderr)


def test_a_fork_of_a_recording_process_writes_nothing(tmp_path):
    code = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        block = buffer(MIB)
        if os.fork() == 0:
            sys.exit()
        assert os.wait()[1] == 0
        other = buffer(MIB)
    """
    result, trace = recorded(tmp_path, code, "--stats")
    assert len(result.stderr.splitlines()) == 1
    assert (trace.complete, trace.usages[0].final_live_bytes) == (True, 2 * MIB)


def test_tensors_of_graphs_and_mem_pools_are_recorded(tmp_path):
    code = """
        import torch
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            kept = torch.empty(3 * MIB, dtype=torch.uint8, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            torch.empty(5 * MIB, dtype=torch.uint8, device="cuda").zero_()
    """
    [events] = TraceReader(recorded(tmp_path, code)[1].path).batches()
    events = events[np.isin(events["kind"], [ALLOCATE, FREE]) & (events["bytes"] > MIB)]
    assert events[["kind", "bytes", "is_torch"]].tolist()[:3] == [
        (ALLOCATE, 3 * MIB, 1),
        (ALLOCATE, 5 * MIB, 1),
        (FREE, 5 * MIB, 1),
    ]
