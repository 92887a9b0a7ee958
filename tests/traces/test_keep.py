"""`run --keep`."""

import re
import signal

import pytest

from cli.programs import traces_in, under_run, write
from rmm_ext._cli import main
from support import run_python
from traces.traces import MIB

pytestmark = pytest.mark.simulated(devices=1, gib=1)

# A step has 200 events, or 8,800 bytes of trace.
STEPS = """
    from pathlib import Path
    folder = Path(os.environ["RMM_EXT_RECORD"])

    def step():
        with _cuda.activated(0):
            blocks = [rmm.DeviceBuffer(size=64 << 10) for _ in range(100)]

    def bytes_on_disk():
        sizes = {}
        for entry in os.scandir(folder):
            try:
                sizes[entry.inode()] = entry.stat().st_size
            except FileNotFoundError:  # renamed meanwhile
                pass
        return sum(sizes.values())
"""


def bounded(tmp_path, code, *options, **keywords):
    folder = tmp_path / "traces"
    options = "--record", folder, "--keep", "1MB", *options
    result = under_run(tmp_path, STEPS + code, *options, **keywords)
    [trace] = traces_in(folder)
    return result, trace


def line_of(tmp_path, text):
    lines = (tmp_path / "program.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, start=1) if text in line)


def test_it_keeps_the_latest_events_and_what_was_live_before(tmp_path):
    code = """
    with rmm_ext.region("weights"):
        weights = buffer(32 * MIB)
    buffer(500 * MIB)
    most = 0
    for _ in range(600):
        step()
        most = max(most, bytes_on_disk())
    print(most)
    last = buffer(100 * MIB)
    """
    result, trace = bounded(tmp_path, code)

    [usage] = trace.usages
    assert 300_000 < int(result.stdout) <= 1_000_000 and not result.stderr
    assert [path.name for path in trace.path.parent.iterdir()] == [trace.path.name]
    assert trace.complete and trace.events < 20_000 and usage.allocations == 60_003
    assert (usage.peak.live_bytes, usage.dropped_peak_bytes) == (132 * MIB, 532 * MIB)
    assert usage.peak.holders.regions == (("weights", 32 * MIB),)
    callers = [held.frames[1].line for _, held in usage.peak.holders.stacks]
    assert callers == [line_of(tmp_path, "last ="), line_of(tmp_path, "weights =")]


def test_a_killed_job_still_explains_its_leak(tmp_path, capsys):
    code = """
    from rmm_ext._trace.analysis.replay import replay
    kept = []
    for _ in range(600):
        step()
        with _cuda.activated(0):
            kept.append(rmm.DeviceBuffer(size=256 << 10))
    while replay(next(folder.glob("*.rmmtrace"))).usages[0].allocations < 600 * 101:
        time.sleep(0.01)
    os.kill(os.getpid(), 9)
    """
    result, trace = bounded(tmp_path, code, check=False, timeout=60)

    assert result.returncode == -signal.SIGKILL
    assert not trace.complete and trace.usages[0].final_live_bytes == 150 * MIB
    assert main(["report", str(trace.path.parent)]) == 0
    out = capsys.readouterr().out
    assert re.search(f"^leak: .* at program.py:{line_of(tmp_path, 'kept.append')} ", out, re.M)
    assert "--keep dropped the early events" in out


def test_a_full_disk_stops_the_recording_and_not_the_program(tmp_path):
    code = """
    import resource
    step()  # the simulated GPUs' pages are files too
    resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
    for _ in range(200):
        step()
    print("trained")
    """
    result, trace = bounded(tmp_path, code)
    assert result.stdout == "trained\n"
    [warning] = result.stderr.splitlines()
    assert "stopped recording" in warning and not trace.complete and trace.events > 4000
    assert [path.name for path in trace.path.parent.iterdir()] == [trace.path.name]


def test_live_blocks_that_do_not_fit_are_kept_with_a_warning(tmp_path):
    result, trace = bounded(tmp_path, "    kept = [buffer(512) for _ in range(30_000)]")
    [warning] = result.stderr.splitlines()
    assert "more than --keep allows" in warning
    assert trace.usages[0].peak.blocks == 30_000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--keep", "10MB"], "Add --record"),
        *((["--record", "t", "--keep", size], "give 1MB or more") for size in ("200", "5%", "a")),
    ],
)
def test_a_bad_size_is_refused(tmp_path, options, message):
    program = write(tmp_path, "print('ran')")
    result = run_python("-m", "rmm_ext", "run", *options, program, cwd=tmp_path, check=False)
    assert (result.returncode, result.stdout) == (1, "") and message in result.stderr
    assert not (tmp_path / "t").exists()
