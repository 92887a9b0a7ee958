"""Adapts cuda.bindings and torch to the simulator when a program imports them, and not before."""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType

TYPE_CHECKING = False  # importing typing would slow every process down
if TYPE_CHECKING:
    from collections.abc import Sequence

# Each module on the right has a `patch(module)` for the one on the left.
PATCHES = {
    "cuda.bindings.cyruntime": "simcuda.bindings",
    "torch.cuda": "simcuda.startup",
    "torch.distributed.distributed_c10d": "simcuda.process_groups",
}


class _PatchingFinder:
    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: object = None
    ) -> ModuleSpec | None:
        if name not in PATCHES or not (spec := PathFinder.find_spec(name, path)) or not spec.loader:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            execute(module)
            import_module(PATCHES[name]).patch(module)

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _run_shadowed_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    spec = PathFinder.find_spec(__name__, [entry for entry in sys.path if entry != here])
    if spec and spec.loader:
        from importlib.util import module_from_spec

        spec.loader.exec_module(module_from_spec(spec))


if "SIMCUDA_HOME" in os.environ:
    sys.meta_path.insert(0, _PatchingFinder())
_run_shadowed_sitecustomize()
