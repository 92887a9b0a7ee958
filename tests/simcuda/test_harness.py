"""The harness reports what goes wrong in a test's own process, and in that process's children."""

import json
import shutil
from xml.etree import ElementTree

import pytest

from support import ROOT, no_driver, run_python

CASES = """
import ctypes, os, subprocess, sys, time
import pytest

SWALLOW = "import ctypes; c = ctypes.CDLL('libcuda.so.1'); c.cuInit(0); c.cuCtxSynchronize()"

@pytest.fixture(scope="module")
def maker():
    return os.getpid()

@pytest.mark.simulated(devices=3)
def test_settings(maker):
    count = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cudaGetDeviceCount(ctypes.byref(count))
    assert (count.value, maker) == (3, os.getppid())

def test_assertion():
    assert 1 + 1 == 3

def test_crash():
    os.abort()

def test_early_exit():
    os._exit(0)

@pytest.mark.timeout(0.3)
def test_hang():
    time.sleep(60)

def test_violation_in_a_subprocess():
    subprocess.run([sys.executable, "-c", SWALLOW], check=True)

@pytest.mark.simulated(lasy=True)
def test_misspelt_setting():
    pass

@pytest.mark.real_gpu
def test_real():
    assert False
"""


@pytest.mark.simulated
def test_each_way_to_fail_is_reported(tmp_path):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_cases.py").write_text(CASES)
    command = ["-m", "pytest", "-c", ROOT / "pytest.ini", "--junitxml", "out.xml", "test_cases.py"]
    command += ["--rootdir", ".", "--confcutdir", "."]
    result = run_python(*command, cwd=tmp_path, env=no_driver(), check=False)
    assert result.returncode == 1, result.stdout + result.stderr
    reported = {
        case.get("name"): " ".join(f"{entry.tag} {entry.get('message')}" for entry in case)
        for case in ElementTree.parse(tmp_path / "out.xml").iter("testcase")
    }
    assert reported.pop("test_settings") == ""
    expected = {
        "test_assertion": "failure assert (1 + 1) == 3",
        "test_crash": "killed by SIGABRT",
        "test_early_exit": "before the test ended",
        "test_hang": "did not finish in 0.3 seconds",
        "test_violation_in_a_subprocess": "cuCtxSynchronize: no context is current",
        "test_misspelt_setting": "unknown simulator setting 'lasy'",
        "test_real": "skipped needs 1 real GPU",
    }
    assert reported.keys() == expected.keys()
    for name, words in expected.items():
        assert words in reported[name]


LACKING = """
import subprocess, sys

def test_library():
    assert False, subprocess.getoutput(f"{sys.executable} -c 'import absent_library'")

def test_program():
    assert False, subprocess.getoutput("absent-program")

def test_present_library():
    raise ModuleNotFoundError("No module named 'json'")
"""


def test_ci_gpu_lists_what_lacks_a_library_or_a_program_as_not_run(tmp_path):
    (tmp_path / "test_cases.py").write_text(LACKING)
    (tmp_path / "test_import.py").write_text("import absent_library")
    environment = {"PYTHONPATH": ROOT / "ci", "GPU_TEST_OUTCOMES": tmp_path / "tests.jsonl"}
    environment["PYTEST_XDIST_WORKER"] = None
    run_python("-m", "pytest", "-preal_gpus.outcomes", cwd=tmp_path, env=environment, check=False)
    cases = map(json.loads, (tmp_path / "tests.jsonl").read_text().splitlines())
    found = {case["name"]: (case["outcome"], case["detail"]) for case in cases}
    assert found.pop("test_cases.py::test_present_library")[0] == "failed"
    assert found == {
        "test_import.py": ("not run", "needs absent_library, which is not installed"),
        "test_cases.py::test_library": ("not run", "needs absent_library, which is not installed"),
        "test_cases.py::test_program": ("not run", "needs absent-program, which is not installed"),
    }
