"""One fast, compact GPU memory pool for PyTorch and RAPIDS, on each rank's own GPU.

Importing this package touches no GPU, and imports neither torch nor RMM until a name needs it.
"""

import importlib as _importlib
import typing as _typing

from rmm_ext._base.errors import CudaError

if _typing.TYPE_CHECKING:
    from rmm import is_initialized, register_reinitialize_hook, unregister_reinitialize_hook

    from rmm_ext._base.explanation import Explanation
    from rmm_ext._base.sites import Site
    from rmm_ext._base.stats_record import Stats
    from rmm_ext._placement.rank_device import Placement, placement
    from rmm_ext._setup.explaining import explain
    from rmm_ext._setup.rank_setup import setup
    from rmm_ext._setup.regions import pause, region, resume
    from rmm_ext._setup.reinitialize import reinitialize
    from rmm_ext._setup.stats import reset_peak, stats, trim

__version__ = "0.2.0"

__all__ = [
    "CudaError",
    "Explanation",
    "Placement",
    "Site",
    "Stats",
    "explain",
    "is_initialized",
    "pause",
    "placement",
    "region",
    "register_reinitialize_hook",
    "reinitialize",
    "reset_peak",
    "resume",
    "setup",
    "stats",
    "trim",
    "unregister_reinitialize_hook",
]

_SUBMODULES = ("allocators", "distributed", "mr")
_HOMES = {
    "explain": "rmm_ext._setup.explaining",
    "Explanation": "rmm_ext._base.explanation",
    "Site": "rmm_ext._base.sites",
    "Placement": "rmm_ext._placement.rank_device",
    "placement": "rmm_ext._placement.rank_device",
    "pause": "rmm_ext._setup.regions",
    "region": "rmm_ext._setup.regions",
    "resume": "rmm_ext._setup.regions",
    "reinitialize": "rmm_ext._setup.reinitialize",
    "reset_peak": "rmm_ext._setup.stats",
    "setup": "rmm_ext._setup.rank_setup",
    "Stats": "rmm_ext._base.stats_record",
    "stats": "rmm_ext._setup.stats",
    "trim": "rmm_ext._setup.stats",
    "is_initialized": "rmm",
    "register_reinitialize_hook": "rmm",
    "unregister_reinitialize_hook": "rmm",
    # The rest of RMM's top level, so that `import rmm_ext as rmm` is all that a script changes.
    "__git_commit__": "rmm",
    "DeviceBuffer": "rmm",
    "RMMError": "rmm",
    "disable_logging": "rmm",
    "enable_logging": "rmm",
    "flush_logger": "rmm",
    "get_flush_level": "rmm",
    "get_log_filenames": "rmm",
    "get_logging_level": "rmm",
    "level_enum": "rmm",
    "set_flush_level": "rmm",
    "set_logging_level": "rmm",
    "should_log": "rmm",
    "statistics": "rmm",
}


def __getattr__(name: str) -> _typing.Any:
    if name in _SUBMODULES:
        return _importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if _HOMES[name] == "rmm":
        _importlib.import_module("rmm_ext._native._resource")  # explains a missing RMM
    value = globals()[name] = getattr(_importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_SUBMODULES})
