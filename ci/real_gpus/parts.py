"""The parts of a run, the most valuable first."""

import json
import os
import re
from dataclasses import dataclass
from pathlib import Path

from real_gpus.commands import ROOT, Result, step
from real_gpus.offline import OVERLAY

PARTS = {
    "ordering": "the driver and the pool under held streams, and losses while pages move",
    "example": "the language model of ci/example, with losses equal to PyTorch's",
    "prices": "which driver calls wait for a kernel, and what they cost at each size",
    "training": "whole models, DDP, the launchers and the collectives, over NCCL",
    "regions": "regions, pause, resume, overflow and spilling, and their example",
    "pytorch": "PyTorch's features",
    "other": "the remaining tests",
    "benchmarks": "the quick benchmarks, for all peers",
}
# Each test file is in the first part that has it, or a folder above it.
_TESTS = {
    "ordering": [
        "simcuda/test_assumptions.py",
        "core/test_contents.py",
        "pytorch/test_lagging.py",
        "pytorch/test_streams.py",
    ],
    "regions": ["regions", "overflow", "training/test_train_and_generate.py"],
    "training": ["training", "ddp", "distributed", "launch"],
    "pytorch": ["pytorch"],
    "other": [""],
}
_NO_TESTS_CHOSEN = 5  # pytest's status


def files_by_part() -> dict[str, list[Path]]:
    # Only files with such tests are imported: others need packages that may be absent.
    marked = re.compile(r"mark\.(real_)?gpu\b")
    tests = ROOT / "tests"
    left = [path for path in sorted(tests.rglob("test_*.py")) if marked.search(path.read_text())]
    parts = {}
    for part, places in _TESTS.items():
        parts[part] = [p for place in places for p in left if p.is_relative_to(tests / place)]
        left = [path for path in left if path not in parts[part]]
    return parts


def _python_path(*folders: str) -> str:
    ours = [str(ROOT / folder) for folder in folders]
    return os.pathsep.join(filter(None, [*ours, os.environ.get("PYTHONPATH")]))


@dataclass
class Runner:
    python: list[Path]
    folder: Path
    expression: str  # as for pytest -k
    simulated: bool

    def __post_init__(self) -> None:
        # The parts share these, since a lent machine may hand back only a few files.
        self.log, self.outcomes = self.folder / "gpu.log", self.folder / "tests.jsonl"
        self.log.write_text("")
        self.outcomes.write_text("")

    def run(self, part: str, seconds: float) -> Result:
        with self.log.open("a") as log:
            for stream in (log, None):
                print(f"ci/gpu: starting {part}", file=stream, flush=True)
        if part == "build":
            return step([ROOT / "ci/build"], seconds, self.log, VENV=str(OVERLAY))
        if part == "adaptor":
            return step([*self.python, "-m", "rmm_ext", "build"], seconds, self.log)
        if part == "example":
            return self._example(seconds)
        if part in _TESTS:
            return self._tests(part, seconds)
        return self._figures(part, seconds)

    def _example(self, seconds: float) -> Result:
        command = [*self.python, "-m", "language_model", "--compare"]
        variables = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        if self.simulated:
            command += ["--backend=gloo", "--steps=24"]
            variables |= {"SIMCUDA_DEVICES": "1", "SIMCUDA_COMPUTE": "1"}
        return step(command, seconds, self.log, PYTHONPATH=_python_path("examples"), **variables)

    def _figures(self, part: str, seconds: float) -> Result:
        figures = self.folder / f"{part}.json"
        figures.unlink(missing_ok=True)
        if part == "prices":
            lazy = {"SIMCUDA_LAZY": "1"} if self.simulated else {}
            command = [*self.python, "-m", "support.hardware_prices", figures]
            path = _python_path("tests", "rmm_ext/_simulator/site")
            result = step(command, seconds, self.log, PYTHONPATH=path, **lazy)
        else:
            command = [*self.python, "-m", "benchmarks", "--quick", "--json", figures]
            result = step(command, seconds, self.log)
        try:
            return result | {"figures": json.loads(figures.read_text())}
        except (FileNotFoundError, json.JSONDecodeError):  # it was stopped first, or meanwhile
            return result | {"figures": None}

    def _tests(self, part: str, seconds: float) -> Result:
        written_before = self.outcomes.stat().st_size
        # A held stream shows nothing if the host is late, so those tests get the machine.
        workers = 0 if part == "ordering" else min(4, len(os.sched_getaffinity(0)) // 4)
        command = [*self.python, "-m", "pytest", "--quiet", "-p", "real_gpus.outcomes"]
        command += ["-m", "(gpu or real_gpu) and not simulated", "-k", self.expression]
        command += ["--numprocesses", workers, "--continue-on-collection-errors"]
        result = step(
            [*command, *files_by_part()[part]],
            seconds,
            self.log,
            PYTHONPATH=_python_path("ci"),
            GPU_TEST_OUTCOMES=str(self.outcomes),
        )
        lines = self.outcomes.read_bytes()[written_before:].split(b"\n")
        lines.pop()  # it is empty or unfinished
        if result["status"] == _NO_TESTS_CHOSEN:
            result["passed"] = bool(self.expression or lines)
        return result | {"cases": [json.loads(line) for line in lines]}
