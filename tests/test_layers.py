"""The checks that ci/lint runs on the layers can fail, and for the right reasons."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from support import ROOT, run, run_python


def complaints(folder, name, text):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(text + "\n")
    result = run_python(ROOT / "ci/layers.py", folder, check=False)
    assert bool(result.returncode) == bool(result.stderr)
    return result.stderr


@pytest.mark.parametrize(
    ("name", "text", "used"),
    [
        ("_cpp/base/a.hpp", "#include <cuda.h>", "cuda.h"),
        ("_cpp/driver/a.cpp", '#include "pool/pool.hpp"', "pool/pool.hpp"),
        ("_cpp/pool/a.hpp", "#include <rmm/aligned.hpp>", "rmm/aligned.hpp"),
        ("_cpp/pool/a.hpp", '#include "device/region.hpp"', "device/region.hpp"),
        ("_cpp/pool/blocks/a.hpp", '#include "pool/pool.hpp"', "pool/pool.hpp"),
        ("_cpp/trace/a.cpp", '#include "../bindings/api.h"', "bindings/api.h"),
        ("_cpp/pools/ledger/a.cpp", "#include <Python.h>", "Python.h"),
        ("_cpp/bindings/a.hpp", "#include <c10/core/Device.h>", "c10/core/Device.h"),
        ("_adaptor/src/a.hpp", "#include <pool/pool.hpp>", "pool/pool.hpp"),
    ],
)
def test_a_use_of_a_higher_layer_is_named(tmp_path, name, text, used):
    assert complaints(tmp_path, name, text) == f"{name} uses {used}, which is not below it\n"


@pytest.mark.parametrize(
    ("name", "text"),
    [("_cpp/base/a.hpp", 'getenv("SIMCUDA_HOME")'), ("_setup/a.py", "import simcuda")],
)
def test_the_allocator_cannot_tell_that_it_is_simulated(tmp_path, name, text):
    assert f"{name} names the simulator" in complaints(tmp_path, name, text)


def test_a_new_part_must_be_given_a_layer(tmp_path):
    assert "new/a.hpp is in no layer" in complaints(tmp_path, "_cpp/new/a.hpp", "")


def test_each_python_contract_names_what_breaks_it(tmp_path):
    package = shutil.copytree(ROOT / "rmm_ext", tmp_path / "package")
    faults = [
        ("_base/sizes.py", "def late():\n    import torch", "_base.sizes -> torch"),
        ("_base/errors.py", "import rmm.mr", "_base.errors -> rmm"),
        ("_setup/stats.py", "import ray", "_setup.stats -> ray"),
        ("_native/_cuda.pyx", "from rmm_ext._setup import stats", "_cuda -> rmm_ext._setup.stats"),
        ("_base/options.py", "from rmm_ext._native._cuda import forked", "options -> rmm_ext._nat"),
        ("distributed/_comm.py", "from rmm_ext import stats", "_comm -> rmm_ext (l."),
        (
            "_trace/format/reader.py",
            "from rmm_ext._trace.analysis import replay",
            "cycle within it BROKEN",
        ),
        ("_cli/env.py", "import rmm_ext._simulator.build", "env -> rmm_ext._simulator.build"),
        ("_new.py", "", "- rmm_ext._new"),
    ]
    for name, text, _ in faults:
        with (package / name).open("a") as file:
            print(text, file=file)
    tools = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "COLUMNS": 200}
    result = run([ROOT / "ci/python-layers", package], env=tools, check=False)
    assert result.returncode == 1
    assert [complaint for *_, complaint in faults if complaint not in result.stdout] == []
