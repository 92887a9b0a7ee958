"""Compiles the simulator against this environment's CUDA headers, once for each version."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import price_list

SOURCES = Path(__file__).resolve().parent / "src"
FLAGS = [
    "-std=c++20",
    "-O2",
    "-fPIC",
    "-Wall",
    "-Wextra",
    "-fvisibility-inlines-hidden",
    "-fno-semantic-interposition",
]


class BuildError(RuntimeError):
    """The simulator cannot be compiled here."""


def _installed(*patterns: str) -> Path | None:
    """The first path on sys.path that matches, trying the patterns in order."""
    for pattern in patterns:
        for folder in sys.path:
            for path in sorted(Path(folder).glob(pattern)):
                return path
    return None


def _torch_cuda_major() -> str | None:
    version = _installed("torch/version.py")
    found = version and re.search(r"^cuda\b.*= ['\"](\d+)", version.read_text(), re.MULTILINE)
    return found[1] if found else None


def include_folders() -> list[Path]:
    """Where the CUDA headers are. Structures differ between majors, so torch's major decides."""
    layouts = {"13": "nvidia/cu13/include", "12": "nvidia/cuda_runtime/include"}
    major = _torch_cuda_major()
    choices = [layouts[major]] if major in layouts else list(layouts.values())
    runtime = _installed(*(f"{folder}/cuda_runtime_api.h" for folder in choices))
    compiler = _installed(
        *(f"{folder}/crt/host_defines.h" for folder in choices),
        "nvidia/cuda_nvcc/include/crt/host_defines.h",
        "triton/backends/nvidia/include/crt/host_defines.h",
    )
    if not runtime or not compiler:
        raise BuildError(
            f"{sys.executable} has no CUDA headers. Install nvidia-cuda-runtime "
            "and nvidia-cuda-crt (CUDA 12: nvidia-cuda-runtime-cu12 and nvidia-cuda-nvcc-cu12)."
        )
    return [runtime.parent, compiler.parents[1]]


def _fingerprint(includes: list[Path]) -> str:
    digest = hashlib.sha256(" ".join([*FLAGS, price_list.header()]).encode())
    digest.update(
        re.findall(rb"define CUDA_VERSION\s+\d+", (includes[0] / "cuda.h").read_bytes())[0]
    )
    for path in sorted(SOURCES.rglob("*.[ch]*")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _compiler(*arguments: object) -> None:
    command = [os.environ.get("CXX", "c++"), *map(str, arguments)]
    try:
        result = subprocess.run(command, capture_output=True, text=True, check=False)
    except FileNotFoundError:
        raise BuildError(f"no C++ compiler named {command[0]}; install g++ or set CXX") from None
    if result.returncode:
        raise BuildError(f"the simulator does not compile:\n{result.stderr}")
    sys.stderr.write(result.stderr)


def _compile(includes: list[Path], folder: Path) -> None:
    options = [*FLAGS, *(f"-isystem{path}" for path in includes), f"-I{SOURCES}", f"-I{folder}"]
    (folder / "prices.hpp").write_text(price_list.header())
    sources = sorted(SOURCES.rglob("*.cpp"))
    # One translation unit: parsing the headers again for each file would take ten times as long.
    whole = folder / "simcuda.cpp"
    whole.write_text("".join(f'#include "{path}"\n' for path in sources))
    link = ["-shared", "-Wl,-soname,libcuda.so.1", "-Wl,-Bsymbolic-functions", "-ldl", "-pthread"]
    _compiler(*options, whole, *link, "-o", folder / "libcuda.so.1")
    for alias in ("libcuda.so", "libnvidia-ml.so.1"):
        (folder / alias).symlink_to("libcuda.so.1")


def library_folder(cache: Path | None = None) -> Path:
    """The folder that holds the simulator as libcuda.so.1. Concurrent callers compile it once.

    Without a `cache`, it is kept in SIMCUDA_CACHE, or else in the checkout's build/simcuda.
    """
    includes = include_folders()
    cache = cache or Path(os.environ.get("SIMCUDA_CACHE", SOURCES.parents[2] / "build/simcuda"))
    folder = cache / _fingerprint(includes)
    if folder.exists():
        return folder
    cache.mkdir(parents=True, exist_ok=True)
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            scratch = Path(tempfile.mkdtemp(dir=cache))
            try:
                _compile(includes, scratch)
                scratch.chmod(0o755)
                scratch.rename(folder)
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    return folder
