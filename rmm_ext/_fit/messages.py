"""What the command tells the job's processes, and what each of them reports back."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, Self

VARIABLE = "_RMM_EXT_FIT"

FINITE = "nothing is NaN or infinite"
FALLING = "an unknown number is small, positive and falling"
HARMLESS = FINITE, FALLING
"""The rules behind logged losses and NaN checks. Other guesses are more likely to decide a size."""

State = Literal["running", "stepped", "ended", "failed", "stopped", "skipped"]
"""`stepped`: it took all its steps. `stopped`: fit cannot follow it any further.
`skipped`: it turned out to be a rank that is not run."""


@dataclass(frozen=True)
class Plan:
    folder: str
    """Where the reports go. It is the only folder whose writes leave the sandbox."""
    steps: int
    ranks: list[int] | None
    """The ranks to run, or None for all."""
    may_add_ranks: bool
    """Whether to ask for all ranks, if they turn out to send to each other."""
    allowance: int
    nccl_allowance: int
    """Takes the place of `allowance` once the job starts NCCL."""
    surveys: bool
    """Whether to find out what the memory at the peak is for."""

    def variables(self) -> dict[str, str]:
        return {VARIABLE: json.dumps(asdict(self))}

    @classmethod
    def from_environment(cls) -> Self:
        return cls(**json.loads(os.environ[VARIABLE]))

    def runs(self, rank: int) -> bool:
        return self.ranks is None or rank in self.ranks


@dataclass
class Contents:
    """The live bytes at or near the peak."""

    total: int = 0
    kinds: dict[str, int] = field(default_factory=dict)
    modules: dict[str, int] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)


@dataclass
class Report:
    """One process's account. Its bytes are those of its fullest GPU."""

    pid: int
    state: State = "running"
    cause: str = ""
    uses_gpu: bool = False
    started: float = 0
    updated: float = 0
    rank: int | None = None
    world_size: int = 1
    ranks_here: int = 1
    """How many of the ranks this machine would run."""
    needs_all_ranks: bool = False
    has_optimizer: bool = False
    steps: int = 0
    line: str = ""
    """Where the job was when it stopped."""
    gpu: str = ""
    allowance: int = 0
    peak_allocated: int = 0
    peak_reserved: int = 0
    out_of_memory: str = ""
    """The request that failed last."""
    recovered: bool = False
    """Whether a whole step followed that failure."""
    growth: int = 0
    """The bytes that each of the last steps left behind."""
    features: list[str] = field(default_factory=list)
    """What it used that is not modelled in full: keys of `verdicts.CAVEATS`."""
    guesses: list[str] = field(default_factory=list)
    contents: Contents = field(default_factory=Contents)

    def write(self, folder: str) -> None:
        path = Path(folder, f"{self.pid}.partial")
        path.write_text(json.dumps(asdict(self)))
        path.replace(path.with_suffix(".json"))

    @classmethod
    def read_all(cls, folder: Path) -> list[Self]:
        found = [json.loads(path.read_text()) for path in folder.glob("*.json")]
        reports = [cls(**each | {"contents": Contents(**each["contents"])}) for each in found]
        return sorted(reports, key=lambda report: report.started)
