"""Real UCX and NIXL. With fabric handles, their wheels take the path that exports one handle."""

import os
import sys
from pathlib import Path

import pytest

from support import run_python
from support.installs import pip

pytestmark = [pytest.mark.slow, pytest.mark.simulated(devices=2, compute=True, fabric=True)]

RELEASES = ["libucx-cu13==1.22.0", "libucxx-cu13==0.52.0", "ucxx-cu13==0.52.0"]
RELEASES += ["nixl==1.5.2", "nixl-cu13==1.5.2"]


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("transports")
    pip(sys.executable, "install", "--no-deps", "--target", folder, *RELEASES)
    return folder


@pytest.mark.parametrize("when", ["early", "late"])
@pytest.mark.parametrize("library", ["nixl", "ucxx"])
def test_the_right_bytes_arrive(packages, library, when):
    variables = {
        "PYTHONPATH": f"{packages}:{os.environ['PYTHONPATH']}",
        "UCX_TLS": "self,sm,tcp,cuda_copy,cuda_ipc",
        "UCX_NET_DEVICES": "lo",
        "UCX_PROTO_INFO": "y",
    }
    result = run_python(Path(__file__).with_name("transfer.py"), library, when, env=variables)
    assert ("cuda_ipc/cuda" in result.stdout) == (when == "early"), result.stdout
