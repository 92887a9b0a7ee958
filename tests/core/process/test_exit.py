"""The process ends cleanly, whatever is still alive."""

import signal
import subprocess
import sys

import pytest

from support import run_python

pytestmark = pytest.mark.gpu

START = """
import os, threading, torch, rmm, rmm_ext
rmm_ext.setup()
"""

EVERYTHING_ALIVE = """
import torch.distributed as dist
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
in_a_global, buffer = torch.zeros(1000, device="cuda"), rmm.DeviceBuffer(size=1000)
cycle = [torch.zeros(1000, device="cuda")]
cycle.append(cycle)
in_a_global.record_stream(torch.cuda.Stream())
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    output = in_a_global + 1

started = threading.Event()
def hold(block):
    started.set()
    threading.Event().wait()
def churn(pool):
    while True:
        pool.deallocate(pool.allocate(1 << 26), 1 << 26)
threading.Thread(target=hold, args=(torch.zeros(9, device="cuda"),), daemon=True).start()
threading.Thread(target=churn, args=(rmm.mr.get_per_device_resource(0),), daemon=True).start()
started.wait()

def callbacks(write=os.write, upstream=rmm.mr.CudaMemoryResource()):
    scope = {"write": write, "upstream": upstream}  # not this module's, which would keep `last`
    free = eval("lambda p, n, s: (write(1, b'freed'), upstream.deallocate(p, n, s))", scope)
    return rmm.mr.CallbackMemoryResource(upstream.allocate, free)
import types, sys
rmm_ext.reinitialize(resource_factory=callbacks)
sys.modules["holder"] = types.ModuleType("holder")
sys.modules["holder"].last = torch.empty(10, device="cuda")
rmm_ext.reinitialize()
"""

FORK_DURING_SETUP = """
import signal, sys
kept, buffer = torch.tensor([7, 8]).cuda(), rmm.DeviceBuffer(size=1000)
building, forked = threading.Event(), threading.Event()
def factory():
    building.set()
    forked.wait()
    return rmm_ext.mr.VirtualPoolMemoryResource()
threading.Thread(target=rmm_ext.setup, kwargs={"resource_factory": factory}).start()
building.wait()
if not (child := os.fork()):
    signal.alarm(30)
    try:
        rmm_ext.setup()
    except RuntimeError as error:
        print("spawn" in str(error))
    sys.exit()  # through the exit handlers and destructors, which os._exit would skip
forked.set()
print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), kept.tolist())
"""

STEPS = """
model = torch.nn.Linear(256, 256, device="cuda")
for step in range(10**9):
    model(torch.zeros(1 + step % 5000, 256, device="cuda")).sum().backward()
    if step == 3:
        print("training", flush=True)
"""


def test_exit_with_everything_alive_is_silent_and_frees_reach_their_resource():
    result = run_python("-c", START + EVERYTHING_ALIVE, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert result.stdout == "freed"
    assert [line for line in result.stderr.splitlines() if "compiling" not in line.lower()] == []


def test_a_fork_made_while_a_thread_is_in_setup_is_refused_the_gpu_and_exits_normally():
    result = run_python("-c", START + FORK_DURING_SETUP)
    assert result.stdout == "True\n0 [7, 8]\n"
    assert "rmm_ext" not in result.stderr.replace("rmm_ext: compiling", "")


def test_ctrl_c_during_a_step_is_a_plain_keyboard_interrupt():
    restore = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)"
    command = [sys.executable, "-c", restore + START + STEPS]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as job:
        try:
            assert job.stdout.readline() == "training\n"
            job.send_signal(signal.SIGINT)
            _, errors = job.communicate(timeout=60)
        finally:
            job.kill()
    assert job.returncode == -signal.SIGINT
    assert errors.splitlines()[-1] == "KeyboardInterrupt"
