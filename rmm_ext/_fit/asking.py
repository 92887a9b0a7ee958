"""Runs the job as often as an answer takes, under both allocators at once."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from rmm_ext._fit import trial
from rmm_ext._fit.progress import Progress
from rmm_ext._fit.trial import Job, Outcome
from rmm_ext._fit.verdicts import Answer, judge

PLACEHOLDER = "{}"
_LARGE_CARD = 1 << 40


def ask(jobs: dict[str, Job], bounds: range | None, progress: Progress) -> dict[str, Answer]:
    """`jobs` has the job under each allocator. With `bounds`, the largest number is looked for."""
    cancelled, one_at_a_time = threading.Event(), threading.Lock()
    with ThreadPoolExecutor(len(jobs)) as threads:
        try:
            futures = {}
            for name, job in jobs.items():
                asker = _Asker(name, job, progress, cancelled, one_at_a_time)
                futures[name] = threads.submit(asker.answer, bounds)
            return {name: future.result() for name, future in futures.items()}
        finally:
            cancelled.set()


class _Asker:
    def __init__(
        self,
        name: str,
        job: Job,
        progress: Progress,
        cancelled: threading.Event,
        one_at_a_time: threading.Lock,
    ) -> None:
        self._name, self._job, self._progress = name, job, progress
        self._cancelled, self._one_at_a_time = cancelled, one_at_a_time

    def answer(self, bounds: range | None) -> Answer:
        if bounds is None:
            return self._with_need(self._try(None), None)
        low, high = bounds[0], bounds[-1]
        best = None
        while True:
            number = (low + high + 1) // 2
            answer = self._try(number)
            if answer.verdict == "unknown":
                passed = f" It had passed with {best.largest}." if best else ""
                return replace(answer, cause=f"With {number}: {answer.cause}{passed}")
            if answer.passes:
                best, low = replace(answer, largest=number), number + 1
            else:
                high = number - 1
            if low > high:
                break
        if best is None:
            return self._with_need(replace(answer, cause=f"With {number}: {answer.cause}"), number)
        if best.largest == bounds[-1]:
            best.notes.append(f"{best.largest} is the top of the range, so more may fit.")
        return best

    def _with_need(self, answer: Answer, number: int | None) -> Answer:
        """A job that runs out of memory is run again on a large card, to see what it needs."""
        if answer.verdict != "too large":
            return answer
        card = self._job.card._replace(capacity=max(_LARGE_CARD, 2 * self._job.card.capacity))
        job, outcome = self._run(replace(self._job, card=card), number, "on a larger card")
        roomy = judge(job, outcome)
        if roomy.peak_allocated_bytes < answer.peak_allocated_bytes:
            return answer
        extent = "what the job needs" if roomy.passes else "as far as the job got"
        note = f"The peaks of a job that is too large are {extent} on a far larger card."
        return replace(
            answer,
            peak_allocated_bytes=roomy.peak_allocated_bytes,
            peak_reserved_bytes=roomy.peak_reserved_bytes,
            contents=roomy.contents,
            guesses=roomy.guesses,
            notes=[note, *roomy.notes],
        )

    def _try(self, number: int | None) -> Answer:
        job, outcome = self._run(self._job, number, "")
        if any(report.needs_all_ranks for report in outcome.reports):
            self._job = replace(self._job, ranks=None, may_add_ranks=False)
            job, outcome = self._run(self._job, number, "")
        return judge(job, outcome)

    def _run(self, job: Job, number: int | None, remark: str) -> tuple[Job, Outcome]:
        if number is not None:
            command = [word.replace(PLACEHOLDER, str(number)) for word in job.command]
            job, remark = replace(job, command=command), f"with {number} {remark}".strip()
        if self._cancelled.is_set():
            raise KeyboardInterrupt
        # All ranks, twice over, could take more than the host has.
        with self._one_at_a_time if job.ranks is None else threading.Lock():
            show, echo = self._progress.start(self._name, remark, job.steps)
            return job, trial.run(job, self._cancelled, show, echo)
