"""Checks what `rmm-ext fit` was asked, prepares the runs, and prints the answer."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from importlib import util
from pathlib import Path

from rmm_ext._base.sizes import format_bytes, parse_size
from rmm_ext._fit import asking, cards, hub, screen, trial
from rmm_ext._fit.errors import FitError
from rmm_ext._fit.progress import Progress

_STATUSES = {"fits": 0, "tight": 0, "too large": 3, "unknown": 4}
# Public out-of-memory errors show 0.5 to 7 GiB outside PyTorch.
_ALLOWANCE, _NCCL_ALLOWANCE = 1 << 30, 3 << 30
_MOST_GPUS = 64


@dataclass(frozen=True)
class Question:
    """The command's options, as they were typed."""

    program: list[str]
    gpu: str
    gpus: int
    steps: int
    largest: str | None
    ranks: str | None
    allowance: str | None
    timeout: float
    fetch: list[str]
    sandbox: bool
    torch_only: bool
    show_output: bool
    json: bool


def _command(words: list[str]) -> list[str]:
    command = words[words[:1] == ["--"] :]
    if not command or not command[0]:
        raise FitError("name the job, as in `rmm-ext fit --gpu h100 -- python train.py`.")
    if command[0].endswith(".py") and os.path.isfile(command[0]):
        return [sys.executable, *command]
    if not shutil.which(command[0]):
        raise FitError(f"{command[0]!r} is not a command. Check its spelling and PATH.")
    return command


def _bounds(text: str | None, command: list[str]) -> range | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,15})\s*:\s*(\d{1,15})\s*", text, re.ASCII)
    if not match or int(match[1]) > int(match[2]):
        raise FitError(f"--largest {text!r:.64} is not a range. Give LOW:HIGH, such as 1:128.")
    if not any(asking.PLACEHOLDER in word for word in command):
        raise FitError("--largest needs {} in the command, as in `train.py --batch-size {}`.")
    return range(int(match[1]), int(match[2]) + 1)


def _ranks(text: str | None) -> list[int] | None:
    if text is None:
        return [0]
    if text.strip().lower() == "all":
        return None
    if not re.fullmatch(r"\s*\d{1,9}\s*(,\s*\d{1,9}\s*)*", text, re.ASCII):
        raise FitError(f"--ranks {text!r:.64} is not a list. Give ranks such as 0,7, or all.")
    return sorted(set(map(int, text.split(","))))


def _allowances(text: str | None, card: cards.Card) -> tuple[int, int]:
    """Without NCCL, and with it."""
    if text is None:
        return min(_ALLOWANCE, card.capacity // 4), min(_NCCL_ALLOWANCE, card.capacity // 4)
    try:
        size = parse_size("--allowance", text).on(card.capacity)
    except ValueError as error:
        raise FitError(error) from None
    if 0 < size < 1 << 20:
        raise FitError(f"--allowance {text!r} is {size} bytes. Add a unit, as in 2GiB.")
    if size >= card.capacity:
        whole = format_bytes(card.capacity)
        raise FitError(f"--allowance {text!r} leaves nothing of {whole}. Give a smaller size.")
    return size, size


def _job(question: Question) -> trial.Job:
    card = cards.find(question.gpu)
    if question.steps < 1:
        raise FitError(f"--steps is {question.steps}. Give 1 or more.")
    if not 1 <= question.gpus <= _MOST_GPUS:
        raise FitError(f"--gpus is {question.gpus}. Give a number from 1 to {_MOST_GPUS}.")
    if not question.timeout > 0:
        raise FitError(f"--timeout is {question.timeout:g}. Give a number of seconds above 0.")
    allowance, nccl_allowance = _allowances(question.allowance, card)
    return trial.Job(
        command=_command(question.program),
        card=card,
        gpus=question.gpus,
        steps=question.steps,
        ranks=_ranks(question.ranks),
        may_add_ranks=question.ranks is None,
        allowance=allowance,
        nccl_allowance=nccl_allowance,
        seconds=question.timeout,
        is_sandboxed=question.sandbox,
        environment={},
        surveys=False,
    )


def _compile_adaptor() -> None:
    """In the sandbox, each run would compile it again."""
    result = subprocess.run(
        [sys.executable, "-P", "-m", "rmm_ext", "build"],
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode:
        raise FitError(result.stderr.rpartition("error: ")[2].strip())


def answer(question: Question, pool_variables: dict[str, str]) -> int:
    """Prints the answer, and returns the exit status. The variables put a job on our pool."""
    job = _job(question)
    bounds = _bounds(question.largest, job.command)
    if util.find_spec("torch") is None:
        raise FitError(f"{sys.executable} has no torch. Install a CUDA build; it needs no GPU.")
    deciding = "torch" if question.torch_only else "rmm_ext"
    progress = Progress(echoed=deciding if question.show_output else None)
    for number in (signal.SIGTERM, signal.SIGHUP):  # so that our folders are removed
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="rmm-ext-fit-") as folder:
        progress.say("preparing the simulator; the first time, this compiles for a minute or two")
        if not question.torch_only:
            _compile_adaptor()
        models = []
        for model in question.fetch:
            progress.say(f"fetching the small files of {model}")
            models.append(hub.fetch(model, trial.cache_folder("models")))
        shared = hub.variables(models, Path(folder)) if models else {}
        environment = trial.simulated_environment(shared)
        jobs = {"torch": replace(job, environment=environment, surveys=True)}
        if not question.torch_only:
            environment = trial.simulated_environment(shared | pool_variables)
            jobs["rmm_ext"] = replace(job, environment=environment)
        try:
            answers = asking.ask(jobs, bounds, progress)
        finally:
            progress.close()
    if question.json:
        print(json.dumps(screen.as_json(job.card, answers, has_largest=bool(bounds)), indent=2))
    else:
        print(screen.as_screen(job.card, answers, has_largest=bool(bounds)))
    return _STATUSES[answers[deciding].verdict]
