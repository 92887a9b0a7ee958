"""`rmm-ext top`. Jobs are forks of the test, and it asks no others that may run beside them."""

import contextlib
import ctypes
import dataclasses
import json
import os
import pty
import re
import select
import signal
import socket
import subprocess
import sys
import termios
import time
import traceback

import psutil
import pytest
import torch

import rmm_ext
from cli import programs
from rmm_ext._cli import main
from rmm_ext._cli.top import asking
from support import run

pytestmark = pytest.mark.simulated(devices=2, gib=1)

MIB = 1 << 20


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


@pytest.fixture
def pids(monkeypatch):
    """The test's own jobs."""
    own, find = [], asking.find_jobs
    monkeypatch.setattr(asking, "find_jobs", lambda: [job for job in find() if job[0] in own])
    yield own
    for pid in own:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


@pytest.fixture
def start(pids):
    """Runs a generator up to its `yield`. Returns the job's pid and what it yielded."""

    def started(job, **variables):
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            try:
                os.environ.update(variables)
                running = job()
                os.write(writer, json.dumps(next(running)).encode())
                next(running, None)
                time.sleep(300)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        os.close(writer)
        pids.append(pid)
        return pid, json.loads(os.read(reader, 1 << 16))

    return started


@pytest.fixture
def top(capsys):
    def printed(*arguments, status=0):
        assert main(["top", *map(str, arguments)]) == status
        out, error = capsys.readouterr()
        return json.loads(out)["processes"] if "--json" in arguments else out + error

    return printed


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def holding():
    rmm_ext.setup(maximum_pool_size="900MiB")
    model = torch.nn.Linear(2048, 2048, bias=False).cuda()
    block(200 * MIB)
    kept = block(64 * MIB)
    yield dataclasses.asdict(rmm_ext.stats())
    time.sleep(300)
    del model, kept


def test_it_lists_each_rank_with_its_own_figures(start, top):
    launcher = {"WORLD_SIZE": "2", "CUDA_VISIBLE_DEVICES": "1,0"}
    jobs = [start(holding, RANK=rank, LOCAL_RANK=rank, **launcher) for rank in "10"]

    rows = top("--json")
    assert [(row["rank"], row["gpu"]) for row in rows] == [(0, 1), (1, 0)]
    for row, (pid, stats) in zip(rows, jobs[::-1], strict=True):
        assert {key: row[key] for key in (*stats, "pid")} == stats | {"pid": pid}
    line = rf"{jobs[0][0]} +1 +0 +80.00 MiB .* 216.00 MiB +\S+.* test_top.py:\d+ in block "
    assert re.search(line, top())


def test_a_rank_can_come_from_the_process_group(start, top):
    def job():
        from torch.testing._internal.distributed.fake_pg import FakeStore

        rmm_ext.setup()
        torch.distributed.init_process_group("fake", store=FakeStore(), rank=5, world_size=8)
        yield

    start(job)
    assert [row["rank"] for row in top("--json")] == [5]


def test_it_explains_a_rank_that_waits_in_a_collective(start, top):
    def job():
        running = holding()
        next(running)
        store = torch.distributed.HashStore()
        yield repr(rmm_ext.explain())
        store.wait(["the other rank"])

    pid, explanation = start(job)
    assert explanation in top(pid)
    assert top(pid, "--json")[0]["kinds"]["parameters"] == 16 * MIB


def test_a_job_that_keeps_the_gil_still_names_its_lines(start, top, monkeypatch):
    def job():
        running = holding()
        yield next(running)
        ctypes.PyDLL(None).sleep(300)

    pid, _ = start(job)
    monkeypatch.setattr(asking, "EXPLANATION_SECONDS", 0.2)
    eventually(lambda: psutil.Process(pid).status() == "sleeping")
    for _ in range(2):  # the second time, the first question still waits
        out = top(pid)
        assert re.search(r"64.00 MiB  \S+test_top.py:\d+ in block", out) and "the GIL" in out


def test_a_job_that_hangs_in_the_allocator_gives_its_last_figures(start, top):
    go, going = os.pipe()

    def job():
        running = holding()
        yield next(running)
        os.read(go, 1)
        # Simulated GPUs always finish. This hook runs under the same lock as a wait for the GPU.
        core = ctypes.CDLL(rmm_ext._native._top.__file__)
        core.rmm_ext_name_autograd_nodes(ctypes.CDLL(None).pause)
        block(100 * MIB)

    pid, _ = start(job)
    assert top("--json")[0]["stale_seconds"] is None
    os.write(going, b"x")
    out = eventually(lambda: "waiting for the GPU" in (out := top(pid)) and out)
    assert re.search(r"64.00 MiB  \S+test_top.py:\d+ in block", out)


def test_asking_does_not_spoil_a_capture(start, top):
    go, going = os.pipe()
    done, finishing = os.pipe()

    def job():
        rmm_ext.setup()
        block(MIB).record_stream(torch.cuda.Stream())
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            block(8 * MIB).zero_()
            yield
            os.read(go, 1)
        os.write(finishing, b"x")

    pid, _ = start(job)
    os.close(finishing)
    assert "kept for CUDA graphs" in top(pid)
    os.write(going, b"x")
    assert os.read(done, 1) == b"x"


def test_growth_is_of_the_level_between_steps(start, top):
    def job(kept_bytes):
        rmm_ext.setup()
        kept = []
        yield
        while True:
            activations = block((100 + len(kept) % 7 * 50) * MIB)
            time.sleep(0.05)
            del activations
            kept.append(block(kept_bytes))

    def growths():
        rows = top("--json")
        return len(rows) == 2 and [row["growth_bytes_per_second"] for row in rows]

    start(lambda: job(0), RANK="0", LOCAL_RANK="0", WORLD_SIZE="2")
    start(lambda: job(MIB), RANK="1", LOCAL_RANK="1", WORLD_SIZE="2")
    level, rising = eventually(lambda: all(n is not None for n in growths()) and growths())
    assert level == 0 and MIB < rising < 25 * MIB


def test_a_stopped_job_is_listed_and_a_killed_one_leaves_nothing(start, top, monkeypatch):
    def job():
        rmm_ext.setup()
        if not (worker := os.fork()):  # as a DataLoader's, which can outlive the job
            time.sleep(60)
            os._exit(0)
        yield worker

    pid, worker = start(job)
    assert not psutil.Process(pid).net_connections("inet")
    os.kill(pid, signal.SIGSTOP)
    os.waitpid(pid, os.WUNTRACED)
    monkeypatch.setattr(asking, "FIGURES_SECONDS", 0.1)
    assert "(does not answer)" in top() and "kill -CONT" in top(pid, status=1)
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    eventually(lambda: not asking.find_jobs())
    os.kill(worker, signal.SIGKILL)
    assert "No process of yours" in top() and "there is no process" in top(pid, status=1)
    assert "has no rmm_ext pool" in top(os.getpid(), status=1)


def test_a_job_under_run_tells_another_user_nothing(tmp_path, pids, top, monkeypatch):
    """The job is made to believe that it is another user's, which needs no privilege."""
    other = os.geteuid() + 1
    (tmp_path / "user.c").write_text(f"unsigned geteuid(void) {{ return {other}; }}")
    run(["cc", "-shared", "-fPIC", "user.c", "-o", "user.so"], cwd=tmp_path)
    program = programs.write(tmp_path, "kept = buffer(MIB); print(flush=True); input()")
    preload = f"{os.environ['LD_PRELOAD']}:{tmp_path / 'user.so'}"
    with subprocess.Popen(
        [sys.executable, "-m", "rmm_ext", "run", program],
        env=os.environ | {"LD_PRELOAD": preload},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as job:
        pids.append(job.pid)
        job.stdout.readline()
        assert top("--json") == []
        monkeypatch.setattr(os, "geteuid", lambda: other)
        [(_, name)] = asking.find_jobs()
        assert top("--json") == []  # nor is a socket trusted for its name
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as client:
            client.connect(f"\0{name}")
            with contextlib.suppress(ConnectionError):
                client.send(b"e")
                assert client.recv(100) == b""
        job.communicate(b"\n")
    assert job.returncode == 0


def test_names_stay_text_in_a_terminal_that_refreshes(start, top, monkeypatch):
    def job():
        rmm_ext.setup()
        names = {"torch": torch}
        code = "kept = torch.empty(1 << 24, device='cuda')"
        exec(compile(code, '/job/[red]"\\\x1b]0;x\x07\x9b\u202e\n.py', "exec"), names)
        yield
        time.sleep(300)

    pid, _ = start(job)
    for out in (top(), top(pid)):
        assert '[red]"\\' in out and out.replace("\n", "").isprintable()

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "200")
    screen, terminal = pty.openpty()
    before = termios.tcgetattr(terminal)
    if not (viewer := os.fork()):
        with open(terminal, "w") as sys.stdout, open(os.dup(terminal)) as sys.stdin:
            os._exit(main(["top"]))
    shown = b""
    for _ in range(2):  # a key refreshes it at once
        seen = shown.count(b"[red]")
        while shown.count(b"[red]") == seen:
            shown += os.read(screen, 1 << 16)
        os.write(screen, b" ")
    os.write(screen, b"q")
    while not (ended := os.waitpid(viewer, os.WNOHANG))[0]:
        if select.select([screen], [], [], 0.05)[0]:
            shown += os.read(screen, 1 << 16)
    assert ended[1] == 0 and termios.tcgetattr(terminal) == before
    assert b"\x07" not in shown and b"\x1b]" not in shown
