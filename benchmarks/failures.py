"""Going on after a measurement fails: time on a real GPU is scarce, and any peer may crash."""

import sys
from collections.abc import Callable
from functools import partial

from benchmarks.measure.isolation import MeasurementError
from benchmarks.report.table import OURS, Results
from benchmarks.suite import Job


def surviving(jobs: list[Job], results: Results) -> list[Job]:
    """The same jobs, which note a failure in `results["failures"]` and do not raise it."""

    def attempt(description: str, job: Callable[[], None]) -> None:
        workload = description.partition(":")[0]
        if f"{workload}: recording" in results.get("failures", {}):
            return
        try:
            job()
        except (MeasurementError, MemoryError) as error:
            if "machine" not in results:  # nothing can run here
                raise
            print(f"benchmarks: {error}", file=sys.stderr, flush=True)
            results.setdefault("failures", {})[description] = str(error)

    return [(description, partial(attempt, description, job)) for description, job in jobs]


def comparable(results: Results) -> Results:
    """For tables and plots: each part with the allocators that all its rows have, ours included."""
    workloads = {name: dict(entry) for name, entry in results["workloads"].items()}
    entries = workloads.values()
    for part in {key for entry in entries for key in entry if isinstance(entry[key], dict)}:
        for entry in entries:
            if OURS not in entry.get(part, ()):
                entry.pop(part, None)
        rows = [entry for entry in entries if part in entry]
        for entry in rows:
            shared = [name for name in entry[part] if all(name in row[part] for row in rows)]
            entry[part] = {name: entry[part][name] for name in shared}
    return results | {"workloads": workloads}
