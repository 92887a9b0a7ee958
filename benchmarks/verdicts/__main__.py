"""`python -m benchmarks.verdicts [JOB...]`, through tests/simcuda/run with SIMCUDA_GIB=4.

Each job is recorded twice: as a trace on our pool, and as a snapshot on PyTorch's allocator.
"""

import sys
from collections import Counter

from benchmarks import machine
from benchmarks.allocators import DEFAULT, OURS
from benchmarks.measure.isolation import Servers
from benchmarks.verdicts.jobs import JOBS


def main(names: list[str]) -> int:
    if unknown := [name for name in names if name not in JOBS]:
        sys.exit(f"There is no job {unknown[0]!r}. Choose from: {', '.join(JOBS)}.")
    print(f"GPUs: {'simulated' if machine.simulated() else 'real'}")
    print(f"{'job':32}{'expected':12}{'trace':12}snapshot")
    scores: dict[str, Counter[str]] = {"trace": Counter(), "snapshot": Counter()}
    with Servers() as servers:
        for name in names or JOBS:
            expected = JOBS[name].verdict
            found = [servers.call(a, "verdicts.judging.verdict_of", name) for a in (OURS, DEFAULT)]
            print(f"{name:32}{expected:12}{found[0]:12}{found[1]}", flush=True)
            for score, verdict in zip(scores.values(), found, strict=True):
                miss = "undecided" if verdict == "unknown" else "wrong"
                score["right" if verdict == expected else miss] += 1
    for form, score in scores.items():
        print(f"{form}: " + ", ".join(f"{score[s]} {s}" for s in ("right", "undecided", "wrong")))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
