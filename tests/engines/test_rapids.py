"""The real Polars, Dask-CUDA and cudf.pandas. cuDF's kernels do not run on the simulator, so a
DeviceBuffer stands for a column."""

import os
import sys
from pathlib import Path

import pytest

from support import run_python
from support.installs import pip

pytestmark = [pytest.mark.slow, pytest.mark.simulated(devices=2, gib=8), pytest.mark.timeout(1500)]

HERE = Path(__file__).parent
RUN = ("-m", "rmm_ext", "run")
# Without their requirements, which would bring a second RMM and CUDA runtime.
RELEASES = [
    *(f"{name}-cu13==26.10.*" for name in ("cudf", "libcudf", "pylibcudf", "cudf-polars")),
    *(f"{name}-cu13==26.10.*" for name in ("cudf-streaming", "libcudf-streaming")),
    *(f"{name}-cu13==26.10.*" for name in ("kvikio", "libkvikio", "rapidsmpf", "librapidsmpf")),
    *("libucx-cu13==1.21.0", "libucxx-cu13==0.52.0", "ucxx-cu13==0.52.0"),
    *("nvidia-libnvcomp-cu13==5.3.0.16", "numba-cuda-mlir==0.6.1", "nvtx==0.2.17"),
    *("polars==1.44.2", "polars-runtime-32==1.44.2", "pandas==3.0.6", "lazy-importer==0.1.0"),
    *("dask-cuda==26.10.*", "dask==2026.7.1", "distributed==2026.7.1"),
    *("cachetools", "importlib-metadata", "locket", "partd", "tblib", "toolz", "zict", "zipp"),
]


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rapids")
    pip(sys.executable, "install", "--no-deps", "--no-compile", "--target", folder, *RELEASES)
    return folder


@pytest.fixture
def python(packages, tmp_path):
    def run(*arguments, **variables):
        path = f"{os.environ['PYTHONPATH']}:{packages}:{HERE / 'loopback'}"
        result = run_python(*arguments, env=variables | {"PYTHONPATH": path}, cwd=tmp_path)
        assert "not on loopback" not in result.stderr
        return result.stderr

    return run


@pytest.mark.parametrize(("launcher", "way"), [(RUN, "run"), ((), "setup")])
def test_polars_draws_on_the_pool_unless_it_is_given_a_resource(python, launcher, way):
    told = python(*launcher, HERE / "scripts/with_polars.py", way)
    assert told.count("replaces the pool") == 1


@pytest.mark.parametrize(
    ("launcher", "order"), [(RUN, "run"), ((), "setup first"), ((), "setup last")]
)
def test_cudf_pandas_keeps_its_managed_memory_and_torch_the_pool(python, launcher, order):
    assert "rmm_ext" not in python(*launcher, HERE / "scripts/with_cudf_pandas.py", order)


@pytest.mark.parametrize(
    ("launcher", "scenario"),
    [((*RUN, "--maximum-pool-size=2GiB"), "cluster"), (RUN, "command"), ((), "setup")],
)
def test_each_worker_of_dask_cuda_has_the_pool_on_its_own_gpu(python, launcher, scenario):
    assert "replaces the pool" not in python(*launcher, HERE / "scripts/with_dask.py", scenario)


def test_a_worker_that_is_told_to_use_managed_memory_says_so_and_torch_has_statistics(python):
    assert python(*RUN, HERE / "scripts/with_dask.py", "managed").count("replaces the pool") == 2
