"""Finds a compiler and the headers, and compiles the adaptor."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch

from rmm_ext._adaptor import core
from rmm_ext._base.errors import AdaptorError

SOURCES = Path(__file__).parent / "src"
CORE_HEADERS = Path(__file__).parent.parent / "_cpp"
TORCH = Path(torch.__file__).parent
FLAGS = (
    "-std=c++20",
    "-O1",  # -O2 takes half as long again, and the common path is a few flattened calls
    "-DNDEBUG",
    "-fPIC",
    "-shared",
    "-fvisibility=hidden",
    "-fno-access-control",  # for one flag of older releases, in torch_versions.hpp
    "-pipe",
    "-w",
)


def inputs() -> list[Path]:
    """The files of ours that go into the binary."""
    own = sorted(path for path in SOURCES.rglob("*") if path.suffix in (".cpp", ".hpp", ".h"))
    return [*own, CORE_HEADERS / "bindings/api.h", CORE_HEADERS / "ipc/ipc.h"]


def compiler() -> list[str]:
    if chosen := os.environ.get("CXX", "").strip():
        try:
            program, *arguments = shlex.split(chosen)
        except ValueError as error:
            raise AdaptorError(f"CXX={chosen!r} is not a command: {error}. Unset it.") from None
        if found := shutil.which(program):
            return [found, *arguments]
        raise AdaptorError(f"CXX names {program!r}, which is not a program here. Fix or unset it.")
    for name in ("c++", "g++", "clang++"):
        if found := shutil.which(name):
            return [found]
    raise AdaptorError(
        "no C++ compiler was found. Install g++ 11 or later (apt install g++), or name one in CXX."
    )


def _python_headers() -> Path:
    folder = Path(sysconfig.get_path("include"))
    if not (folder / "Python.h").is_file():
        raise AdaptorError(
            f"Python.h is not in {folder}. Install Python's headers (apt install python3-dev)."
        )
    return folder


def _cuda_roots(major: int) -> Iterator[Path]:
    wheels = importlib.util.find_spec("nvidia")
    for folder in (wheels and wheels.submodule_search_locations) or ():
        yield Path(folder, f"cu{major}")
        yield Path(folder, "cuda_runtime")
    yield from (Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if name in os.environ)
    yield from Path(sys.prefix).glob("targets/*-linux")  # conda
    yield from Path("/usr/local").glob("cuda*")
    yield Path("/usr")


def _cuda_headers() -> Path:
    major = int(str(torch.version.cuda).partition(".")[0])
    for root in _cuda_roots(major):
        try:
            header = (root / "include/cuda_runtime_api.h").read_bytes()
        except OSError:
            continue
        version = re.search(rb"#define\s+CUDART_VERSION\s+(\d+)", header)
        if version and int(version[1]) // 1000 == major:
            return root / "include"
    wheel = "nvidia-cuda-runtime-cu12" if major == 12 else f"'nvidia-cuda-runtime=={major}.*'"
    raise AdaptorError(
        f"the headers of CUDA {major}, which this torch was built with, were not found. "
        f"Run pip install {wheel}, or set CUDA_HOME."
    )


def command() -> list[str]:
    """The compiler's command line, less its output. Raises if something that it needs is absent."""
    return [
        *compiler(),
        *FLAGS,
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        f"-I{CORE_HEADERS}",
        *("-isystem", str(TORCH / "include")),
        *("-isystem", str(_python_headers())),
        f"-I{_cuda_headers()}",  # -isystem would disorder the search if this is /usr/include
        *("-idirafter", str(SOURCES / "stand_ins")),
        str(SOURCES / "module.cpp"),
        # No run path: these are loaded before the adaptor is, from wherever they are installed.
        *(f"-L{TORCH / 'lib'}", "-lc10", "-lc10_cuda", "-ltorch_cpu"),
        *(f"-L{core.folder()}", f"-l:{core.LIBRARY_NAME}"),
    ]


def run(arguments: list[str], output: Path) -> str | None:
    """Compiles. Returns what the compiler said if it failed, and None if it succeeded."""
    try:
        result = subprocess.run(
            [*arguments, "-o", str(output)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            env=os.environ | {"LC_ALL": "C"},
            check=False,
        )
    except OSError as error:
        return str(error)
    if result.returncode == 0 and output.is_file():
        return None
    return result.stdout.strip() or f"it exited with status {result.returncode} and no output"
