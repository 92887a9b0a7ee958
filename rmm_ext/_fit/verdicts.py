"""From a run's outcome to a verdict. Whatever leaves a doubt makes it "unknown", never "fits"."""

import re
import signal
from dataclasses import dataclass, field
from typing import Literal

from rmm_ext._base.sizes import format_bytes
from rmm_ext._fit.messages import Contents, Report
from rmm_ext._fit.trial import Job, Outcome

Verdict = Literal["fits", "tight", "too large", "unknown"]

MARGIN = 0.1  # of the card: with less to spare, what is not modelled could decide
_LONG_RUN = 10_000  # steps
_TRACEBACK = "Traceback (most recent call last):"
_IGNORED = re.compile(r"Exception ignored.*\n.*")  # as Python reports an error in a destructor

CAVEATS = {
    "convolution": "cuDNN's workspaces for convolutions are not counted.",
    "recurrent": "Recurrent layers ran without cuDNN, which may need twice as much.",
    "hub kernels": "Transformers ran its own layers, and no kernels from the Hugging Face Hub.",
    "idle optimizer": "An optimizer had not taken all its steps when the job was stopped.",
    "own allocator": "The job chooses its own allocator, so both rows show that one.",
}


@dataclass
class Answer:
    """For one allocator. The bytes are those of the fullest GPU."""

    verdict: Verdict
    cause: str = ""
    peak_allocated_bytes: int = 0
    peak_reserved_bytes: int = 0
    allowance_bytes: int = 0
    steps: int = 0
    progress: str = ""
    ranks: list[int] = field(default_factory=list)
    world_size: int = 1
    notes: list[str] = field(default_factory=list)
    guesses: list[str] = field(default_factory=list)
    contents: Contents = field(default_factory=Contents)
    output: str = ""
    """The last lines that the job printed, if they may explain a failure."""
    largest: int | None = None

    @property
    def passes(self) -> bool:
        return self.verdict in ("fits", "tight")


def judge(job: Job, outcome: Outcome) -> Answer:
    reports = outcome.on_gpus
    fullest = max(reports, key=_held, default=Report(0, allowance=job.allowance))
    verdict, cause = _verdict(job, outcome, fullest)
    features = dict.fromkeys(feature for report in reports for feature in report.features)
    notes = [CAVEATS[feature] for feature in features]
    if fullest.growth >= 1 << 20:
        notes.append(f"Each step left {format_bytes(fullest.growth)} more behind.")
    has_failed = outcome.status or any(report.state == "failed" for report in reports)
    has_failed = has_failed or _ended_on_an_error(outcome)
    return Answer(
        verdict,
        cause,
        peak_allocated_bytes=max((report.peak_allocated for report in reports), default=0),
        peak_reserved_bytes=max((report.peak_reserved for report in reports), default=0),
        allowance_bytes=fullest.allowance,
        steps=max((report.steps for report in reports), default=0),
        progress=_progress(outcome),
        ranks=sorted({report.rank for report in reports if report.rank is not None}),
        world_size=fullest.world_size,
        notes=notes,
        guesses=[*dict.fromkeys(guess for report in reports for guess in report.guesses)],
        contents=fullest.contents,
        output=outcome.output if verdict == "unknown" and (has_failed or not reports) else "",
    )


def _held(report: Report) -> int:
    return report.peak_reserved + report.allowance


def _verdict(job: Job, outcome: Outcome, fullest: Report) -> tuple[Verdict, str]:
    reports = outcome.on_gpus
    for report in reports:
        if report.out_of_memory and not report.recovered:
            return "too large", _about(report, f"{report.out_of_memory}.")
    if cause := _why_unfinished(outcome) or _why_doubtful(job, reports):
        return "unknown", cause
    for report in reports:
        if report.out_of_memory:
            return "tight", _about(
                report, f"{report.out_of_memory}. The job caught that and went on."
            )
    spare = job.card.capacity - max(_held_on_its_gpu(report, reports) for report in reports)
    if spare < MARGIN * job.card.capacity:
        return "tight", f"Only {format_bytes(spare)} of the card was never taken."
    return "fits", ""


def _about(report: Report, text: str) -> str:
    return text if report.world_size == 1 else f"Rank {report.rank}: {text}"


def _why_unfinished(outcome: Outcome) -> str:
    reports = outcome.on_gpus
    # A helper that fails and uses no GPU matters only if the job then fails too.
    matter = outcome.reports if outcome.status or not reports else reports
    for report in sorted(matter, key=lambda report: report.updated):
        if report.state == "stopped":
            return _about(report, f"The job was stopped: {report.cause}.")
        if report.state == "failed":
            where = f" at {report.line}" if report.line else ""
            return _about(report, f"The job failed{where}: {report.cause}{_hint(report.cause)}")
    if outcome.is_unseen:
        return (
            "A process used a GPU out of fit's sight. fit follows PyTorch only, and only in the "
            "Python environment that rmm_ext is installed in."
        )
    if outcome.interruption:
        return outcome.interruption
    if outcome.status:
        return _describe_status(outcome.status)
    if not any(report.peak_allocated for report in reports):
        return (
            "The job put nothing on a GPU. Check that it asks for one, with a CUDA build of torch."
        )
    if outcome.status == 0 and any(report.state == "running" for report in reports):
        return "The command ended while one of its processes had not finished."
    if any(each.has_optimizer for each in reports) and not any(each.steps for each in reports):
        return "The job made an optimizer, and ended before its first step."
    if _ended_on_an_error(outcome):
        return "The job printed a traceback and then ended, so it may have skipped its work."
    return ""


def _ended_on_an_error(outcome: Outcome) -> bool:
    """Many jobs log an error and exit with 0."""
    return outcome.status == 0 and _TRACEBACK in _IGNORED.sub("", outcome.output)


def _hint(cause: str) -> str:
    hints = {
        "invalid device ordinal": "If it needs more GPUs, give their number with --gpus.",
        "But your machine only has": "Give the number of GPUs with --gpus.",
        "No space left on device": "The sandbox keeps all that the job writes in memory.",
        "Value too large for defined": "The sandbox cannot change files of another user or group.",
        "Invalid cross-device link": "The sandbox cannot rename a folder that already existed.",
        "name resolution": "The job has no network under fit.",
        "Network is unreachable": "The job has no network under fit.",
    }
    return next((f" ({hint})" for words, hint in hints.items() if words in cause), "")


def _describe_status(status: int) -> str:
    if status - 128 == signal.SIGKILL:
        return "The job was killed, perhaps because the host ran out of memory."
    if status - 128 in signal.valid_signals():
        return f"The job was ended by a signal: {signal.strsignal(status - 128)}."
    return f"The job exited with status {status}."


def _held_on_its_gpu(report: Report, reports: list[Report]) -> int:
    """The simulator gives each process a whole card, so those that shared one are added up."""
    return sum(
        _held(other)
        for other in reports
        if other.gpu == report.gpu and other.started <= report.started <= other.updated
    )


def _why_doubtful(job: Job, reports: list[Report]) -> str:
    for report in reports:
        spare = job.card.capacity - _held_on_its_gpu(report, reports)
        if spare < 0:
            return "Several processes share a GPU, and their peaks add up to more than it has."
        room = job.card.capacity - report.allowance - report.peak_allocated
        if report.state == "stepped" and report.growth * _LONG_RUN > room:
            step = report.steps + room // report.growth + 1
            text = f"Live memory grows in each step, and would fill the card by step {step}."
            return _about(report, f"{text} If the growth stops, raise --steps to show that.")
        if report.state == "stepped" and report.steps == 1 and report.peak_allocated > room:
            return "The first step runs without the optimizer's state. Give --steps 2 or more."
        if "recurrent" in report.features and report.peak_allocated > room:
            return "Recurrent layers cannot be sized closely enough for a card that is this full."
    return ""


def _progress(outcome: Outcome) -> str:
    furthest = max(outcome.on_gpus, key=lambda report: report.steps, default=Report(0))
    steps = f"{furthest.steps} optimizer step{'s' * (furthest.steps != 1)}"
    if furthest.state == "stepped":
        return f"was stopped after {steps}, at {furthest.line}"
    if outcome.status == 0:
        return f"ran to its end, with {steps}"
    return f"completed {steps}"
