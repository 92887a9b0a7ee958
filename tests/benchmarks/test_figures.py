"""The arithmetic and the verdicts of the benchmarks, on figures made up for the purpose."""

import re

import numpy as np
import pytest

from benchmarks import suite
from benchmarks.machine import PAGE, ROOT
from benchmarks.measure import caps
from benchmarks.report import page, plots, summary, tables
from benchmarks.workloads import catalogue
from benchmarks.workloads.sequence import EVENT, Action, Sequence

LIVE = 1000 << 20


def results(*, held=1.01, ms=40, tight_ms=40, late_calls=0, cap=1.01, mean=99, step=None, **others):
    """Ours is as given. Expandable segments hold 1.05, take 100 ms and need a card of 1.01."""

    def job(ratio, ms, late=0):
        return {
            "peak_held_bytes": ratio * LIVE,
            "held_by_step": [LIVE, ratio * LIVE],
            "driver_seconds": ms / 1000,
            "worst_step_seconds": ms / 2000,
            "late_calls": late,
            "mappings": 70,
        }

    def capped(ratio):
        return ratio and {"cap_bytes": ratio * LIVE, "calls": 7, "host_waits": 3}

    def times(mean, p99):
        return {"mean": mean, "p99": p99, "mean_without_driver": mean}

    host = {"default": times(100, 200), "rmm_ext": times(mean, 199)}
    idle = {"step_seconds": 1, "calls": 0, "host_waits": 0, "stream_waits": 0, "peak_held_bytes": 0}
    steps = {"default": idle, "expandable": idle, "rmm_ext": idle}
    pair = {"default": 100, "rmm_ext": 50}
    entry = {
        "repeats": True,
        "held_out": False,
        "is_model": True,
        "is_artificial": False,
        "empties_cache": False,
        "peak_live_bytes": LIVE,
        "early_live_bytes": LIVE,
        "live_by_step": [LIVE, LIVE],
        "memory": {
            "default": job(2, 20),
            "expandable": job(1.05, 100, 9),
            "RMM pool": job(1, 1),
            "rmm_ext": job(held, ms, late_calls),
        },
        "tight": {"default": None, "expandable": job(1.05, 100), "rmm_ext": job(1, tight_ms)},
        "caps": {"default": None, "expandable": capped(1.01), "rmm_ext": capped(cap)},
        "host": host,
        "modelled-overlapping": steps,
        "modelled-blocking": steps | {"rmm_ext": idle | (step or {})},
    }
    versions = dict.fromkeys(("gpu", "torch", "rmm", "transformers", "cores", "processor"), "1")
    return {
        "machine": versions | {"simulated": True},
        "workloads": {"changing-gpt2": entry | others},
        "plain": {"512": pair},
        "many_blocks": {"workload": "changing-gpt2", "replayed": [host] * 2, "churn": [pair] * 2},
        "threads": {"1": pair | {"registry": 10}},
    }


def missed(figures):
    return {target for table in tables.tables(figures) for target, _ in table.missed()}


@pytest.mark.parametrize(
    ("ours", "expected"),
    [
        ({}, set()),
        ({"held": 1.0201}, {"overall"}),
        ({"held": 1.056}, {"bounded", "overall"}),
        ({"step": {"peak_held_bytes": 3 * LIVE}}, {"bounded", "overall"}),
        ({"ms": 51}, {"overall"}),
        ({"ms": 149, "is_model": False}, set()),
        ({"ms": 151, "is_model": False}, {"cheap"}),
        ({"tight_ms": 151, "is_model": False}, {"cheap when tight"}),
        ({"ms": 299, "is_model": False, "is_artificial": True}, set()),
        ({"ms": 301, "is_model": False, "is_artificial": True}, {"cheap"}),
        ({"ms": 29, "late_calls": 9, "empties_cache": True}, set()),
        ({"ms": 31, "empties_cache": True}, {"cheap"}),
        ({"late_calls": 1}, {"free"}),
        ({"late_calls": 1, "repeats": False}, set()),
        ({"step": {"calls": 0.3}}, {"free"}),
        ({"step": {"host_waits": 1}}, {"free"}),
        ({"step": {"stream_waits": 1}}, {"free"}),
        ({"cap": 1.015}, set()),
        ({"cap": 1.016}, {"fits"}),
        ({"cap": None}, {"fits"}),
        ({"mean": 100}, {"host"}),
    ],
)
def test_a_figure_past_its_target_is_a_miss(ours, expected):
    assert missed(results(**ours)) == expected


def test_dearer_prices_leave_less_to_spare():
    entry = results(ms=110)["workloads"]["changing-gpt2"]
    cheap = [summary.is_cheap(entry, "memory", factor) for factor in summary.PRICE_FACTORS]
    assert cheap == [True, True, False]


def test_step_time_is_judged_only_on_a_real_gpu():
    figures = results(step_seconds={"default": 0.2, "expandable": 0.1, "rmm_ext": 0.11})
    assert missed(figures) == set()
    figures["machine"]["simulated"] = False
    assert missed(figures) == {"steps"}
    assert "simulated" not in tables.provenance(figures)


def test_every_slot_of_the_pages_is_filled_and_their_prose_is_kept():
    figures = results()
    figures["workloads"]["unseen"] = results(held_out=True)["workloads"]["changing-gpt2"]
    before, texts = page.MANUAL.read_text() + page.README.read_text(), page.texts(figures)
    after = page.fill(before, texts)
    assert "| changing-gpt2 | 1.010 / 1.050 | 1.000 | 1.010 / 1.010 | 40 / 100 / 20 |" in after
    assert "unseen" in texts["held-out"]
    assert "unseen" not in texts["tuned"]
    assert "Measured on simulated GPUs" in after
    assert page.fill(page.fill(before, page.texts(results(held=2))), texts) == after
    assert after.count("\n## ") == before.count("\n## ")
    assert set(re.findall(r"<!-- (\S+) -->", before)) - set(texts) == {"end", "regret", "rules"}


def test_the_readme_shows_the_median_program_and_the_worst():
    entries = {str(h): results(held=h)["workloads"]["changing-gpt2"] for h in (1.3, 1.01, 1.02)}
    rows = [row[1:] for row in summary.headline({"workloads": entries}).rows]
    assert rows == [
        ["100.0%", "5.0%", "2.0%"],
        ["100.0%", "5.0%", "30.0%"],
        ["0", "3", "3"],
        ["20 ms", "100 ms", "40 ms"],
    ]


def test_the_page_shows_every_plot(tmp_path):
    drawn = plots.draw(results(), tmp_path)
    pages = page.MANUAL.read_text() + page.README.read_text().replace("(docs/", "(")
    assert len(drawn) == 3
    for path in drawn:
        assert path.read_bytes().startswith(b"\x89PNG")
        assert f"(benchmarks/{path.name})" in pages


def test_the_page_gives_each_kind_its_number_of_steps():
    text = (ROOT / "docs" / "benchmarks.md").read_text()
    for kind in catalogue.KINDS:
        assert f"| `{kind.name}` | {kind.steps} ({kind.first_steps}) |" in text


@pytest.mark.parametrize("spare_pages", [0, 1, 19, 20, 333, 5000])
def test_the_search_finds_the_first_cap_that_is_enough(spare_pages):
    ladder = caps.ladder(LIVE - 1)
    needed, tries = LIVE + spare_pages * PAGE, []

    def attempt(cap):
        tries.append(cap)
        return cap if cap >= needed else None

    found = next((cap for cap in ladder if cap >= needed), None)
    assert found is None or found - LIVE <= 1.05 * (needed - LIVE)
    for guess in (None, 0, *ladder, 9 * LIVE):
        tries.clear()
        assert caps.smallest(ladder, attempt, guess) == found
        assert len(tries) <= (2 if found and guess == found else 14)


def test_the_last_step_is_repeated_with_what_it_carries_over():
    def steps(count, size=lambda step: 10):
        rows = []
        for step in range(count):
            rows += [(Action.ALLOCATE, 0, step, size(step)), (Action.RECORD, 0, step, 0)]
            if step:
                rows += [(Action.FREE, 0, step - 1, size(step - 1))]
                rows += [(Action.WAIT_FOR_RECORD, 1, step - 1, 0)]
            rows += [(Action.END_STEP, 0, 0, 0)]
        return Sequence(np.array(rows, dtype=EVENT))

    for period in (1, 2):
        assert steps(3).repeated(period, 8).events.tolist() == steps(8).events.tolist()
    with pytest.raises(ValueError, match="do not repeat"):
        steps(3, size=lambda step: 10 + step).repeated(1, 8)


def test_a_sequence_knows_its_peaks_and_pairs():
    rows = [
        (Action.ALLOCATE, 0, 0, 100),
        (Action.END_STEP, 0, 0, 0),
        (Action.ALLOCATE, 2, 1, 10),
        (Action.ALLOCATE_BUFFER, 0, 2, 1000),
        (Action.FREE_BUFFER, 0, 2, 1000),
        (Action.FREE, 0, 0, 100),
        (Action.END_STEP, 0, 0, 0),
        (Action.ALLOCATE, 0, 3, 5),
        (Action.FREE, 2, 1, 10),
        (Action.END_STEP, 0, 0, 0),
    ]
    sequence = Sequence(np.array(rows, dtype=EVENT))
    assert sequence.peak_live_bytes_by_step() == [100, 1110, 15]
    assert (sequence.block_count, sequence.stream_count) == (4, 3)
    assert [list(side) for side in sequence.pairs(after_step=1)] == [[2], [8]]


def test_an_interruption_of_one_run_does_not_count_but_a_driver_call_does():
    called = np.array([False, False, True])
    runs = [(np.array(times), called) for times in ([10, 20, 900], [10, 9e6, 900], [10, 20, 900])]
    summary = suite.summarise_pairs(runs)
    assert (summary["mean"], summary["mean_without_driver"]) == (310, 15)
