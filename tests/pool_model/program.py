"""Builds and runs the model test: `python tests/pool_model/program.py --help`."""

import fcntl
import hashlib
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
CORE = ROOT / "rmm_ext" / "_cpp"
LEFT_OUT = ("ipc", "top", "trace")
FLAVOURS = {
    "plain": ["-O1"],
    "address": ["-O0", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
    "thread": ["-O0", "-g1", "-fsanitize=thread"],
}


def _package(name):
    return Path(importlib.util.find_spec(name).origin).parent


def _command(flavour):
    from simcuda.build import include_folders

    rmm, logger = _package("librmm"), _package("rapids_logger")
    headers = [rmm / "include" / "rapids", rmm / "include", logger / "include", *include_folders()]
    libraries = [rmm / "lib64" / "librmm.so", logger / "lib64" / "librapids_logger.so"]
    return [
        *(os.environ.get("CXX", "c++"), "-std=c++20", "-pthread", "-D_GLIBCXX_ASSERTIONS"),
        *FLAVOURS[flavour],
        *(f"-I{CORE}", f"-I{HERE}", *(f"-isystem{folder}" for folder in headers)),
        *("-x", "c++", "-", "-x", "none", *map(str, libraries), "-ldl"),
        *(f"-Wl,-rpath,{library.parent}" for library in libraries),
    ]


def build(flavour):
    """The program, compiled with the core's own sources if any has changed."""
    from pool_model.planted_bugs import edited_source

    files = [path for folder in (CORE, HERE) for path in sorted(folder.rglob("*.[ch]pp"))]
    files = [path for path in files if path.parent.name not in LEFT_OUT]
    command = _command(flavour)
    # One translation unit, since RMM's headers take seconds to parse.
    sources = [edited_source(CORE, path) for path in files if path.suffix == ".cpp"]
    whole = "".join(['#include "report.hpp"\n', *sources])
    digest = hashlib.sha256(b"".join([f"{command}{whole}".encode(), *map(Path.read_bytes, files)]))
    folder = ROOT / "build" / "pool_model"
    program = folder / f"{flavour}-{digest.hexdigest()[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f"{flavour}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not program.exists():
            unfinished = folder / f"{flavour}.unfinished"
            subprocess.run([*command, "-o", unfinished], input=whole, text=True, check=True)
            for outdated in folder.glob(f"{flavour}-*"):
                outdated.unlink()
            unfinished.rename(program)
    return program


if __name__ == "__main__":
    sys.path += [str(ROOT / "tests"), str(ROOT / "rmm_ext" / "_simulator" / "site")]
    chosen = sys.argv.pop(1) if sys.argv[1:] and sys.argv[1] in FLAVOURS else "plain"
    os.execv(build(chosen), ["pool_model", *sys.argv[1:]])
