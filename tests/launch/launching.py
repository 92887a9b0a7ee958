"""Runs real launchers where they can reach nothing but loopback."""

import json
import os
import re
import shlex
import sys
from collections import Counter
from pathlib import Path

from support import REAL_GPUS, run

HERE = Path(__file__).parent
MPIEXEC = Path(sys.executable).with_name("mpiexec")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
# NCCL needs real GPUs.
ON_GPUS = [] if REAL_GPUS else ["--backend", "gloo"]
ON_CPU = ["--device", "cpu"]
# What `ip link set lo up` does. GPU machines often have no `ip`.
_LOOPBACK_UP = """
import fcntl, socket, struct
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
"""


def loopback_only(command, folder, env=None, **options):
    """Runs a command in a network of its own. Whatever it leaves running ends with it."""
    with_the_test = ["setpriv", "--pdeathsig", "KILL"]
    namespaces = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if os.geteuid():
        namespaces += ["--map-current-user", "--keep-caps"]
    environment = {
        "PATH": f"{os.environ['PATH']}:/usr/sbin:/sbin",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "AUDIT_FOLDER": folder,
    }
    if not REAL_GPUS:
        environment["PYTHONPATH"] = f"{os.environ['PYTHONPATH']}:{HERE / 'audit'}"
    # Not exec: the shell stays as process 1, which ignores signals and adopts orphans.
    lo_up = shlex.join([sys.executable, "-I", "-S", "-c", _LOOPBACK_UP])
    shell = ["sh", "-c", f'{lo_up} && "$@"; exit $?', "sh"]
    options = {"env": environment | (env or {}), "cwd": folder, "timeout": 540} | options
    return run([*with_the_test, *namespaces, *shell, *command], **options)


def loss(output):
    return float(re.search(r"^loss (\S+)$", output, re.MULTILINE)[1])


def assert_on_own_gpus(output, folder, devices, least_bytes=1, order=list, jobs=1):
    """Each rank trained from a pool on its device, and never had memory on another."""
    ranks = re.findall(r"^rank \d+: cuda:(\d+), peak (\d+) bytes", output, re.MULTILINE)
    assert order(int(device) for device, _ in ranks) == devices, output
    assert all(int(peak) >= least_bytes for _, peak in ranks)
    if REAL_GPUS:
        return
    records = [json.loads(path.read_text()) for path in Path(folder).glob("*.json")]
    assert list(Counter(record["gpu"] for record in records).values()) == [jobs] * len(devices)
    assert all(record["memory"] == [record["gpu"]] for record in records), records
    assert all(record["visible"] > 1 for record in records), records
