"""Importing, and what is said when the driver, a GPU or RMM is missing."""

import ctypes
import importlib
import importlib.metadata
import pickle
import sys

import pytest

import rmm_ext
from rmm_ext import _native
from rmm_ext._base import linking
from rmm_ext._native import _hooks
from support import no_driver, run_python


def test_the_hooks_are_exported_under_their_c_names():
    library = ctypes.CDLL(_hooks.__file__)
    addresses = {
        ctypes.cast(library[name], ctypes.c_void_p).value for name in ("allocate", "deallocate")
    }
    assert len(addresses - {None}) == 2


def test_without_a_gpu_importing_works_and_the_first_use_says_what_is_missing():
    code = """if True:
        import sys
        finders = list(sys.meta_path)
        import rmm_ext
        assert not {"torch", "rmm", "librmm", "numpy"} & set(sys.modules)
        assert sys.meta_path == finders
        import rmm_ext.mr, rmm_ext._native._hooks
        for use in (rmm_ext.reinitialize, rmm_ext.stats, rmm_ext.mr.VirtualPoolMemoryResource):
            try:
                use()
            except rmm_ext.CudaError as error:
                print(error)
    """
    lines = run_python("-c", code, env=no_driver()).stdout.splitlines()
    assert len(lines) == 3
    assert all("NVIDIA driver" in line or "found no GPU" in line for line in lines)


@pytest.mark.simulated
def test_hidden_gpus_are_blamed_on_the_variable(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(rmm_ext.CudaError, match="no GPU. CUDA_VISIBLE_DEVICES is ''") as raised:
        rmm_ext.reinitialize()
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.status, copy.device, str(copy)) == (100, None, str(raised.value))


@pytest.mark.parametrize(
    ("installed", "cure"),
    [
        (None, r'not installed: pip install "rmm-cu1[23]==26\.\d+\.\*"'),
        ("25.4", "--no-build-isolation"),
    ],
)
def test_a_missing_or_different_rmm_comes_with_the_pip_command(monkeypatch, installed, cure):
    assert linking.installed_rmm() == linking.built_for_rmm()
    monkeypatch.setattr(linking, "installed_rmm", lambda: installed)
    with pytest.raises(ImportError, match=cure):
        importlib.reload(_native)


@pytest.mark.parametrize(
    ("torch_cuda", "rmm_cudas", "removed"),
    [
        (13, [12], "rmm-cu12 librmm-cu12"),
        (12, [13], "rmm-cu13 librmm-cu13"),
        (13, [12, 13], "rmm-cu12 librmm-cu12 rmm-cu13 librmm-cu13"),
    ],
)
def test_mismatched_cuda_majors_come_with_the_pip_command(
    monkeypatch, torch_cuda, rmm_cudas, removed
):
    assert linking._rmm_cuda_majors() == [linking._torch_cuda_major()]
    monkeypatch.setattr(linking, "_torch_cuda_major", lambda: torch_cuda)
    monkeypatch.setattr(linking, "_rmm_cuda_majors", lambda: rmm_cudas)
    with pytest.warns(RuntimeWarning, match=f"built for CUDA {torch_cuda}") as warned:
        linking.load_librmm()
    install = f'pip install "rmm-cu{torch_cuda}=={linking.built_for_rmm()}.*"'
    assert str(warned[0].message).endswith(f"pip uninstall {removed} && {install}")


@pytest.mark.gpu
def test_a_script_for_rmm_runs_with_only_its_imports_changed():
    import torch

    import rmm_ext as rmm
    from rmm_ext.allocators.torch import rmm_torch_allocator

    rmm.reinitialize(True, False, 2**26, "1GiB", [0])
    torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
    counted = rmm.mr.StatisticsResourceAdaptor(rmm.mr.get_current_device_resource())
    rmm.mr.set_current_device_resource(counted)
    with rmm.statistics.statistics():
        kept = torch.empty(1024, device="cuda"), rmm.DeviceBuffer(size=4096)
        assert rmm.statistics.get_statistics().current_bytes == 8192
    assert rmm.is_initialized()
    assert kept[1].size == 4096
    assert rmm.__git_commit__ == sys.modules["rmm"].__git_commit__
    assert rmm.__version__ == importlib.metadata.version("rmm-ext")
