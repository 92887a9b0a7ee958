"""Every supported way to install. It downloads and compiles, so only ci/packaging runs it."""

import os
import shutil
import sys
from importlib import metadata
from pathlib import Path

import pytest

from support import ROOT, no_driver, run, run_python
from support.installs import Environment, snapshot

pytestmark = [pytest.mark.simulated, pytest.mark.timeout(1800)]

OLDEST_RMM, NEWEST_RMM = "26.8", "26.10"

# cuDF's kernels do not run on the simulator, but its buffers do.
BESIDE_CUDF = """
import cudf, rmm_ext, simcuda
from cudf.core.buffer import as_buffer

rmm_ext.reinitialize(devices=0)
buffer = as_buffer(memoryview(b"x" * 4096))
assert bytes(buffer.memoryview()) == b"x" * 4096 and simcuda.mappings() == 1
assert rmm_ext.stats().live_bytes == 4096
del buffer
assert rmm_ext.stats().live_bytes == 0
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return snapshot(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def wheel(source, tmp_path_factory):
    """`build` makes an sdist and then the wheel from it, so this tests both."""
    folder = tmp_path_factory.mktemp("dist")
    run_python("-m", "build", "--outdir", folder, source, cwd=folder, env=no_driver(), timeout=1500)
    assert len(list(folder.glob("*.tar.gz"))) == 1
    (built,) = folder.glob("*.whl")
    return built


def interpreter(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    found = [*pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}")]
    assert found[0], f"Python {version} is neither on PATH nor installed with pyenv"
    return found[0]


@pytest.mark.parametrize("extra", ["cu12", "cu13"])
@pytest.mark.parametrize("version", ["3.11", "3.12", "3.13", "3.14"])
def test_one_wheel_serves_each_python_and_cuda(wheel, version, extra, tmp_path):
    environment = Environment(tmp_path, interpreter(version))
    environment.pip("install", f"{wheel}[{extra}]")
    assert list(environment.site.glob(f"rmm_{extra}-*"))
    package, rmm, _ = environment.use()
    assert package.is_relative_to(environment.site)
    assert rmm.is_relative_to(environment.site)
    run([environment.python, ROOT / "tests/stacks/walking.py"], cwd=tmp_path)


def test_the_wheel_beside_cudf_replaces_nothing_and_serves_it(wheel, tmp_path):
    environment = Environment(tmp_path)
    toolkit = f"cuda-toolkit=={metadata.version('cuda-toolkit')}"  # as PyTorch would pin it
    environment.pip("install", "--no-compile", f"cudf-cu13=={NEWEST_RMM}.*", toolkit)
    before = set(environment.pip("freeze").splitlines())
    environment.pip("install", f"{wheel}[cu13]")
    assert before < set(environment.pip("freeze").splitlines())
    run([environment.python, "-c", BESIDE_CUDF], cwd=tmp_path)
    run([environment.python, "-c", "import rmm_ext.mr, cudf"], cwd=tmp_path)  # the other order

    environment.borrow_packages()
    spills = ROOT / "tests/packaging/cudf_spills.py"
    small_card = {"CUDF_SPILL": "on", "SIMCUDA_MIB": 64}
    for arguments in (
        [spills],
        ["-m", "rmm_ext", "run", "--overflow=64MiB", spills, "--under-run"],
    ):
        run([environment.python, *arguments], cwd=tmp_path, env=small_card)


def test_a_git_url(source, tmp_path):
    environment = Environment(tmp_path)
    # With a host, since the pip that comes with Python 3.11 refuses file:/// after a name.
    url = source.as_uri().replace("file://", "git+file://localhost")
    environment.pip("install", f"rmm-ext[cu13] @ {url}")
    environment.borrow_packages()
    package, rmm, _ = environment.use(torch=True)
    assert package.is_relative_to(environment.site)
    assert rmm.is_relative_to(environment.site)
    environment.fit()


def test_fit_from_the_wheel(wheel, tmp_path):
    environment = Environment(tmp_path)
    environment.pip("install", "--no-index", "--no-deps", wheel)
    environment.borrow_packages()
    environment.fit()


def test_an_editable_install(source, tmp_path):
    environment = Environment(tmp_path)
    environment.pip("install", "--editable", f"{source}[cu13]")
    environment.borrow_packages()
    package, _, _ = environment.use(torch=True)
    assert package.is_relative_to(source)


def test_a_build_against_the_installed_rmm_replaces_nothing(source, tmp_path):
    environment = Environment(tmp_path)
    tools = run([sys.executable, ROOT / "ci/requirements.py", "build"]).stdout.splitlines()
    environment.pip("install", f"rmm-cu13=={OLDEST_RMM}.*", "nvidia-cuda-runtime", *tools)
    before = set(environment.pip("freeze").splitlines())
    environment.pip("install", "--no-build-isolation", "--no-deps", source)
    changed = set(environment.pip("freeze").splitlines()) ^ before
    assert [line.split()[0].replace("_", "-") for line in changed] == ["rmm-ext"]
    environment.borrow_packages()
    _, _, release = environment.use(torch=True)
    assert ".".join(str(int(part)) for part in release.split(".")[:2]) == OLDEST_RMM
