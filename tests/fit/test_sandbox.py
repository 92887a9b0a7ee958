"""The job does no harm. These jobs need no torch, and touch only what the tests set up."""

import os
import signal
import socket
import sys
import textwrap
import threading
import time

import psutil
import pytest

from rmm_ext._fit import cards, trial
from rmm_ext._fit.errors import FitError
from support import no_driver, run

pytestmark = pytest.mark.simulated


def run_job(code, *, is_sandboxed=True, seconds=60):
    job = trial.Job(
        command=[sys.executable, "-c", textwrap.dedent(code)],
        card=cards.find("l4"),
        gpus=1,
        steps=3,
        ranks=[0],
        may_add_ranks=True,
        allowance=0,
        nccl_allowance=0,
        seconds=seconds,
        is_sandboxed=is_sandboxed,
        environment=dict(os.environ),
        surveys=False,
    )
    return trial.run(job, threading.Event(), lambda _: None, lambda _: None)


def in_own_namespace(code, **options):
    command = ["unshare", "--map-root-user", "--mount", sys.executable, "-c", textwrap.dedent(code)]
    return run(command, env={"PYTHONPATH": ":".join(sys.path)}, **options)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mode) for path in files}


def test_writes_seem_to_succeed_and_are_thrown_away(tmp_path):
    for name in ("best.pt", "log.txt", "old/a.pt", "mapped.bin"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("precious")
    before, in_shared_memory = contents(tmp_path), f"/dev/shm/fit-test-{os.getpid()}"
    os.chdir(tmp_path)
    outcome = run_job(f"""
        import mmap, os, shutil, subprocess
        open("new.pt", "w").write("garbage")
        os.replace("new.pt", "best.pt")
        os.chmod("best.pt", 0o400)
        subprocess.run("echo more >> log.txt", shell=True, check=True)
        shutil.rmtree("old")
        os.mkdir("old")
        with open("{tmp_path}/mapped.bin", "r+b") as file:
            mmap.mmap(file.fileno(), 0)[:4] = b"junk"
        open("{in_shared_memory}", "w").close()
        names = "best.pt", "log.txt", "mapped.bin"
        print([open(name).read() for name in names], os.listdir("old"))
        print(sorted(os.listdir("/dev")))
    """)
    assert outcome.status == 0, outcome.output
    written, devices = outcome.output.splitlines()
    assert written == r"['garbage', 'preciousmore\n', 'junkious'] []"
    assert devices == str(
        "fd full null ptmx pts random shm stderr stdin stdout urandom zero".split()  # noqa: SIM905
    )
    assert contents(tmp_path) == before
    assert not os.path.exists(in_shared_memory)


@pytest.mark.parametrize("is_sandboxed", [True, False])
def test_servers_outside_are_out_of_reach_but_the_jobs_own_are_not(tmp_path, is_sandboxed):
    path = str(tmp_path / "socket")
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as local:
        local.bind(path)
        local.listen()
        code = f"""
            import socket
            own = socket.create_server(("127.0.0.1", 0))
            print(socket.socket().connect_ex({server.getsockname()}) == 0)
            print(socket.socket(socket.AF_UNIX).connect_ex({path!r}) == 0)
            print(socket.socket().connect_ex(own.getsockname()) == 0)
        """
        outcome = run_job(code, is_sandboxed=is_sandboxed)
    assert outcome.output.split() == [str(not is_sandboxed)] * 2 + ["True"]


def test_a_large_checkpoint_of_zeros_reads_back_and_takes_little_memory(tmp_path):
    outcome = run_job(f"""
        import os, time
        with open("{tmp_path}/large.pt", "w+b") as file:
            for _ in range(30):
                file.write(b"name" + bytes(10 << 20))
            while os.fstat(file.fileno()).st_blocks * 512 > 100 << 20:
                time.sleep(0.05)
            file.seek(0)
            assert all(file.read(4 + (10 << 20)) == b"name" + bytes(10 << 20) for _ in range(30))
    """)
    assert outcome.status == 0, outcome


def test_a_folder_with_a_mount_under_it_is_protected_too(tmp_path):
    (tmp_path / "a b,c:d").mkdir()
    (tmp_path / "beside.pt").write_text("precious")
    code = f"""
        import os, runpy, subprocess
        os.chdir({str(tmp_path)!r})
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "a b,c:d"], check=True)
        open("a b,c:d/inside.pt", "w").write("precious")
        names = ["beside.pt", "a b,c:d/inside.pt"]
        run_job = runpy.run_path({__file__!r})["run_job"]
        outcome = run_job(f"for name in {{names}}: open(name, 'r+').write('junk')")
        print(outcome.status, outcome.output, *(open(name).read() for name in names))
    """
    assert in_own_namespace(code).stdout.split() == ["0", "precious", "precious"]


def running_with(word):
    processes = psutil.process_iter(["cmdline", "status"])
    return [each for each in processes if word in (each.info["cmdline"] or ())]


DAEMON = """
import signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
sleeper = [sys.executable, "-c", "import time; time.sleep(100)", {word!r}]
subprocess.Popen(sleeper, start_new_session=True)
print("started", flush=True)
"""


@pytest.mark.parametrize("is_sandboxed", [True, False])
def test_a_daemon_does_not_outlive_the_job(tmp_path, is_sandboxed):
    outcome = run_job(DAEMON.format(word=str(tmp_path)), is_sandboxed=is_sandboxed)
    assert (outcome.status, outcome.output) == (0, "started\n")
    assert running_with(str(tmp_path)) == []


def test_a_job_is_ended_at_its_time_limit():
    outcome = run_job("import time; time.sleep(100)", seconds=0.5)
    assert "Raise --timeout" in outcome.interruption
    assert outcome.seconds < 50


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left_when_the_command_is_interrupted(tmp_path, number):
    word = str(tmp_path / "daemon")
    job = [sys.executable, "-c", DAEMON.format(word=word) + "time.sleep(100)"]
    environment = {name: value for name, value in no_driver().items() if value is not None}
    command = [sys.executable, "-m", "rmm_ext", "fit", "--gpu", "l4", "--", *job]
    process = psutil.Popen(command, env=environment | {"TMPDIR": str(tmp_path)})
    while len(running_with(word)) < 2:
        assert process.poll() is None
        time.sleep(0.1)
    started = process.children(recursive=True)
    process.send_signal(number)
    process.wait()
    if number == signal.SIGKILL:
        psutil.wait_procs(started, timeout=30)
    else:
        assert list(tmp_path.glob("rmm-ext-fit-*")) == []
    assert [each for each in started if each.is_running() and each.status() != "zombie"] == []


def test_without_namespaces_the_job_is_refused_and_not_run(tmp_path):
    code = f"""
        import runpy
        open("/proc/sys/user/max_user_namespaces", "w").write("0")  # in our own namespace only
        run_job = runpy.run_path({__file__!r})["run_job"]
        run_job("open({str(tmp_path / "ran")!r}, 'w')")
    """
    error = in_own_namespace(code, check=False).stderr
    assert f"{FitError.__name__}: this system refused the sandbox" in error
    assert "--no-sandbox" in error
    assert not (tmp_path / "ran").exists()
