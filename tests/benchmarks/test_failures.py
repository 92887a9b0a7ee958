"""One failing measurement costs only its own figures."""

import json

from benchmarks import command, machine
from benchmarks.measure.isolation import MeasurementError, Servers


def test_the_run_goes_on_past_a_failing_peer_and_a_failing_model(monkeypatch, tmp_path, capsys):
    def record(suite, workload):
        if "fixed" in workload.name:
            raise MeasurementError("no such model")
        targets = dict.fromkeys(
            ["repeats", "held_out", "is_model", "is_artificial", "empties_cache"], False
        )
        live = {"peak_live_bytes": 100, "live_by_step": [100], "only_blocks": True}
        suite.results["workloads"][workload.name] = targets | live

    def call(servers, allocator, name, *arguments):
        if name == "measure.describing.describe":
            versions = dict.fromkeys(["torch", "rmm", "transformers", "cores", "processor"], 1)
            return versions | {"simulated": True}
        if allocator.name == "expandable":
            raise MeasurementError("it crashed")
        costs = dict.fromkeys(["driver_seconds", "worst_step_seconds", "late_calls", "mappings"], 1)
        return costs | {"peak_held_bytes": 150, "held_by_step": [150]}

    monkeypatch.setattr(command.Suite, "_record", record)
    monkeypatch.setattr(command.Suite, "_path", lambda *_: tmp_path / "sequence.npy")
    monkeypatch.setattr(Servers, "call", call)
    monkeypatch.setattr(machine, "simulated", lambda: True)
    path = tmp_path / "results.json"
    options = ["--quick", "--only", "fixed", "small", "--parts", "memory"]
    assert command.main([*options, "--json", str(path), "--plots", str(tmp_path)]) == 2

    results = json.loads(path.read_text())
    assert list(results["workloads"]["small-tiny"]["memory"]) == ["default", "RMM pool", "rmm_ext"]
    assert sorted(results["failures"].values()) == ["it crashed", "no such model"]
    printed = capsys.readouterr().out
    assert "1.500" in printed
    assert "small-tiny: memory, expandable" in printed.partition("Failed")[2]
