"""Records real PyTorch jobs, and reads the verdict that `report` prints."""

import contextlib
import re

import pytest
import torch
import torch._dynamo  # optimisers import it, which would take each test seconds

import rmm_ext
from cli.programs import traces_in, under_run
from rmm_ext._cli.watching import steps
from rmm_ext._native import _recorder
from rmm_ext._trace.format import Gpu, Process, recording
from rmm_ext._trace.report import terminal
from rmm_ext._trace.report.summary import summarize
from stacks import mistakes
from support import run_python
from traces import doubtful, healthy

pytestmark = pytest.mark.simulated(devices=1, gib=1)


@pytest.fixture
def report_of(tmp_path, capsys):
    """Records in this process, as `run` does, since a new one takes seconds to import torch."""

    def report(job, *arguments, **options):
        rmm_ext.setup(**options)
        mistakes.use_stand_in_for_cupy()
        process = Process(rank=0, gpus={0: Gpu(capacity=2**30)})
        recording.record(recording.Destination(str(tmp_path)), process)
        steps.after_each(_recorder.mark_step)
        with contextlib.suppress(torch.OutOfMemoryError, MemoryError):
            job(*arguments)
        _recorder.finish()
        terminal.show(summarize(traces_in(tmp_path)))
        return capsys.readouterr().out

    return report


def verdicts(report):
    """Each with its first line."""
    return re.findall(
        r"^(leak|spike|too large|fits|unknown): .*\n.*?(\w+\.py:\d+)", report, re.MULTILINE
    )


def expected(name):
    ruling = "spike" if name == "long_batch" else "leak"
    return [(ruling, f"mistakes.py:{mistakes.guilty_line(name)}")]


@pytest.mark.parametrize("name", mistakes.MISTAKES)
def test_the_guilty_line_comes_first(report_of, name):
    report = report_of(mistakes.MISTAKES[name], mistakes.STEPS)
    assert "ran out of memory" in report
    assert verdicts(report) == expected(name)


@pytest.mark.parametrize("name", [name for name in mistakes.MISTAKES if name != "long_batch"])
def test_a_leak_is_found_long_before_the_card_is_full(report_of, name):
    report = report_of(mistakes.MISTAKES[name], 20)
    assert verdicts(report) == expected(name)
    assert "its 1.00 GiB will be full within" in report


@pytest.mark.parametrize("name", healthy.JOBS)
def test_a_healthy_job_fits(report_of, name):
    report = report_of(healthy.JOBS[name], healthy.STEPS)
    assert [ruling for ruling, _ in verdicts(report)] == ["fits"]


@pytest.mark.parametrize("name", doubtful.JOBS)
def test_a_verdict_goes_no_further_than_the_evidence(report_of, name):
    job, verdict, words = doubtful.JOBS[name]
    report = report_of(job, stacks="all")
    assert [ruling for ruling, _ in verdicts(report)] == [verdict], report
    assert words in report
    assert (".item()" in report) <= (verdict == "leak")


@pytest.mark.parametrize(("layers", "length"), [(24, 1024), (60, 256), (150, 4)])
def test_a_first_step_that_fails_is_too_large(report_of, layers, length):
    [(ruling, place)] = verdicts(report_of(lambda: healthy.Job(layers).train(length)))
    assert ruling == "too large" and place.startswith("healthy.py")


def test_kinds_and_modules_at_the_peak(report_of, tmp_path):
    job, sizes = None, {}

    def train():
        nonlocal job
        job = healthy.Job(layers=6)
        job.train()
        job.accumulate()
        before = torch.cuda.memory_allocated()
        output = job.model(healthy.batch(1024))
        sizes["activations"] = torch.cuda.memory_allocated() - before
        del output

    assert "By kind: parameters" in report_of(train, stacks="all")
    peak = traces_in(tmp_path)[0].usages[0].peak
    weights = sum(parameter.nbytes for parameter in job.model.parameters())
    state = [peak.kinds[kind] for kind in ("parameters", "gradients", "optimizer")]
    assert state == pytest.approx([weights, weights, 2 * weights], rel=0.01)
    assert peak.kinds["activations"] == pytest.approx(sizes["activations"], rel=0.1)
    assert sum(peak.kinds.values()) == peak.live_bytes
    assert list(peak.modules) == ["Block", "LayerNorm", "Linear"]


def test_a_long_batch_is_found_beside_a_leak(report_of):
    def train():
        job, kept = healthy.Job(), []
        for length in [128] * 40 + [3000]:
            job.train(length)
            kept.append(healthy.batch())

    assert [ruling for ruling, _ in verdicts(report_of(train))] == ["spike", "leak"]


def test_from_run_to_report(tmp_path):
    command = "run", "--record", tmp_path, "--keep", "1MB", mistakes.__file__, "storing_hook"
    assert "OutOfMemoryError" in run_python("-m", "rmm_ext", *command, check=False).stderr
    assert verdicts(run_python("-m", "rmm_ext", "report", tmp_path).stdout) == expected(command[-1])


@pytest.mark.parametrize("pool", ["virtual", "torch"])
def test_run_records_steps_and_leaves_a_compiled_step_whole(tmp_path, pool):
    code = """
    import torch
    weights, kept = torch.zeros(1000, device="cuda", requires_grad=True), []
    weights.grad = torch.zeros_like(weights)
    optimizer = torch.optim.Adam([weights])
    for _ in range(6):
        kept.append(torch.empty(2 * MIB, device="cuda"))
        optimizer.step()

    from torch.optim.optimizer import _global_optimizer_post_hooks as hooks
    def step(x):
        for hook in hooks.values():
            hook(optimizer, (), {})
        return x + 1
    torch.compile(step, fullgraph=True, backend="eager")(weights)
    """
    under_run(tmp_path, code, "--pool", pool, "--record", tmp_path)
    [usage] = traces_in(tmp_path)[0].usages
    [leak] = usage.verdicts
    assert (usage.steps.count, leak.kind) == (6, "leak")
    assert leak.growth.bytes == leak.growth.steps * 8 * doubtful.MIB
    assert not leak.holders.is_estimate
