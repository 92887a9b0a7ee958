"""The environment variables that put a process on the simulated GPUs, and take it off them."""

import os
from collections.abc import Mapping
from pathlib import Path

PYTHON_FOLDER = str(Path(__file__).resolve().parent / "site")

# The simulator reads SIMCUDA_<NAME> at its first use in a process. docs/simulator.md lists them.
SETTINGS = (
    "devices",
    "gib",
    "mib",
    "capability",
    "multiprocessors",
    "copies",
    "lazy",
    "peer_access",
    "virtual_memory",
    "refuse_rdma",
    "exportable",
    "fabric",
    "numa_nodes",
    "refusing_nodes",
    "host_pages",
    "host_mib",
    "mappings",
    "price_factor",
    "context_events",
    "driver_version",
    "wsl",
    "integrated",
    "fail",
    "compute",
    "races",
    "clock",
)


def active(environment: Mapping[str, str] = os.environ) -> bool:
    """Whether processes started with this environment run on the simulated GPUs."""
    return "SIMCUDA_HOME" in environment


def is_on(setting: str, environment: Mapping[str, str] = os.environ) -> bool:
    """Whether `compute`, `races` or `clock` is on. Races are checked wherever values are."""
    value = environment.get(f"SIMCUDA_{setting.upper()}")
    if value is None:
        return setting == "races" and is_on("compute", environment)
    return value.strip() not in ("", "0")


def variables(**settings: object) -> dict[str, str]:
    """Settings as environment variables: `lazy=True` gives `{"SIMCUDA_LAZY": "1"}`."""
    if unknown := sorted(settings.keys() - set(SETTINGS)):
        raise ValueError(f"unknown simulator setting {unknown[0]!r}; use {', '.join(SETTINGS)}")
    return {
        f"SIMCUDA_{name.upper()}": str(int(value) if isinstance(value, bool) else value)
        for name, value in settings.items()
    }


def _entries(folder: object) -> dict[str, str]:
    return {
        "LD_PRELOAD": f"{folder}/libcuda.so.1",
        "LD_LIBRARY_PATH": str(folder),
        "PYTHONPATH": PYTHON_FOLDER,
    }


def without_simulator(environment: Mapping[str, str] = os.environ) -> dict[str, str]:
    """A copy of the environment in which processes see the machine's own driver, or none."""
    result = dict(environment)
    for name, entry in _entries(result.pop("SIMCUDA_HOME", None)).items():
        rest = [part for part in result.pop(name, "").split(":") if part and part != entry]
        if rest:
            result[name] = ":".join(rest)
    return result


def with_simulator(
    environment: Mapping[str, str] = os.environ, cache: Path | None = None, **settings: object
) -> dict[str, str]:
    """A copy of the environment in which processes see the simulated GPUs."""
    from .build import library_folder  # its imports are not worth every process's time

    folder = library_folder(cache)
    result = without_simulator(environment)
    for name, entry in _entries(folder).items():
        result[name] = f"{entry}:{result[name]}" if name in result else entry
    return result | {"SIMCUDA_HOME": str(folder)} | variables(**settings)
