"""Setting up on a machine that has PyTorch but no package index."""

import argparse
import email
import os
import re
import sys
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

from real_gpus.commands import ROOT, output

OVERLAY = ROOT / ".venv-gpu"
BASE_FOLDERS = "import sys; print(*(p for p in sys.path if p.endswith('-packages')), sep='\\n')"


def requirements(cuda: str) -> list[str]:
    """What the project and the tests need, beyond the libraries that are built on PyTorch."""
    listed = output(sys.executable, ROOT / "ci/requirements.py", f"cu{cuda}", "build").splitlines()
    if cuda == "12":
        listed[listed.index("nvidia-cuda-crt")] = "nvidia-cuda-nvcc-cu12"
    return [*listed, "pytest", "pytest-xdist", "hypothesis", "prometheus-client"]


def package_name(text: str) -> str:
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]*", text.strip())[0]).lower()


def missing_wheels(
    wanted: Iterable[str], wheels: Iterable[Path], freeze: str, python: str
) -> list[Path]:
    """The wheels that a machine with this `pip freeze` lacks, or has in a wrong version."""
    from pip._vendor.packaging.requirements import Requirement

    had = {package_name(line): line.partition("==")[2].strip() for line in freeze.splitlines()}
    offered = {package_name(wheel.name.split("-")[0]): wheel for wheel in wheels}
    wanted, missing = list(wanted), {}
    while wanted:
        need = Requirement(wanted.pop())
        name = package_name(need.name)
        if name in missing or name not in offered:
            continue
        if need.marker and not need.marker.evaluate({"python_version": python, "extra": ""}):
            continue
        if had.get(name) and need.specifier.contains(had[name], prereleases=True):
            continue
        # Where the version is unknown, a wheel of pure Python is small enough to take anyway.
        if had.get(name) == "" and not (need.specifier and offered[name].stem.endswith("none-any")):
            continue
        missing[name] = offered[name]
        with zipfile.ZipFile(missing[name]) as archive:
            (path,) = (n for n in archive.namelist() if re.fullmatch(r"[^/]+-info/METADATA", n))
            wanted += email.message_from_bytes(archive.read(path)).get_all("Requires-Dist", [])
    return list(missing.values())


def collect(options: argparse.Namespace) -> None:
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    command += ["--python-version", options.for_python]
    wanted = requirements(options.cuda)
    freeze = options.have.read_text() if options.have else ""
    options.collect.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=options.collect) as scratch:
        output(*command, "--dest", scratch, *wanted)
        downloaded = Path(scratch).glob("*.whl")
        for wheel in missing_wheels(wanted, downloaded, freeze, options.for_python):
            wheel.replace(options.collect / wheel.name)
    sizes = [wheel.stat().st_size for wheel in options.collect.glob("*.whl")]
    print(f"{options.collect} holds {len(sizes)} wheels, {sum(sizes) / 2**20:.0f} MiB")


def overlay(base: str, wheels: Path | None) -> Path:
    """An environment that sees all of the base's packages, and adds to them."""
    python = OVERLAY / "bin/python"
    cuda = output(base, "-c", "import torch; print(torch.version.cuda)").split(".")[0].strip()
    if cuda not in ("12", "13"):
        sys.exit(f"ci/gpu: {base} needs a CUDA 12 or 13 build of PyTorch")
    has_pip = output(base, "-c", "import importlib.util as u; print(bool(u.find_spec('pip')))")
    output(base, "-m", "venv", "--clear", *["--without-pip"] * ("True" in has_pip), OVERLAY)
    folders = output(base, "-c", BASE_FOLDERS)
    site = output(python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip()
    # With their own .pth files, which numba-cuda and editable installs depend on.
    lines = [f"import site; site.addsitedir({folder!r})\n" for folder in folders.splitlines()]
    Path(site, "base.pth").write_text("".join(lines))
    source = ["--no-index", "--find-links", wheels] if wheels else []
    output(python, "-m", "pip", "install", "--quiet", *source, *requirements(cuda))
    scripts = output(base, "-c", "import sysconfig; print(sysconfig.get_path('scripts'))").strip()
    os.environ["PATH"] = f"{scripts}:{os.environ['PATH']}"
    return python
