"""Puts off all of `run`'s work until a GPU library is imported.

Most processes under a job never import one, so this uses only modules that Python has loaded
already. Even `typing` or `importlib.util` would cost them more than all of this does.
"""

import _thread
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

_LIBRARIES = {
    *("torch", "rmm", "cupy", "numba.cuda"),
    # These import those, but a hook on a module must be in place before its import begins.
    *("rmm_ext._native", "rmm_ext.allocators", "cudf_polars", "dask_cuda", "torch_memory_saver"),
}


def wait_for_a_gpu_library() -> None:
    if _is_our_environment():
        sys.meta_path.insert(0, _Finder())


def _is_our_environment() -> bool:
    ours = os.path.join(os.path.dirname(__file__), "..", "..", "__init__.py")
    found = _find("rmm_ext")
    if found is None or os.path.realpath(found.origin or "") != os.path.realpath(ours):
        return False
    return _find("rmm") is not None  # PYTHONPATH alone can show our source to another Python


def _find(name: str, path: "Sequence[str] | None" = None) -> "ModuleSpec | None":
    for finder in list(sys.meta_path):
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, None)):
            return spec
    return None


class _Finder:
    def __init__(self) -> None:
        self._is_done = False
        self._asking: set[int] = set()  # threads for which we are asking the other finders
        self._lock = _thread.allocate_lock()

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if self._is_done or name not in _LIBRARIES or _thread.get_ident() in self._asking:
            return None
        self._asking.add(_thread.get_ident())
        try:
            spec = _find(name, path)
        finally:
            self._asking.remove(_thread.get_ident())
        if spec and spec.loader:  # wait for the import itself, since find_spec may be only a check
            spec.loader = _Loader(self, spec.loader, path)  # type: ignore[assignment]
        return spec

    def activate(self) -> None:
        with self._lock:
            if not self._is_done:
                from rmm_ext._cli.startup import activate

                activate()
                self._is_done = True


class _Loader:
    def __init__(self, finder: _Finder, loader: "Any", path: "Sequence[str] | None") -> None:
        self._finder, self._loader, self._path = finder, loader, path

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def create_module(self, spec: "ModuleSpec") -> "Any":
        self._finder.activate()
        # Find it again, through the import hooks that activate() has just registered.
        hooked = _find(spec.name, self._path)
        spec.loader = self._loader = hooked.loader if hooked else self._loader
        return self._loader.create_module(spec)
