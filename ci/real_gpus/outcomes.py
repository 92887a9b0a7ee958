"""A pytest plug-in that writes a line for each test as it ends, since the run may be cut short.

It also skips what fails for lack of a library or a program. CI has them all and does not load this
plug-in, so a misspelt import still fails there.
"""

import importlib.util
import json
import os
import re
import shutil
from collections.abc import Generator

import pytest

Report = pytest.TestReport | pytest.CollectReport

# Under xdist, the workers pass their reports on.
_PATH = None if "PYTEST_XDIST_WORKER" in os.environ else os.environ["GPU_TEST_OUTCOMES"]
_WRITTEN: set[str] = set()  # each worker reports every file that it cannot collect


def absent_need(failure: str) -> str | None:
    """The library or program whose absence this failure shows, in any process of the test."""
    for module in re.findall(r"ModuleNotFoundError: No module named '(\w+)'", failure):
        if not importlib.util.find_spec(module):
            return module
    for program in re.findall(r"\bsh: \d+: (\S+): not found", failure):
        if not shutil.which(program):
            return os.path.basename(program)
    return None


def _skip_if_absent(report: Report) -> Report:
    if report.failed and (need := absent_need(report.longreprtext)):
        report.outcome = "skipped"
        report.longrepr = (report.fspath, 1, f"needs {need}, which is not installed")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report() -> Generator[None, Report, Report]:
    return _skip_if_absent((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, Report, Report]:
    return _skip_if_absent((yield))


def _write(report: Report, seconds: float) -> None:
    if _PATH is None:
        return
    case = {
        "name": report.nodeid,
        "outcome": report.outcome,
        "seconds": round(seconds, 2),
        "detail": report.longreprtext[-4000:] or None,
    }
    if report.skipped and isinstance(report.longrepr, tuple):
        case |= {"outcome": "not run", "detail": report.longrepr[2].removeprefix("Skipped: ")}
    with open(_PATH, "a") as file:
        file.write(json.dumps(case) + "\n")


def pytest_collectreport(report: pytest.CollectReport) -> None:
    if not report.passed and report.nodeid not in _WRITTEN:
        _WRITTEN.add(report.nodeid)
        _write(report, 0)


def pytest_runtest_logreport(report: pytest.TestReport) -> None:
    if report.when == "call" or not report.passed:
        _write(report, report.duration)
