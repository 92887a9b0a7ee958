"""The pool and the ledger against model GPUs. docs/testing.md says what the model checks."""

import functools
import json

import pytest

from pool_model.program import build
from support import run

pytestmark = [pytest.mark.simulated, pytest.mark.timeout(600)]  # the first of a flavour compiles


def model(flavour, *, check=True, **options):
    arguments = [word for name, value in options.items() for word in (f"--{name}", value)]
    # The address sanitizer must be the first library loaded, and the model needs no simulator.
    return run([build(flavour), *arguments], env={"LD_PRELOAD": None}, check=check)


def tally(flavour, **options):
    return json.loads(model(flavour, **options).stdout)


mutated = functools.partial(model, "plain", check=False, seeds=400)


@pytest.mark.parametrize(
    ("flavour", "threads", "seeds"),
    [
        ("plain", 1, 80),
        ("plain", 4, 30),
        pytest.param("plain", 1, 400, marks=pytest.mark.slow),
        pytest.param("address", 1, 8, marks=pytest.mark.slow),
        pytest.param("address", 3, 4, marks=pytest.mark.slow),
        pytest.param("thread", 4, 10, marks=pytest.mark.slow),
    ],
)
def test_random_programs_break_no_rule(flavour, threads, seeds):
    done = tally(flavour, threads=threads, seeds=seeds)
    for exercised in ("refusals", "page_moves", "captures", "recorded_streams", "trims"):
        assert done[exercised] > 0, exercised
    assert done["streams_of_peers"] > 0
    assert done["events"] > 0 or seeds < 10
    assert done["driver"]["cuStreamWaitEvent"]["calls"] > 0
    assert done["justified_refusals"] > 0 or threads > 1
    assert done["page_returns"] > 0 or threads > 1, "no stitch sent its pages home"


@pytest.mark.parametrize(
    ("flavour", "threads", "seeds"),
    [
        ("plain", 1, 60),
        ("plain", 4, 20),
        pytest.param("plain", 1, 400, marks=pytest.mark.slow),
        pytest.param("address", 1, 8, marks=pytest.mark.slow),
        pytest.param("thread", 4, 10, marks=pytest.mark.slow),
    ],
)
def test_nor_do_those_that_pause_resume_and_overflow(flavour, threads, seeds):
    done = tally(flavour, threads=threads, seeds=seeds, regions=1)
    for exercised in ("pauses", "resumes", "refused_pauses", "frees_while_paused"):
        assert done[exercised] > 0, exercised
    assert done["blocks_on_host"] > 0 or seeds < 20
    assert done["refused_resumes"] > 0 or seeds < 60


@pytest.mark.parametrize(
    ("flavour", "options"),
    [
        ("plain", {"seeds": 60}),
        ("plain", {"seeds": 20, "threads": 4}),
        ("plain", {"seeds": 12, "faults": 1}),
        pytest.param("plain", {"seeds": 400}, marks=pytest.mark.slow),
        pytest.param("address", {"seeds": 12}, marks=pytest.mark.slow),
        pytest.param("thread", {"seeds": 10, "threads": 4}, marks=pytest.mark.slow),
    ],
)
def test_nor_do_mem_pools_settings_and_replaced_pools_among_regions(flavour, options):
    done = tally(flavour, regions=1, crossings=1, **options)
    for exercised in ("pauses", "blocks_in_mem_pools", "changed_settings", "blocks_for_transports"):
        assert done[exercised] > 0, exercised
    assert done["replacements"] > 0 or "threads" in options or options["seeds"] < 60


@pytest.mark.parametrize(
    ("bug", "complaint"),
    [
        ("paused-mem-pool-serves", "a block is not mapped|a paused region gave out memory"),
        ("overflow-sticks", "on the host although nothing failed"),
        ("paused-counted-twice", "PyTorch's bytes are miscounted"),
    ],
)
def test_the_model_catches_a_bug_where_two_features_meet(bug, complaint):
    result = mutated(regions=1, crossings=1, planted=bug)
    assert result.returncode == 1
    assert any(words in result.stderr for words in complaint.split("|")), result.stderr


def test_a_failure_of_any_call_in_a_pause_a_resume_or_overflow_loses_nothing():
    done = tally("plain", faults=1, seeds=12, regions=1)
    assert min(done["pauses"], done["resumes"], done["blocks_on_host"]) > 20
    calls = done["driver"]
    assert {"cuMemFreeHost", "cuMemcpyDtoHAsync_v2", "cuMemcpyHtoDAsync_v2"} <= calls.keys()
    assert [name for name, count in calls.items() if not count["failures"]] == []


def test_a_failure_of_any_driver_call_or_host_allocation_loses_nothing():
    done = tally("plain", faults=1, seeds=50)
    assert done["host_faults"] > 1000
    calls = done["driver"]
    assert {"cuMemCreate", "cuMemUnmap", "cuMemRelease", "cuStreamWaitEvent"} <= calls.keys()
    assert [name for name, count in calls.items() if not count["failures"]] == []


@pytest.mark.slow
@pytest.mark.parametrize(("flavour", "threads"), [("address", 1), ("thread", 3)])
def test_failures_under_the_sanitizers(flavour, threads):
    calls = tally(flavour, faults=1, threads=threads, seeds=5, first=1000)["driver"]
    assert calls["cuMemMap"]["failures"] > 0


@pytest.mark.parametrize(
    ("mutation", "complaint"),
    [
        ("no-stream-wait", "another stream reused memory before the work queued at its free"),
        ("unmap-at-move", "unmapped under queued work"),
        ("no-wait-before-unmap", "unmapped under queued work"),
        ("fence-one-stream", "another stream reused memory|reused before a recorded stream's work"),
        ("handles-as-stream-ids", "another stream reused memory"),
        ("no-release", "differ from the driver's|trim misreported"),
    ],
)
def test_the_model_catches_a_planted_bug(mutation, complaint):
    result = mutated(mutation=mutation)
    assert result.returncode == 1
    assert any(words in result.stderr for words in complaint.split("|")), result.stderr


@pytest.mark.parametrize(
    ("bug", "complaint"),
    [
        ("tail-to-any-stream", "another stream reused memory before the work queued at its free"),
        ("home-with-no-fence", "another stream reused memory before the work queued at its free"),
        ("stitch-with-no-fence", "unmapped under queued work"),
        ("parked-stitch-to-any-stream", "another stream reused memory before the work queued"),
        ("uncovered-stream", "another stream reused memory before the work queued at its free"),
        ("fence-in-a-capture", "ruined a capture"),
        ("ignore-recorded-streams", "reused before a recorded stream's work"),
    ],
)
def test_the_model_catches_a_bug_in_the_core(bug, complaint):
    result = mutated(planted=bug)
    assert result.returncode == 1
    assert complaint in result.stderr


@pytest.mark.parametrize(
    ("bug", "complaint"),
    [
        ({"mutation": "no-restore"}, "lost its contents in a pause"),
        ({"mutation": "save-too-little"}, "contents that were not saved from it"),
        ({"mutation": "keep-the-copy"}, "stayed on the host"),
        ({"planted": "overflow-without-bound"}, "more of the host than it may"),
        ({"planted": "overflow-beside-idle-pages"}, "while the GPU's lay idle|although it fits"),
    ],
)
def test_the_model_catches_a_bug_in_a_pause_or_in_overflow(bug, complaint):
    result = mutated(regions=1, **bug)
    assert result.returncode == 1
    assert any(words in result.stderr for words in complaint.split("|")), result.stderr


def test_a_stitch_takes_pages_from_both_sides_of_the_border_between_two_ranges():
    assert tally("plain", first=1766, operations=5000)["operations"] == 5000


def test_a_seed_gives_the_same_run_again():
    assert tally("plain", first=7, faults=1) == tally("plain", first=7, faults=1)
    assert tally("plain", first=7) != tally("plain", first=8)
