"""Keeps recordings and the peers' results, each under a digest of all that it depends on."""

import functools
import hashlib
import importlib.metadata
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import machine
from benchmarks.machine import ROOT
from benchmarks.workloads.catalogue import Workload

_SIMULATOR = ("rmm_ext/_simulator/src/**/*.*", "rmm_ext/_simulator/**/*.py")
_RECORDING: tuple[str, ...] = ("graphs", "models", "outside", "parallel", "programs", "real_jobs")
_RECORDING += ("recording", "writing")
_REPLAYING = ("allocators", "isolation", "memory", "modelled", "replaying")
_BOTH = ("machine", "native", "sequence")


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@functools.cache
def _code_digest(modules: tuple[str, ...]) -> str:
    patterns = [
        *_SIMULATOR,
        "benchmarks/measure/cpp/*",
        *(f"benchmarks/**/{name}.py" for name in modules),
    ]
    texts = [path.read_bytes() for pattern in patterns for path in sorted(ROOT.glob(pattern))]
    versions = sorted(
        (package.name, package.version)
        for package in importlib.metadata.distributions()
        if package.name.startswith(("torch", "transformers", "librmm"))
    )
    return _digest(texts, versions, machine.simulated())


@dataclass(frozen=True)
class Store:
    folder: Path

    def sequence(self, workload: Workload) -> Path:
        """Where the workload's recording is, or belongs."""
        kind, source = workload.kind, workload.file and workload.file.read_bytes()
        asked = (workload.seed, workload.steps, kind.period, source)
        return (
            self.folder / f"{workload.name}-{_digest(asked, _code_digest(_RECORDING + _BOTH))}.npy"
        )

    def remembered(self, measure: Callable[[], Any], sequence: Path, *question: object) -> Any:
        """What `measure` gives, which must depend on nothing of rmm_ext. It is asked only once."""
        key = _digest(question, _code_digest(_REPLAYING + _BOTH))
        path = self.folder / "peers" / sequence.stem / f"{key}.json"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            unfinished = path.with_suffix(".unfinished")
            unfinished.write_text(json.dumps(measure()))
            unfinished.replace(path)
        return json.loads(path.read_text())
