import json
import os
import pty
import re
import subprocess
import sys

import pytest

from rmm_ext._cli import main
from rmm_ext._trace.analysis.replay import replay
from rmm_ext._trace.report.summary import summarize
from support import no_driver, run_python
from traces import traces
from traces.traces import ALLOCATE, FREE, HELD, MIB, OUT_OF_MEMORY, event


def job(folder, peaks):
    return [
        traces.write(
            folder / f"r{rank}.rmmtrace",
            traces.one_block(peak * MIB, rank),
            rank=rank,
            device=rank,
            world_size=len(peaks),
        )
        for rank, peak in enumerate(peaks)
    ]


@pytest.mark.parametrize(
    ("peaks", "outliers"),
    [
        ([100], []),
        ([100, 105, 98, 101], []),
        ([100, 150], [1]),
        ([100, 101, 180, 99], [2]),
        ([100, 101, 20, 99], [2]),
        ([100, 120, 140, 160, 180], []),  # a pipeline's stages differ by design
    ],
)
def test_outliers(tmp_path, peaks, outliers):
    summary = summarize([replay(path) for path in job(tmp_path, peaks)])
    assert [row.trace.process.rank for row in summary.rows if row.is_outlier] == outliers
    assert [finding.mark for finding in summary.findings] == ["outlier"] * len(outliers)


@pytest.mark.parametrize(
    ("used", "strays"),
    [
        ([[2], [3]], []),  # Lightning's devices=[2, 3]
        ([[1], [2]], []),
        ([[1], [0]], []),
        ([[0, 1], [2, 3]], []),  # a model split over two
        ([[0], [0]], [(1, "0")]),
        ([[0], [0, 1]], [(1, "0")]),
        ([[0, 1], [1]], [(0, "1")]),
        ([[2], [0, 1]], [(1, "0")]),
        ([[], [0]], [(1, "0")]),
    ],
)
def test_only_a_gpu_that_is_shared_or_the_default_is_wrong(tmp_path, used, strays):
    found = []
    for rank, devices in enumerate(used):
        events = [event(1, ALLOCATE, MIB, 0x10, device=device) for device in devices]
        path = traces.write(tmp_path / str(rank), events, rank=rank, local_rank=rank, device=rank)
        found.append(replay(path))
    rows = summarize(found).rows
    assert [(row.trace.process.rank, row.gpu) for row in rows if row.is_stray] == strays


def test_early_traces_of_ranks_that_saw_one_gpu_each_do_not_claim_the_same(tmp_path):
    paths = [
        traces.write(tmp_path / str(n), traces.one_block(MIB), rank=n, local_rank=n, device=0)
        for n in range(2)
    ]
    rows = summarize([replay(path) for path in paths]).rows
    assert [row.gpu for row in rows] == ["0 of local rank 0", "0 of local rank 1"]


@pytest.mark.parametrize("gpus", [[], {"x": {}}, {"256": {}}, {"0": 1}, {"0": {"number": "<b>"}}])
def test_a_malformed_table_of_gpus_is_damage(tmp_path, capsys, gpus):
    assert main(["report", str(traces.write(tmp_path / "a", [], gpus=gpus))]) == 1
    assert "is not valid" in capsys.readouterr().err


def test_ascii_output(tmp_path):
    folders = [tmp_path / "r\N{LATIN SMALL LETTER E WITH ACUTE}f", tmp_path / "b"]
    for folder in folders:
        folder.mkdir()
        traces.write(folder / "\N{SNOWMAN}.rmmtrace", traces.one_block(MIB), rank=0, complete=False)
    result = run_python("-m", "rmm_ext", "report", *folders, env={"PYTHONIOENCODING": "ascii"})
    assert result.stdout.isascii() and not result.stderr
    assert r"\u2603.rmmtrace" in result.stdout and r"r\xe9f/report.html" in result.stdout


def test_table_findings_and_page(tmp_path, capsys):
    job(tmp_path, [100] * 11)
    events = [
        event(0, HELD, 400 * MIB, device=2),
        event(1, ALLOCATE, 200 * MIB, 0x10, device=2),
        event(2, ALLOCATE, 100 * MIB, 0x20, device=2, torch=False),
        event(3, FREE, 200 * MIB, 0x10, device=2),
        event(2 * 10**9, OUT_OF_MEMORY, 900 * MIB, device=2),
        event(3 * 10**9, HELD, 16 * MIB, device=0),
    ]
    traces.write(tmp_path / "r2.rmmtrace", events, rank=2, device=2, complete=False)
    (tmp_path / "r5.rmmtrace").unlink()
    (tmp_path / "._r1.rmmtrace").write_text("left by macOS")

    assert main(["report", str(tmp_path)]) == 0

    out = re.sub(r"\.0+ ", " ", re.sub(" +", " ", capsys.readouterr().out))
    assert re.findall(r"^rank (\d+)", out, re.MULTILINE) == [
        "0",
        "1",
        "2",
        "2",
        "3",
        "4",
        "6",
        "7",
        "8",
        "9",
        "10",
    ]
    assert "rank 2 2 300 MiB 200 MiB 100 MiB 400 MiB 100 MiB 2 out of memory, outlier" in out
    assert "at 2 s: PyTorch asked for 900 MiB with 100 MiB live (100 MiB outside PyTorch)" in out
    assert "rank 2 held up to 16 MiB on GPU 0, but its GPU is 2" in out
    assert "cut short: r2.rmmtrace" in out
    assert "Only 10 of 11 ranks" in out
    assert "Live when a request for 900" in (tmp_path / "report.html").read_text()


def test_two_runs_in_one_folder_are_told_apart(tmp_path, capsys):
    for pid in (11, 22):
        traces.write(tmp_path / f"{pid}.rmmtrace", traces.one_block(MIB), rank=0, pid=pid)
    assert main(["report", str(tmp_path), str(tmp_path / "11.rmmtrace")]) == 0
    out = capsys.readouterr().out
    assert re.findall(r"^rank 0 \(pid (\d+)\)", out, re.MULTILINE) == ["11", "22"]
    assert "several traces of rank 0" in out


def test_a_trace_of_a_process_killed_at_once(tmp_path, capsys):
    (tmp_path / "a.rmmtrace").touch()
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "new" / "page.html")]) == 0
    assert "no events" in capsys.readouterr().out
    assert "cut short" in (tmp_path / "new" / "page.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "absent: No such file"),
        (["empty"], "empty holds no .rmmtrace file"),
        (["notes.txt"], "notes.txt: not a PyTorch memory snapshot, and not an"),
        (["r0.rmmtrace", "-o", "r0.rmmtrace"], "names a trace"),
        (
            ["r0.rmmtrace", "-o", "notes.txt/page.html"],
            "cannot write notes.txt/page.html",
        ),
    ],
)
def test_expected_errors(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    [path] = job(tmp_path, [1])
    (tmp_path / "empty").mkdir()
    (tmp_path / "notes.txt").write_text("some words")

    assert main(["report", *arguments]) == 1

    [line] = capsys.readouterr().err.splitlines()
    assert message in line
    assert replay(path).complete
    assert not list(tmp_path.glob("*.html"))


def test_needs_neither_driver_nor_torch(tmp_path):
    job(tmp_path, [1])
    result = run_python("-X", "importtime", "-m", "rmm_ext", "report", tmp_path, env=no_driver())
    assert "rank 0" in result.stdout
    assert not re.search(r"\| +(torch|rmm)$", result.stderr, re.MULTILINE)


def test_progress_bar_on_a_terminal(tmp_path):
    job(tmp_path, [1])
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "rmm_ext", "report", tmp_path]
    subprocess.run(command, stderr=terminal, env=os.environ | {"TERM": "xterm"}, check=True)
    os.close(terminal)
    assert b"Reading traces" in os.read(screen, 1 << 16)


def test_json_has_the_table_and_the_verdicts_and_nothing_else(tmp_path, capsys):
    script = traces.Script(rank=3, pid=77, gpus={"0": {"capacity": 1024 * MIB}})
    kept, passing = script.line(12), script.line(13)
    for _ in range(10):
        script.free(script.allocate(passing, 100 * MIB))
        script.allocate(kept, 8 * MIB)
        script.add(traces.STEP, 0)
    path = script.write(tmp_path / "a.rmmtrace")

    assert main(["report", "--json", str(tmp_path)]) == 0
    [process] = json.loads(capsys.readouterr().out)["processes"]
    assert list(tmp_path.iterdir()) == [path]
    expected = {"rank": 3, "pid": 77, "gpu": 0, "verdict": "leak", "steps": 10}
    expected |= {"peak_live_bytes": 172 * MIB, "final_live_bytes": 80 * MIB, "allocations": 20}
    assert {key: process[key] for key in expected} == expected
    [verdict] = process["verdicts"]
    assert (verdict["growth_bytes_per_step"], verdict["sites"][0]["line"]) == (8 * MIB, 12)

    assert main(["report", "--json", str(tmp_path), "-o", str(tmp_path / "page.html")]) == 0
    assert json.loads(capsys.readouterr().out) and (tmp_path / "page.html").exists()
