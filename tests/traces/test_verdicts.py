"""Verdicts on traces whose right answers can be worked out by hand."""

import random
import re

import pytest

from rmm_ext._cli import main
from rmm_ext._trace.analysis.replay import replay
from traces.traces import ALLOCATE, HELD, MIB, OUT_OF_MEMORY, STEP, Script

WEIGHTS, ACTIVATIONS, EXTRA = 10, 20, 30  # lines


class Training(Script):
    """1,000 MiB of weights, and steps that take 500 MiB more in 100 events."""

    def __init__(self):
        super().__init__(rank=0, gpus={"0": {"capacity": 8192 * MIB}})
        self.activations, self.extra = self.line(ACTIVATIONS), self.line(EXTRA)
        self.allocate(self.line(WEIGHTS, region="weights"), 10 * MIB, 100)

    def step(self, block_bytes=10 * MIB):
        self.free(self.allocate(self.activations, block_bytes, 50))

    def leak(self, steps, size):
        for _ in range(steps):
            self.step()
            self.allocate(self.extra, size)


@pytest.fixture
def report(tmp_path, capsys):
    def printed(job):
        assert main(["report", str(job.write(tmp_path / "a.rmmtrace"))]) == 0
        return re.sub(" +", " ", capsys.readouterr().out)

    return printed


def rulings(job, tmp_path, **options):
    [usage] = replay(job.write(tmp_path / "a"), **options).usages
    return [(verdict.kind, verdict.holders.sites[0].line) for verdict in usage.verdicts]


def test_a_leak_has_a_line_a_rate_and_a_deadline(report):
    job = Training()
    job.leak(200, 10 * MIB)

    pattern = r"leak: .* by (\S+) MiB a second, 100% of it at train.py:30 .* within (\S+) s\."
    rate, seconds = map(float, re.search(pattern + "\n", report(job)).groups())
    assert rate == pytest.approx(10 / 0.101, rel=0.01)
    assert seconds == pytest.approx((8192 - 3500) / rate, rel=0.01)


def test_a_spike_is_measured_from_the_usual_peak(report):
    job = Training()
    for step in range(100):
        job.step(50 * MIB if step == 70 else 10 * MIB)
    assert "took 1.95 GiB more than its usual peak of 1.46 GiB, 100% of it at train.py:20" in (
        report(job)
    )


def test_too_large_counts_the_failed_request_and_names_regions(report):
    job = Training()
    job.add(OUT_OF_MEMORY, 9240 * MIB, origin=job.extra)
    out = report(job)
    assert "too large: rank 0, GPU 0: it needed at least 10.00 GiB (of 8.00 GiB), 90% of" in out
    assert "\n 1000.00 MiB in region weights\n" in out


def test_a_small_leak_does_not_hide_the_spike_that_ended_the_job(tmp_path):
    job = Training()
    job.leak(100, MIB)
    job.add(OUT_OF_MEMORY, 9000 * MIB, origin=job.activations)
    assert rulings(job, tmp_path) == [("spike", ACTIVATIONS), ("leak", EXTRA)]


@pytest.mark.parametrize("tries", [1, 3])
def test_a_search_for_the_largest_batch_does_not_hide_a_later_leak(tmp_path, tries):
    job = Training()
    for _ in range(tries):
        too_many = job.allocate(job.activations, 500 * MIB, 14)
        job.add(OUT_OF_MEMORY, 500 * MIB, origin=job.activations)
        job.free(too_many)
    job.leak(100, 10 * MIB)
    assert rulings(job, tmp_path) == [("spike", ACTIVATIONS), ("leak", EXTRA)]


@pytest.mark.parametrize(("leaking", "level"), [(300, 30), (300, 200), (0, 300), (3, 300)])
def test_growth_that_ends_before_the_job_is_mentioned(report, leaking, level):
    job = Training()
    job.leak(leaking, 10 * MIB)
    for _ in range(level):
        job.step()
    out = report(job)
    assert "fits: " in out
    assert ("a leak in a phase that ended" in out) == (leaking == 300)
    assert ("no lasting growth" in out) == (leaking != 300)


def test_a_leak_of_few_samples_says_so(report):
    job = Training()
    job.weight = 20
    job.leak(100, MIB // 8)
    assert "confirm the lines with `--stacks all`" in report(job)


def test_without_stacks_a_steady_rise_is_not_called_healthy(report):
    job = Script(sample_ms=50)
    job.weight = 0
    for sample in range(1, 100):
        job.add(ALLOCATE, sample * 100 * MIB, address=1)
    out = report(job)
    assert "may be a leak" in out and "no lasting growth" not in out


def test_the_first_step_of_a_hand_written_optimizer_is_no_leak(tmp_path):
    job = Training()
    wrapper = ("site-packages/torch/optim/optimizer.py", 485, "wrapper")
    state, update = (job.line(("adamw.py", line, "step"), wrapper, 50) for line in (7, 8))
    for _ in range(100):
        job.allocate(state, 10 * MIB, 2)
        job.free(job.allocate(update, 10 * MIB, 3))
    assert rulings(job, tmp_path) == [("unknown", 7)]


def test_a_compiled_forward_pass_with_a_line_for_each_block_is_no_leak(tmp_path):
    job = Training()
    for _ in range(400):  # the compiler tries its kernels
        job.free(job.allocate(job.extra, MIB))
    model = ("model.py", 5, "forward")
    for line in range(100):
        layer = job.line(("/tmp/torchinductor_a/graph.py", line, "call"), model, 50)
        job.allocate(layer, 20 * MIB)
        job.free(job.allocate(layer, 10 * MIB))
    assert [ruling for ruling, _ in rulings(job, tmp_path)] == ["unknown"]


def test_paused_memory_does_not_fill_the_card(report):
    job = Training()
    job.allocate(job.line(40, region="kv_cache"), 7168 * MIB)
    job.add(HELD, 4096 * MIB)
    for _ in range(20):
        job.step()
    assert "8.46 GiB (4.46 GiB of it paused or on the host)" in report(job)


@pytest.mark.parametrize("seed", range(24))
def test_random_jobs_leak_only_if_they_keep_blocks(tmp_path, seed):
    rng = random.Random(seed)
    steps, period, leaks = rng.randint(40, 400), rng.choice([1, 1, 4]), seed % 2
    job, batch = Training(), []
    for step in range(steps):
        length = rng.randint(6, 10) * MIB
        job.free(batch)
        batch = job.allocate(job.activations, 4 * length)  # outlives its step
        job.step(length)
        if seed % 4 < 2:
            job.add(STEP, 0)
        if leaks and step % period == 0:
            job.allocate(job.extra, 20 * MIB)
    found = rulings(job, tmp_path, batch_size=rng.choice([1000, 1 << 20]))
    assert found == [("leak", EXTRA) if leaks else ("fits", WEIGHTS)]
