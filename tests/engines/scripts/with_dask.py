"""Starts two workers of Dask-CUDA on loopback, and looks at their memory."""

import contextlib
import subprocess
import sys
from pathlib import Path

from dask_cuda import LocalCUDACluster

from distributed import Client, LocalCluster

MIB = 1 << 20
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
LOOPBACK["worker_dashboard_address"] = "127.0.0.1:0"


def look():
    import rmm
    import torch

    import rmm_ext
    import simcuda
    from rmm_ext._native import _cuda

    _kept = torch.empty(MIB, device="cuda"), rmm.DeviceBuffer(size=MIB)
    assert torch.cuda.memory_allocated() == 4 * MIB
    assert simcuda.contexts() == {0}
    return _cuda.device_uuid(0), rmm_ext.stats()


@contextlib.contextmanager
def workers_of_the_command():
    with LocalCluster(n_workers=0, **LOOPBACK) as cluster:
        command = [sys.executable, "-m", "dask", "cuda", "worker", cluster.scheduler_address]
        command += ["--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"]
        command += ["--rmm-pool-size=256MiB", "--rmm-maximum-pool-size=2GiB"]
        command += ["--set-rmm-allocator-for-libs=torch", "--rmm-track-allocations"]
        with subprocess.Popen(command) as workers:
            try:
                yield cluster
            finally:
                workers.terminate()


def start(scenario):
    if scenario == "command":
        return workers_of_the_command()
    options = {"rmm_pool_size": "256MiB", "rmm_allocator_external_lib_list": ["torch"]}
    if scenario == "managed":
        options["rmm_managed_memory"] = True
    if scenario == "setup":
        import rmm_ext

        rmm_ext.setup()
        options |= {"rmm_maximum_pool_size": 0.25, "rmm_log_directory": "."}
    return LocalCUDACluster(**LOOPBACK, **options)


if __name__ == "__main__":
    scenario = sys.argv[1]
    with start(scenario) as cluster, Client(cluster) as client:
        client.wait_for_workers(2, timeout=200)
        seen = dict(client.run(look).values())
    assert len(seen) == 2
    for stats in seen.values():
        if scenario == "managed":
            assert stats.resource == "PoolMemoryResource"
        else:
            assert (stats.resource, stats.live_bytes) == ("VirtualPoolMemoryResource", 5 * MIB)
            assert (stats.held_bytes, stats.maximum_bytes) == (256 * MIB, 2048 * MIB)
    assert len(list(Path().glob("rmm_log*"))) == (2 if scenario == "setup" else 0)
