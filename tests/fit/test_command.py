"""`rmm-ext fit` from end to end."""

import pytest

from rmm_ext._cli import main

pytestmark = [pytest.mark.simulated, pytest.mark.timeout(900)]

MIB = 1 << 20
TRAINING = """
    import itertools, sys, torch
    model = torch.nn.Sequential(torch.nn.Linear(4096, 4096), torch.nn.Tanh()).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for step in itertools.count():
        loss = model(torch.empty(int(sys.argv[1]) * 1024, 4096, device="cuda")).sum()
        loss.backward()
        optimizer.step()
        print("loss", loss.item())
        torch.save(model.state_dict(), "best.pt")
        torch.cuda.reset_peak_memory_stats()
"""


def test_a_job_that_fits_is_measured_stopped_and_changes_nothing(fit, tmp_path):
    (tmp_path / "best.pt").write_text("precious")
    # As many launch scripts do, this counts the GPUs and overwrites PYTHONPATH.
    command = ["sh", "-c", "test $(nvidia-smi -L | wc -l) = 1 && PYTHONPATH=. python job.py 32"]
    result = fit("--gpu", "L4", "--json", "--", *command, script=TRAINING)
    assert result.returncode == 0, result.stdout
    for allocator in ("torch", "rmm_ext"):
        found = result.answer[allocator]
        assert (found["verdict"], found["steps"]) == ("fits", 3)
        # The input, the output and its gradient; the weights, their gradient and Adam's state.
        assert 0 < found["peak_allocated_bytes"] - (3 * 512 + 4 * 64) * MIB < 100 * MIB
        assert found["peak_reserved_bytes"] >= found["peak_allocated_bytes"]
    at_peak = result.answer["at_peak"]
    assert at_peak["live_bytes"] > 0.95 * found["peak_allocated_bytes"]
    assert at_peak["kinds"]["optimizer"] // MIB == 128
    assert "Linear" in at_peak["modules"]
    assert "job.py:5 " in next(iter(at_peak["lines"]))
    assert "job.py:8 " in result.answer["guesses"][0]
    assert "of 3 steps" in result.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"job.py", "best.pt"}
    assert (tmp_path / "best.pt").read_text() == "precious"


def test_a_job_that_hides_its_failure_is_too_large_and_its_need_is_shown(fit):
    script = """
        import torch
        try:
            kept = [torch.ones(1 << 28, device="cuda") for _ in range(5)]
        except RuntimeError:
            pass
    """
    result = fit("--gpu", "6GiB", "--allowance", "2GiB", "--torch-only", "job.py", script=script)
    assert result.returncode == 3
    (row,) = (line for line in result.stdout.splitlines() if line.startswith(("PyT", "rmm_ext")))
    assert row.split()[:5] == ["PyTorch", "too", "large", "5.00", "GiB"]
    assert "A request for 1.00 GiB failed at job.py:3" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--gpu h900 -- python", "A100, A100-40GB, H100, H200, B200, L4, L40S"),
        ("--gpu 24 -- python", "such as 24GiB"),
        ("--gpu 80% -- python", "such as 24GiB"),
        ("--gpu l4", "name the job"),
        ("--gpu l4 -- no-such-command", "is not a command"),
        ("--gpu l4 --steps 0 -- python", "1 or more"),
        ("--gpu l4 --largest 1:8 -- python", "needs {} in the command"),
        ("--gpu l4 --largest 8:1 -- python {}", "LOW:HIGH"),
        ("--gpu l4 --allowance 30GiB -- python", "leaves nothing"),
        ("--gpu l4 --allowance 2 -- python", "Add a unit"),
        ("--gpu l4 --ranks first -- python", "0,7"),
        ("--gpu l4 --timeout nan -- python", "above 0"),
    ],
)
def test_bad_input_names_its_cure(capsys, arguments, words):
    assert main(["fit", *arguments.replace("python", "true").split()]) == 1
    captured = capsys.readouterr()
    assert words in captured.err
    assert captured.out == ""


@pytest.mark.slow
def test_the_largest_number_is_the_last_that_runs(fit):
    card = ["--gpu", "2GiB", "--json"]
    result = fit(*card, "--largest", "20:35", "--", "python", "job.py", "{}", script=TRAINING)
    largest = result.answer["rmm_ext"]["largest"]
    assert result.returncode == 0
    assert 20 <= result.answer["torch"]["largest"] <= largest < 35
    assert fit(*card, "job.py", largest).returncode == 0
    assert fit(*card, "job.py", largest + 1).returncode == 3


PRELUDE = """
import itertools, sys, threading, torch
layer = torch.nn.Linear(1024, 1024).cuda()
optimizer = torch.optim.SGD(layer.parameters())
def step(rows=1, optimizer=optimizer):
    output = layer(torch.empty(rows, 1024, device="cuda"))
    output.sum().backward()
    optimizer.step()
    return output
"""
SECOND_OPTIMIZER = """
rare = torch.optim.SGD(layer.parameters())
for count in itertools.count(1):
    step()
    if count % 5 == 0:
        step(1 << 24, rare)
"""
HALVING = """
rows = 1 << 23
while True:
    try:
        step(rows)
    except torch.OutOfMemoryError:
        rows //= 2
"""
CAUGHT_FFT = """
try:
    torch.fft.rfft(step())
except Exception:
    pass
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "verdict", "words"),
    [
        ("step(); {}['key']", "unknown", "KeyError: 'key'"),
        ("step(); sys.exit(7)", "unknown", "status 7"),
        ("step(); threading.Thread(target=lambda: 1 / 0).start()", "unknown", "ZeroDivisionError"),
        ("kept = [step(1 << 15) for _ in itertools.count()]", "unknown", "grows in each step"),
        ("torch.ones(1, device='cuda:1')", "unknown", "--gpus"),
        (CAUGHT_FFT, "unknown", "cannot size aten::_fft_r2c"),
        (SECOND_OPTIMIZER, "too large", "64.00 GiB failed"),
        (HALVING, "tight", "caught that and went on"),
    ],
)
def test_a_job_in_doubt_never_fits(fit, ending, verdict, words):
    command = ["sh", "-c", "python job.py; true"]  # which drops the job's status
    result = fit("--gpu", "l4", "--json", "--", *command, script=PRELUDE + ending)
    assert result.returncode == {"unknown": 4, "too large": 3, "tight": 0}[verdict]
    for allocator in ("torch", "rmm_ext"):
        assert result.answer[allocator]["verdict"] == verdict
        assert words in result.answer[allocator]["cause"]
