"""One run of the job, under one allocator."""

import codecs
import contextlib
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

import psutil

from rmm_ext._adaptor import cache
from rmm_ext._base.sizes import format_bytes
from rmm_ext._fit.cards import Card
from rmm_ext._fit.errors import FitError
from rmm_ext._fit.messages import Plan, Report
from rmm_ext._fit.sandbox.keeper import REFUSAL, Order
from rmm_ext._simulator import environment, inspection
from rmm_ext._simulator.build import BuildError

_SITE = str(Path(__file__).with_name("site"))
_POLL_SECONDS = 0.1
_LEAST_FREE = 0.07  # of the host's memory
_KEPT_OUTPUT = 1 << 14
_LEAST_BOARDS = 8  # so that a job may choose a GPU by setting CUDA_VISIBLE_DEVICES itself


@dataclass(frozen=True)
class Job:
    command: list[str]
    card: Card
    gpus: int
    steps: int
    ranks: list[int] | None
    may_add_ranks: bool
    allowance: int
    nccl_allowance: int
    seconds: float
    is_sandboxed: bool
    environment: dict[str, str]
    """With the simulator, and with the allocator if it is ours."""
    surveys: bool


@dataclass(frozen=True)
class Outcome:
    reports: list[Report]
    status: int | None
    """None if fit ended the job."""
    interruption: str
    """Why fit ended the job before it was done, if it did."""
    is_unseen: bool
    """Whether a process used a GPU and made no report."""
    seconds: float
    output: str

    @property
    def on_gpus(self) -> list[Report]:
        return [report for report in self.reports if report.uses_gpu]


def cache_folder(name: str) -> Path:
    for folder in cache.folders():
        if cache.prepare(folder / name):
            return folder / name
    raise FitError("there is no folder for a cache. Set RMM_EXT_CACHE_DIR to one of your own.")


def simulated_environment(variables: dict[str, str]) -> dict[str, str]:
    """Ours with these variables, on the simulator. The first call on a machine compiles that."""
    own = environment.without_simulator(os.environ | variables)
    own = {name: value for name, value in own.items() if not name.startswith("SIMCUDA_")}
    try:
        result = environment.with_simulator(own, cache=cache_folder("simulator"), copies=False)
    except BuildError as error:
        raise FitError(error) from None
    for name in ("PATH", "PYTHONPATH"):
        result[name] = f"{_SITE}:{result.get(name, os.defpath)}"
    return result | {"PYTHONUNBUFFERED": "1"}


def _order(job: Job, folder: Path) -> Order:
    stage, shared = folder / "stage", folder / "shared"
    stage.mkdir()
    shared.mkdir()
    plan = Plan(
        folder=str(shared),
        steps=job.steps,
        ranks=job.ranks,
        may_add_ranks=job.may_add_ranks,
        allowance=job.allowance,
        nccl_allowance=job.nccl_allowance,
        surveys=job.surveys,
    )
    variables = job.environment | plan.variables()
    variables |= environment.variables(
        devices=max(job.gpus, _LEAST_BOARDS),
        mib=job.card.capacity >> 20,
        capability=job.card.capability,
        multiprocessors=job.card.multiprocessors,
    )
    variables["SIMCUDA_MACHINE"] = str(shared)
    variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(job.gpus)))
    if job.is_sandboxed:  # or these would retry for minutes
        variables |= {"HF_HUB_OFFLINE": "1", "WANDB_MODE": "offline"}
        variables.setdefault("USE_HUB_KERNELS", "0")  # Transformers downloads them as it trains

    # Many launch scripts overwrite PYTHONPATH, which would drop our hooks.
    packages = sysconfig.get_path("purelib")
    hooks = [each for each in variables["PYTHONPATH"].split(":") if each.endswith("/site")]
    restore = f"import sys; sys.path[:0] = [p for p in {hooks!a} if p not in sys.path]\n"
    words = [*job.command, *os.environ.values(), packages, "/var/tmp", *map(str, cache.folders())]
    added = {f"{packages}/rmm_ext_fit.pth": restore}
    likely = _folders_named_by(words)
    return Order(job.command, variables, job.is_sandboxed, str(stage), str(shared), likely, added)


def _folders_named_by(words: list[str]) -> list[str]:
    found = set()
    for word in words:
        if "/" in (text := word.rpartition("=")[2]):
            path = Path(os.path.realpath(text))
            found.add(next(str(each) for each in (path, *path.parents) if os.path.isdir(each)))
    return sorted(found)


class _Output(threading.Thread):
    """Keeps the end of what the job prints."""

    def __init__(self, pipe: IO[bytes], echo: Callable[[str], None]) -> None:
        super().__init__(daemon=True)
        self._pipe, self._echo, self.text = pipe, echo, ""
        self.start()

    def run(self) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while data := os.read(self._pipe.fileno(), 1 << 16):
            self._echo(text := decoder.decode(data))
            self.text = (self.text + text)[-_KEPT_OUTPUT:]


def _is_over(job: Job, reports: list[Report]) -> bool:
    on_gpus = [report for report in reports if report.uses_gpu]
    if any(report.state == "stopped" for report in reports):
        return True
    if any(report.state == "failed" for report in on_gpus):
        return True
    stepped = next((report for report in on_gpus if report.state == "stepped"), None)
    if stepped is None or any(each.state == "running" and each.steps for each in on_gpus):
        return False
    if stepped.rank is None or job.may_add_ranks:
        return True
    expected = {
        rank for rank in range(stepped.ranks_here) if job.ranks is None or rank in job.ranks
    }
    return expected <= {report.rank for report in reports if report.state != "running"}


def _interruption(job: Job, seconds: float, keeper: int) -> str:
    if seconds > job.seconds:
        return f"The job had not finished after {job.seconds:g} seconds. Raise --timeout."
    memory = psutil.virtual_memory()
    if memory.available < _LEAST_FREE * memory.total:
        with contextlib.suppress(psutil.Error):
            processes = psutil.Process(keeper).children(recursive=True)
            held = sum(process.memory_info().rss for process in processes)
            if held > 2 * _LEAST_FREE * memory.total:
                return f"The job was stopped with {format_bytes(held)}: the host's memory was full."
    return ""


def run(
    job: Job,
    cancelled: threading.Event,
    show: Callable[[list[Report]], None],
    echo: Callable[[str], None],
) -> Outcome:
    start = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="rmm-ext-fit-") as name:
        order = _order(job, Path(name).resolve())
        shared, status, interruption = Path(order.shared), None, ""
        with subprocess.Popen(
            [sys.executable, "-P", "-m", "rmm_ext._fit.sandbox.keeper"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is ours to handle
        ) as keeper:
            assert keeper.stdin and keeper.stdout
            output = _Output(keeper.stdout, echo)
            try:
                keeper.stdin.write(f"{json.dumps(asdict(order))}\n".encode())
                keeper.stdin.flush()
                while not cancelled.wait(_POLL_SECONDS) and (status := keeper.poll()) is None:
                    show(reports := Report.read_all(shared))
                    if _is_over(job, reports):
                        break
                    if interruption := _interruption(job, time.monotonic() - start, keeper.pid):
                        break
            finally:
                with contextlib.suppress(BrokenPipeError):
                    keeper.stdin.close()
                keeper.wait()
                output.join(timeout=5)
        if (shared / REFUSAL).exists():
            raise FitError(_refusal((shared / REFUSAL).read_text()))
        reports = Report.read_all(shared)
        is_unseen = bool(
            inspection.processes(shared) - {each.pid for each in reports if each.uses_gpu}
        )
    return Outcome(reports, status, interruption, is_unseen, time.monotonic() - start, output.text)


def _refusal(cause: str) -> str:
    return (
        f"this system refused the sandbox ({cause}), so the job was not run. The sandbox needs "
        "Linux 5.12 and user namespaces, which Docker and Ubuntu 24.04 restrict by default; "
        "docs/fit.md says how to allow them. Or pass --no-sandbox, and the job will write real "
        "files, such as checkpoints full of garbage, and can reach other hosts."
    )
