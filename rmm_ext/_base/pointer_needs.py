"""What other libraries need of the memory whose pointers they are handed.

A block of ours may span many of the driver's allocations, and legacy CUDA IPC refuses them all.
Once a library that minds is in use, the pool makes new blocks in the way that the library needs.
docs/sharing.md has the same table, with the sources.
"""

import ctypes
import enum
import importlib.util
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from wrapt import register_post_import_hook

from rmm_ext._base.sizes import format_bytes


class Need(enum.IntFlag):
    """As in _cpp/pools/members/needs.hpp."""

    ONE_ALLOCATION = 1
    LEGACY_IPC = 2
    LEGACY_IPC_FOR_GRAPHS = 8


@dataclass(frozen=True)
class Row:
    library: str
    needs: Need
    modules: tuple[str, ...] = ()
    """Importing any of these makes the row apply, if `holds` then says so."""
    holds: Callable[[], bool] = lambda: True

    def applies(self) -> bool:
        is_imported = not self.modules or any(name in sys.modules for name in self.modules)
        return is_imported and self.holds()


# UCX loads this file when it is started, and not when a program merely links to it.
UCX_CUDA_MODULE = "libuct_cuda"


def _ucx_has_started() -> bool:
    return UCX_CUDA_MODULE.encode() in Path("/proc/self/maps").read_bytes()


def _mpi_takes_gpu_memory() -> bool:
    if "1" in (os.environ.get("MPICH_GPU_SUPPORT_ENABLED"), os.environ.get("MV2_USE_CUDA")):
        return True
    mpi: Any = sys.modules["mpi4py.MPI"]
    if not hasattr(mpi, "Is_initialized") or not mpi.Is_initialized() or mpi.Is_finalized():
        return False  # asking would end the process
    ask = getattr(ctypes.CDLL(mpi.__file__), "MPIX_Query_cuda_support", None)
    return ask is not None and bool(ask())


def is_installed(module: str) -> bool:
    package = module.partition(".")[0]
    return package in sys.modules or importlib.util.find_spec(package) is not None


def _transport_is_installed() -> bool:
    return is_installed("nixl") or is_installed("mooncake")


_AS_FROM_CUDA_MALLOC = Need.ONE_ALLOCATION | Need.LEGACY_IPC
_STARTED_UCX = Row("UCX", _AS_FROM_CUDA_MALLOC, holds=_ucx_has_started)

TABLE = (
    Row("NIXL", Need.ONE_ALLOCATION, ("nixl",)),
    Row("UCXX", Need.ONE_ALLOCATION, ("ucxx", "ucp")),
    Row("Mooncake", Need.ONE_ALLOCATION, ("mooncake",)),
    # These are right with one allocation too, but have no fast path between a host's GPUs for it.
    Row("UCX from PyPI", _AS_FROM_CUDA_MALLOC, ("nixl_cu12", "nixl_cu13", "libucxx")),
    Row("Mooncake's engine", _AS_FROM_CUDA_MALLOC, ("mooncake.engine",)),
    _STARTED_UCX,
    Row("CUDA-aware MPI", _AS_FROM_CUDA_MALLOC, ("mpi4py.MPI",), _mpi_takes_gpu_memory),
    Row("vLLM", Need.LEGACY_IPC_FOR_GRAPHS, ("vllm",)),
    Row("SGLang", Need.LEGACY_IPC_FOR_GRAPHS, ("sglang",)),
    # These import a transport only after they have allocated: vLLM its weights, SGLang its cache.
    Row(
        "a vLLM worker, with a transport installed",
        Need.ONE_ALLOCATION,
        ("vllm.v1.worker.gpu_worker",),
        _transport_is_installed,
    ),
    Row(
        "an SGLang worker, with a transport installed",
        _AS_FROM_CUDA_MALLOC,
        ("sglang.srt.model_executor.model_runner",),
        _transport_is_installed,
    ),
)

# With these, UCX neither shares GPU memory between processes nor registers only its first page.
# They are not UCX_TLS, which programs replace with settings of their own.
_SAFE_UCX = {"UCX_SHM_DEVICES": "memory", "UCX_CUDA_COPY_REG_WHOLE_ALLOC": "off"}


def describe(needs: Need) -> str:
    """What changes, and what that costs."""
    if Need.LEGACY_IPC in needs:
        return (
            "new blocks come from cudaMalloc, or in a region each lies in one allocation. They can "
            "fragment as under PyTorch's default allocator, and only regions can be paused"
        )
    if Need.ONE_ALLOCATION in needs:
        return (
            "each new block lies in one allocation. They can fragment as under PyTorch's default "
            "allocator"
        )
    return (
        "graphs and MemPools outside regions get their memory from cudaMalloc. It can fragment as "
        "under PyTorch's default allocator, and cannot be paused"
    )


class Watch:
    """Applies each row once it holds.

    `add_needs` hands needs to the core, and returns the bytes of live blocks that span allocations.
    """

    def __init__(self, add_needs: Callable[[int], int]) -> None:
        self._add_needs = add_needs
        self._in_force = Need(0)
        self._lock = threading.RLock()

    def start(self) -> None:
        # MPI starts as `mpi4py.MPI` is imported, which is before it can be asked anything.
        register_post_import_hook(lambda _: self._keep_ucx_off_older_blocks(), "mpi4py")
        for row in TABLE:
            for module in row.modules:
                register_post_import_hook(partial(self._after_import, row), module)
        if _STARTED_UCX.applies():
            self.apply_started_ucx()

    def apply_started_ucx(self) -> None:
        self._apply(_STARTED_UCX)

    def _after_import(self, row: Row, _module: object) -> None:
        if row.holds():
            self._apply(row)

    def _apply(self, row: Row) -> None:
        with self._lock:
            if row.needs in self._in_force:
                return
            self._in_force |= row.needs
            self._add_needs(row.needs)
            line = f"rmm_ext: for {row.library}, {describe(row.needs)}."
            if Need.ONE_ALLOCATION in row.needs and (older := self._keep_ucx_off_older_blocks()):
                line += (
                    f" {format_bytes(older)} of older blocks span several allocations, so UCX's "
                    "direct copies between this host's GPUs are off, which is much slower, and "
                    "Mooncake cannot register those blocks. To avoid that, import the library "
                    "before the first allocation."
                )
            print(line, file=sys.stderr, flush=True)

    def _keep_ucx_off_older_blocks(self) -> int:
        """Returns the bytes of those that it would mishandle. A live block cannot be changed."""
        older = self._add_needs(0)
        if not older or _SAFE_UCX.items() <= os.environ.items():
            return older
        if _ucx_has_started():
            settings = " ".join(f"{name}={value}" for name, value in _SAFE_UCX.items())
            raise RuntimeError(
                f"UCX was started while {format_bytes(older)} of live GPU memory spans several "
                "allocations, and it would transfer the wrong bytes of that. Start it before the "
                f"first allocation, or run with {settings}."
            )
        os.environ.update(_SAFE_UCX)
        return older
