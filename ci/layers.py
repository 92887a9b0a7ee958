"""Fails if a C++ file of the package includes something from a layer above its own.

It also fails if a file could tell that it runs on the simulator.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Lowest first. Each row has a layer's parts, and the outside code that may be used from there up.
# A file belongs to the longest part that its path starts with.
CPP_LAYERS = [
    ({"base"}, set[str]()),
    ({"driver"}, {"cuda.h"}),
    ({"streams"}, set[str]()),
    ({"pool/blocks"}, set[str]()),
    ({"pool/pages", "pool/policy.hpp", "pool/limits.hpp"}, set[str]()),
    ({"pool/placement"}, set[str]()),
    ({"pool"}, set[str]()),
    ({"device"}, set[str]()),
    ({"profile/sampling"}, set[str]()),
    ({"pools/regions", "pools/pausing"}, set[str]()),
    ({"pools/members"}, set[str]()),
    ({"pools/ledger"}, set[str]()),
    ({"pools"}, set[str]()),
    ({"ipc", "trace", "profile"}, set[str]()),
    ({"top"}, set[str]()),
    ({"resources"}, {"rmm", "cuda"}),
    ({"bindings"}, {"Python.h"}),
]
TORCH_HEADERS = {"ATen", "c10", "pybind11", "torch"}
C_INTERFACE = {"ipc/ipc.h", "bindings/api.h"}
SOURCES = {".cpp", ".hpp", ".h", ".py", ".pyx", ".pxd"}
KNOW_THE_SIMULATOR = {"_fit", "_simulator"}

Layers = list[tuple[set[str], set[str]]]


def _is_above(used: str, part: str, layers: Layers) -> bool:
    """Also true of another part of the same layer, which keeps cycles out."""
    own = next(index for index, (parts, _) in enumerate(layers) if part in parts)
    above = layers[own][0].union(*(parts | outside for parts, outside in layers[own + 1 :]))
    return used != part and used in above


def _part_of(path: str, parts: set[str]) -> str:
    """Outside code goes by its first folder."""
    own = [part for part in parts if f"{path}/".startswith(f"{part}/")]
    return max(own, key=len, default=path.partition("/")[0])


def _includes(text: str) -> list[str]:
    found = re.findall(r'^\s*#\s*include\s*[<"](.+?)[>"]', text, re.MULTILINE)
    return [header.removeprefix("../") for header in found]


def _mentions_of_the_simulator(package: Path) -> Iterator[str]:
    """Its variables, its functions and its module have "simcuda" in their names."""
    for path in sorted(package.rglob("*")):
        relative = path.relative_to(package)
        if path.suffix not in SOURCES or relative.parts[0] in KNOW_THE_SIMULATOR:
            continue
        if re.search("simcuda|_simulator", path.read_text(encoding="utf-8"), re.IGNORECASE):
            yield f"{relative} names the simulator, which only _fit may use"


def problems(package: Path) -> Iterator[str]:
    yield from _mentions_of_the_simulator(package)
    parts = set[str]().union(*(parts for parts, _ in CPP_LAYERS))
    for path in sorted(package.rglob("*")):
        if path.suffix not in (".cpp", ".hpp", ".h"):
            continue
        relative = path.relative_to(package)
        part = _part_of("/".join(relative.parts[1:]), parts)
        text = path.read_text(encoding="utf-8")
        tops = [(header, _part_of(header, parts)) for header in _includes(text)]
        if relative.parts[0] != "_cpp":  # the adaptor, which sees the core only through C
            wrong = [h for h, top in tops if top in parts | {"rmm"} and h not in C_INTERFACE]
        elif part in parts:
            wrong = [
                h for h, top in tops if top in TORCH_HEADERS or _is_above(top, part, CPP_LAYERS)
            ]
        else:
            yield f"{relative} is in no layer: give {part} one in ci/layers.py"
            continue
        for used in dict.fromkeys(wrong):
            yield f"{relative} uses {used}, which is not below it"


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).resolve().parents[1] / "rmm_ext"
    sys.exit("\n".join(problems(folder)) or None)
