"""Which wheels `ci/gpu --collect` keeps for a machine without a package index."""

import zipfile

import pytest

from support import ROOT

NEEDS = {
    "rmm_cu13": ["cuda-bindings>=13.0.1", "numpy>=2", "pytest; extra == 'test'"],
    "cuda_bindings": ["cuda-pathfinder>=1"],
    "cuda_pathfinder": [],
    "numpy": [],
    "pytest": [],
}


@pytest.mark.parametrize(
    ("freeze", "kept"),
    [
        ("", "cuda_bindings cuda_pathfinder numpy rmm_cu13"),
        ("NumPy==2.5.2\r\ncuda.bindings==13.0.3\r\n", "rmm_cu13"),
        ("numpy==1.26.4\ncuda-bindings @ file:///somewhere\n", "numpy rmm_cu13"),
        ("numpy\ncuda-bindings==12.9\n", "cuda_bindings cuda_pathfinder rmm_cu13"),
        ("numpy\ncuda-bindings==12.9\ncuda-pathfinder\n", "cuda_bindings cuda_pathfinder rmm_cu13"),
        ("rmm-cu13==26.10.0\n", ""),
    ],
)
def test_a_wheel_is_kept_if_the_machine_lacks_it_or_has_a_wrong_version(
    freeze, kept, tmp_path, monkeypatch
):
    monkeypatch.syspath_prepend(ROOT / "ci")
    from real_gpus.offline import missing_wheels

    for name, needs in NEEDS.items():
        tags = "py3-none-any" if name == "cuda_pathfinder" else "cp312-cp312-linux_x86_64"
        with zipfile.ZipFile(tmp_path / f"{name}-99-{tags}.whl", "w") as wheel:
            metadata = "".join(f"Requires-Dist: {need}\n" for need in needs)
            wheel.writestr(f"{name}-99.dist-info/METADATA", metadata)
    wheels = missing_wheels(["rmm-cu13==26.10.*"], tmp_path.glob("*.whl"), freeze, "3.12")
    assert sorted(wheel.name.split("-")[0] for wheel in wheels) == kept.split()
