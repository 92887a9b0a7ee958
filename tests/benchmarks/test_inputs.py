"""Sequences that come from files, from seeds and from earlier runs."""

import dataclasses
import gzip

import pytest

from benchmarks import regret
from benchmarks.measure import store
from benchmarks.report.summary import Versus
from benchmarks.workloads import catalogue, outside
from benchmarks.workloads.programs import STEPS, Program

HEADING = "op,id,bytes,stream\n"
ROWS = "alloc,1,100,0\nalloc,2,10,7\nfree,1,100,0\nalloc,3,1,0\nfree,3,1,0\n"
TEXT = f"# blocks older than the recording: 1\n{HEADING}{ROWS}"


def test_a_recording_is_repeated_as_steps_however_it_is_spelt(tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(TEXT.encode()))
    loose = TEXT.upper().replace(",", " , ").replace("\n", "\r\n\r\n")
    (tmp_path / "B|<b>.CSV").write_text(loose, encoding="utf-8-sig")
    (tmp_path / "README.md").touch()
    workloads = outside.workloads(tmp_path)
    assert [workload.name for workload in workloads] == ["recorded-b-b-", "recorded-a"]
    for workload in workloads:
        sequence = outside.read(workload.file).as_steps(3)
        assert sequence.peak_live_bytes_by_step() == [110, 11, 11]
        assert sequence.stream_count == 2


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "allocates nothing"),
        (ROWS, "line 1: expected the heading"),
        (HEADING + "alloc,1,5", "line 2: expected op,id,bytes,stream, but found 3"),
        (HEADING + "malloc,1,5,0", "must be alloc or free"),
        (HEADING + "alloc,1,-5,0", "whole numbers"),
        (HEADING + f"alloc,1,{1 << 70},0", "at most 1 TiB"),
        (HEADING + "free,1,5,0", "block '1' is not live"),
        (HEADING + "alloc,1,5,0\n" * 2, "line 3: block '1' is already live"),
        (HEADING + "".join(f"alloc,{n},5,{n}\n" for n in range(33)), "at most 32 streams"),
        (TEXT.replace(": 1", ": 3"), "must all be alloc rows"),
        (None, "Not a gzipped file"),
    ],
)
def test_a_bad_recording_is_refused_by_file_and_line(text, complaint, tmp_path):
    (tmp_path / "bad.csv.gz").write_bytes(b"no" if text is None else gzip.compress(text.encode()))
    with pytest.raises(outside.RecordingError, match=f"bad.csv.gz: .*{complaint}"):
        outside.workloads(tmp_path)


def test_what_is_kept_is_reused_until_its_inputs_or_its_code_change(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "ROOT", tmp_path)
    (tmp_path / "benchmarks").mkdir()
    kept, workload, answers = store.Store(tmp_path), catalogue.workloads()[0], iter(range(9))

    def ask(question):
        return kept.remembered(lambda: next(answers), kept.sequence(workload), question)

    assert [ask("held"), ask("cap"), ask("held")] == [0, 1, 0]
    assert kept.sequence(dataclasses.replace(workload, seed=1)) != kept.sequence(workload)
    for module, expected in (("plots", 0), ("modelled", 2), ("real_jobs", 3)):
        (tmp_path / "benchmarks" / f"{module}.py").write_text("changed")
        store._code_digest.cache_clear()
        assert ask("held") == expected


@pytest.mark.parametrize("seed", range(8))
def test_a_seed_gives_one_program_whose_steps_repeat_only_if_it_says_so(seed):
    program = Program.draw(seed)
    sequence = program.sequence()
    assert sequence.events.tolist() == Program.draw(seed).sequence().events.tolist()
    peaks = sequence.peak_live_bytes_by_step()
    assert len(peaks) == STEPS
    assert (peaks[-1] == peaks[-2]) == (
        program.change == "repeating" and program.survivors != "leaked"
    )


def test_the_search_reports_its_worst_losses_first_and_their_share():
    even = dict.fromkeys((regret.CALLS, regret.HELD, regret.TIME, regret.CAP), Versus(5, 5))
    changes = [
        {regret.CALLS: Versus(3, 0), regret.HELD: Versus(1004, 1000)},
        {regret.CALLS: Versus(900, 100)},
        {regret.CAP: Versus(float("inf"), 4 << 20)},
        {regret.CALLS: Versus(1, 0), regret.CAP: Versus(5, float("inf"))},
    ]
    outcomes = {Program.draw(seed): even | change for seed, change in enumerate(changes)}
    assert [row[1:4] for row in regret.report(outcomes, worst=2).rows] == [
        ["3 of 4", "1", "900.00 / 100.00"],
        ["", "0", "3.00 / 0.00"],
        ["0 of 4", "", ""],
        ["0 of 4", "", ""],
        ["1 of 4", "2", "fails / 4"],
    ]
