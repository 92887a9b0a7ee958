"""One wheel, built from what ci/build has compiled. ci/packaging tries every other way."""

import fcntl
import os
import re
import sys
import zipfile
from pathlib import Path

import pytest

from support import ROOT, run
from support.installs import Environment, pip


@pytest.mark.simulated
@pytest.mark.timeout(900)
def test_a_wheel_works_outside_the_checkout(tmp_path):
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    reuse = f"--config-settings=build-dir=build/{Path(sys.prefix).name}"
    with (ROOT / "build/.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        options = ["--no-build-isolation", "--no-deps", reuse, "--wheel-dir", tmp_path]
        pip(sys.executable, "wheel", *options, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    assert "-cp311-abi3-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        assert {name.split("/")[0].split("-")[0] for name in names} == {"rmm_ext"}
        aware = {name.split("/")[1] for name in names if b"simcuda" in archive.read(name).lower()}
        assert aware <= {"_fit", "_simulator", "METADATA", "RECORD"}
        assert "rmm_ext/_simulator/src/model/memory/memory.hpp" in names

    environment = Environment(tmp_path / "environment")
    environment.pip("install", "--no-index", "--no-deps", wheel)
    environment.borrow_packages()
    package, _, _ = environment.use(torch=True)
    assert package.is_relative_to(environment.site)

    # No CUDA library is linked, which is what lets one wheel serve CUDA 12 and 13. The preloaded
    # simulator would hide a symbol that needs one.
    linkage = run(["readelf", "--wide", "--dynamic", "--dyn-syms", *package.parent.rglob("*.so")])
    assert "[librmm.so]" in linkage.stdout
    assert not re.findall(r"\[libcuda.*|UND +cu(?:da)?[A-Z].*", linkage.stdout)
