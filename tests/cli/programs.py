"""Runs small programs under `rmm-ext run`."""

import textwrap

from rmm_ext._trace.analysis.replay import replay
from support import run_python

# RMM alone starts ten times faster than torch.
PRELUDE = """
import ctypes, os, sys, time
import rmm, rmm_ext
from rmm_ext._native import _cuda

MIB = 1 << 20

def buffer(size, device=0):
    with _cuda.activated(device):
        return rmm.DeviceBuffer(size=size)
"""


def write(folder, code):
    path = folder / "program.py"
    path.write_text(PRELUDE + textwrap.dedent(code))
    return path


def under_run(folder, code, *options, **keywords):
    return run_python("-m", "rmm_ext", "run", *options, write(folder, code), **keywords)


def traces_in(folder):
    return [replay(path) for path in sorted(folder.glob("*.rmmtrace"))]
