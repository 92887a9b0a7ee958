"""Compiles the C++ of the benchmarks against the installed torch and RMM, once."""

import hashlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from benchmarks.machine import ROOT

_SIMULATOR = ROOT / "rmm_ext" / "_simulator" / "src" / "simcuda.h"


def _package(name: str) -> Path:
    found = importlib.util.find_spec(name)
    if found is None or found.origin is None:
        raise ModuleNotFoundError(f"the benchmarks need {name}, which is not installed", name=name)
    return Path(found.origin).parent


def _cuda_headers() -> list[Path]:
    folders = ("cu13", "cuda_runtime", "cuda_nvcc")
    beside_torch = _package("torch").parent
    candidates = [Path(entry, "nvidia", name, "include") for name in folders for entry in sys.path]
    candidates.append(beside_torch / "triton/backends/nvidia/include")
    return [folder for folder in candidates if folder.is_dir()]


def _compile(name: str, headers: list[Path], libraries: list[Path], *flags: str) -> Path:
    source = Path(__file__).parent / "cpp" / f"{name}.cpp"
    command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O2", "-shared", "-fPIC", *flags]
    command += [f"-isystem{folder}" for folder in [*headers, *_cuda_headers()]]
    command += [str(source), *map(str, libraries)]
    command += [f"-Wl,-rpath,{library.parent}" for library in libraries]
    versions = [str(library.stat().st_mtime_ns) for library in libraries]
    texts = [
        path.read_text() for path in (source, *sorted(source.parent.glob("*.hpp")), _SIMULATOR)
    ]
    key = hashlib.sha256(" ".join([*command, *versions, *texts]).encode()).hexdigest()
    built = ROOT / "build" / "benchmarks" / f"{name}-{key[:16]}.so"
    if not built.exists():
        built.parent.mkdir(parents=True, exist_ok=True)
        unfinished = built.with_suffix(f".{os.getpid()}")
        result = subprocess.run(
            [*command, "-o", str(unfinished)], capture_output=True, text=True, check=False
        )
        if result.returncode:
            raise RuntimeError(f"{source} does not compile:\n{result.stderr}")
        unfinished.replace(built)
    return built


def replay_library() -> Path:
    torch = _package("torch")
    libraries = [torch / "lib" / "libc10.so", torch / "lib" / "libc10_cuda.so"]
    return _compile("replay", [torch / "include", _SIMULATOR.parent], libraries, "-pthread")


def registry_library() -> Path:
    rmm = _package("librmm")
    headers = [rmm / "include" / "rapids", rmm / "include", _package("rapids_logger") / "include"]
    return _compile("registry", headers, [rmm / "lib64" / "librmm.so"])
