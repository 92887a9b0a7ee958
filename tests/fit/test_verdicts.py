"""From reports to a verdict, with no job behind them."""

import pytest

from rmm_ext._fit import cards, screen
from rmm_ext._fit.messages import Report
from rmm_ext._fit.trial import Job, Outcome
from rmm_ext._fit.verdicts import judge

GIB = 1 << 30
LOGGED = "Traceback (most recent call last):\n  File ...\nOSError: no data\n"
IGNORED = f"Exception ignored in: <function __del__>\n{LOGGED}"
JOB = Job([], cards.find("20GiB"), 1, 3, [0], True, GIB, GIB, 60, True, {}, False)


def process(gib=5, **changes):
    healthy = {"state": "stepped", "steps": 3, "has_optimizer": True, "uses_gpu": True}
    sizes = {"peak_allocated": gib * GIB, "peak_reserved": gib * GIB, "allowance": GIB}
    return Report(1, **healthy | sizes | {"started": 0, "updated": 9} | changes)


def answer(*reports, status=None, interruption="", is_unseen=False, output=""):
    return judge(JOB, Outcome(list(reports), status, interruption, is_unseen, 1, output))


@pytest.mark.parametrize(
    ("found", "verdict", "words"),
    [
        (answer(process()), "fits", ""),
        (answer(process(state="ended", steps=0, has_optimizer=False), status=0), "fits", ""),
        (answer(process(), Report(2, "failed", "a probe")), "fits", ""),
        (answer(process(12), process(12, started=10, updated=20)), "fits", ""),
        (answer(process(12), process(12, gpu="another")), "fits", ""),
        (answer(process(growth=512)), "fits", ""),
        (answer(process(steps=1)), "fits", ""),
        (answer(process(), output=LOGGED), "fits", ""),
        (answer(process(state="ended"), status=0, output=IGNORED), "fits", ""),
        (answer(process(state="ended"), status=0, output=LOGGED), "unknown", "traceback"),
        (answer(process(12, steps=1)), "unknown", "--steps 2"),
        (answer(process(18)), "tight", "Only 1.00 GiB"),
        (answer(process(out_of_memory="It failed", recovered=True)), "tight", "caught"),
        (
            answer(process(out_of_memory="It failed", state="ended"), status=0),
            "too large",
            "failed",
        ),
        (answer(process(state="failed", cause="KeyError"), status=0), "unknown", "KeyError"),
        (answer(process(state="stopped", cause="cannot size")), "unknown", "cannot size"),
        (answer(process(state="running"), status=139), "unknown", "Segmentation fault"),
        (answer(process(state="running"), status=0), "unknown", "had not finished"),
        (answer(process(state="running"), interruption="Late."), "unknown", "Late."),
        (answer(process(state="ended"), status=2), "unknown", "status 2"),
        (answer(process(state="ended", steps=0), status=0), "unknown", "before its first step"),
        (answer(status=0), "unknown", "nothing on a GPU"),
        (answer(process(), is_unseen=True), "unknown", "out of fit's sight"),
        (answer(process(12), process(12, started=1)), "unknown", "share a GPU"),
        (answer(process(growth=GIB)), "unknown", "by step 18"),
        (answer(process(12, features=["recurrent"])), "unknown", "Recurrent"),
    ],
)
def test_only_a_finished_run_without_doubt_fits(found, verdict, words):
    assert found.verdict == verdict
    assert words in found.cause


def test_what_the_job_wrote_cannot_drive_the_terminal():
    found = answer(process(state="failed", cause="\x1b]0;title\x07[bold]\x1b[2J"), status=1)
    text = screen.as_screen(JOB.card, {"torch": found, "rmm_ext": found}, has_largest=False)
    assert "title?[bold]" in text
    assert "\x1b" not in text


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("h100", "H100"),
        ("NVIDIA H100 80GB", "H100"),
        ("rtx4090", "RTX 4090"),
        ("4090", "RTX 4090"),
        ("a100-40gb", "A100-40GB"),
        ("A100_80GB", "A100"),
        ("l40s", "L40S"),
    ],
)
def test_a_card_is_found_however_it_is_spelt(text, name):
    assert cards.find(text).name == name
