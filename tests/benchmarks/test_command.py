"""`python -m benchmarks`, and the measurements under it, on the smallest workload."""

import dataclasses
import json

import numpy as np
import pytest

from benchmarks import allocators, command, regret, rules
from benchmarks.measure.isolation import MeasurementError, Servers
from benchmarks.workloads.programs import Program
from benchmarks.workloads.sequence import EVENT, Action, Sequence
from support import ROOT, no_driver, run_python

MIB = 1 << 20


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.timeout(900)
def test_without_a_gpu_it_says_so_and_measures_on_simulated_ones(tmp_path):
    options = ["--quick", "--only", " Small", "--parts", "memory", "tight", "caps", "steps"]
    options += ["--json", tmp_path / "results.json", "--plots", tmp_path]
    run = run_python("-m", "benchmarks", *options, env=no_driver(), cwd=ROOT, timeout=800)
    assert "Running on simulated GPUs" in run.stderr
    assert "Measured on simulated GPUs" in run.stdout
    assert (tmp_path / "memory.png").exists()

    results = json.loads((tmp_path / "results.json").read_text())
    small = results["workloads"]["small-tiny"]
    assert 10e6 < small["peak_live_bytes"] < 100e6
    assert list(small["memory"]) == ["default", "expandable", "RMM pool", "rmm_ext"]
    for name, memory in small["memory"].items():
        assert small["peak_live_bytes"] <= max(memory["held_by_step"]) <= memory["peak_held_bytes"]
        assert small["peak_live_bytes"] <= small["caps"][name]["cap_bytes"]
        assert small["step_seconds"][name] > 0
        assert memory["worst_step_seconds"] < memory["driver_seconds"] < 1
    assert list(small["tight"]) == ["default", "expandable", "rmm_ext"]
    assert "Over many workloads" in run.stdout
    assert results["page_move"]["busy"]["page_moves"] > 0


@pytest.mark.simulated
@pytest.mark.timeout(900)
def test_measurements_of_a_sequence_whose_answers_are_known(tmp_path):
    """Each step has one block, 20 MiB larger than the last, which PyTorch's cache cannot reuse."""
    rows = []
    for step in range(8):
        block = (0, step, (step + 1) * 20 * MIB)
        rows += [(Action.ALLOCATE, *block), (Action.FREE, *block), (Action.END_STEP, 0, 0, 0)]
    path = tmp_path / "growing.npy"
    Sequence(np.array(rows, dtype=EVENT)).save(path)

    with Servers() as servers:
        default = servers.call(allocators.DEFAULT, "measure.memory.measure", path)
        assert default["peak_held_bytes"] == sum(range(20, 161, 20)) * MIB
        assert 0 < default["worst_step_seconds"] < default["driver_seconds"] / 4

        pressed = servers.call(allocators.DEFAULT, "measure.memory.under_cap", path, 160 * MIB)
        assert pressed["host_waits"] >= 7  # it frees each segment but the last
        for allocator in (allocators.DEFAULT, allocators.RMM_POOL, allocators.OURS):
            assert servers.call(allocator, "measure.memory.under_cap", path, 160 * MIB)["calls"] > 0
            with pytest.raises(MemoryError):
                servers.call(allocator, "measure.memory.under_cap", path, 158 * MIB)

        step = servers.call(
            allocators.DEFAULT, "measure.modelled.measure", path, "blocking", 160 * MIB
        )
        # A cudaMalloc that is refused, a cudaFree, which waits, and the cudaMalloc again.
        assert (step["calls"], step["host_waits"], step["stream_waits"]) == (3, 1, 0)

        # The regret search, on a program whose steps repeat.
        program = dataclasses.replace(
            Program.draw(0),
            size_range=(21, 24),
            blocks=12,
            change="repeating",
            survivors="",
            room=None,
        )
        outcome = regret.compare(servers, tmp_path, program)
        assert outcome[regret.CALLS].peer == 0
        live = program.sequence().live_bytes().max()
        assert live <= outcome[regret.CAP].ours <= outcome[regret.HELD].ours < 4 * live

        times, called_driver = servers.call(
            allocators.DEFAULT, "measure.host_time.replayed", path, 10
        )
        assert list(called_driver) == [True, True]
        assert (times > 0).all()
        assert servers.call(allocators.OURS, "measure.host_time.plain", 512) > 0
        assert servers.call(allocators.OURS, "measure.host_time.churn", 100) > 0
        assert servers.call(allocators.OURS, "measure.host_time.threaded", 2) > 0
        assert servers.call(allocators.OURS, "measure.host_time.registry", 2) > 0

        with pytest.raises(MeasurementError, match="FileNotFoundError"):
            servers.call(allocators.DEFAULT, "measure.memory.measure", tmp_path / "absent.npy")


def test_switching_a_rule_off_shows_what_it_is_worth():
    rows = [(Action.ALLOCATE, 0, block, 1024 * MIB) for block in range(16)]
    growth = rules.without_each_rule(Sequence(np.array(rows, dtype=EVENT)))
    assert growth["large_pages"][0] > 2
    assert growth["hand_over"] == (1, 1, 1)
    assert "% filling" in rules.report({"filling": growth}).markdown()


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--only", "bert"], "no workload's name contains 'bert'; there are fixed-gpt2"),
        (["--docs", "--quick"], "--docs needs the whole run"),
        (["--recordings", "absent"], "absent is not a folder with .csv.gz or .csv files"),
        (["--json", "absent/results.json"], "not a file in a folder that exists"),
    ],
)
def test_bad_options_are_refused_before_anything_is_measured(arguments, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        command.main(arguments)
    assert complaint in capsys.readouterr().err
