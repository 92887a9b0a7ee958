"""Runs torch_memory_saver's regions and pauses on the pool.

That library sees only calls of cudaMalloc, and the pool makes none. So each of its tags becomes a
region of ours, or one for each kind of backup. The library stays in the loop: it checks the
arguments, keeps its settings, and pauses what other code takes from cudaMalloc itself.
Tried on torch_memory_saver 0.0.9 and 0.0.10.
"""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from rmm_ext._adaptor.choice import serves_torch
from rmm_ext._compat.importing import patch_after_import
from rmm_ext._compat.patching import wrap
from rmm_ext._compat.pytorch import caches, nccl
from rmm_ext._native import _cuda, _regions
from rmm_ext._native._resource import require_pausable, torch_bytes

_NEVER_PAUSED = "torch_memory_saver.disable()"
_NO_DISK = (
    "rmm_ext cannot back paused memory up on disk. Use torch_memory_saver's CPU backup, or its "
    'hook_mode = "torch", in which that library keeps such a region to itself.'
)


class _Part(NamedTuple):
    """The memory of one tag that has one kind of backup."""

    tag: str
    backup: str | None  # "pinned" or "mmap"

    @property
    def region(self) -> str:
        suffix = {None: "", "mmap": " (mmap backup)"}.get(self.backup, " (backed up)")
        return (self.tag or "untagged") + suffix


_parts: dict[_Part, None] = {}  # in order of first use
_default: _Part | None = None  # where TMS_INIT_ENABLE puts all that is in no region
_held_by_default: dict[int, int] = {}  # by GPU, before its pause
_margin_bytes = 0


def install() -> None:
    """Call it before PyTorch's first allocation."""
    global _default
    if "torch_memory_saver" in os.environ.get("LD_PRELOAD", "") and _is_set("TMS_INIT_ENABLE"):
        if _is_set("TMS_INIT_ENABLE_DISK_BACKUP"):
            raise NotImplementedError(f"TMS_INIT_ENABLE_DISK_BACKUP is set. {_NO_DISK}")
        _default = _part("default", _is_set("TMS_INIT_ENABLE_CPU_BACKUP"), None)
        _regions.set_default(_default.region)
    patch_after_import("torch_memory_saver", __name__)


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


def _part(tag: str, is_backed_up: bool, backend: str | None) -> _Part:
    backend = backend or os.environ.get("TMS_INIT_CPU_BACKUP_BACKEND") or "pinned"
    part = _Part(tag, backend if is_backed_up else None)
    _regions.set_margin(part.region, _margin_bytes)  # which also names the region, or refuses to
    _regions.keep_to_its_thread(part.region)  # as under that library, so gradients stay outside
    _parts[part] = None
    return part


def patch(package: ModuleType) -> None:
    entrypoint = getattr(package, "entrypoint", None)
    impl = getattr(entrypoint, "_TorchMemorySaverImpl", None)
    needed: dict[str, Callable[..., Any]] = {
        "region": _region,
        "_with_region_config": _configured,
        "disable": _disable,
        "pause": _pause,
        "resume": _resume,
    }
    if not all(hasattr(impl, name) for name in needed):
        warnings.warn(
            "rmm_ext does not know this release of torch_memory_saver, whose pause() will free "
            "none of the pool's memory. Install release 0.0.9 or 0.0.10, or use rmm_ext.pause.",
            RuntimeWarning,
            stacklevel=1,
        )
        return
    for name, wrapper in (needed | {"get_cpu_backup": _get_cpu_backup}).items():
        _wrap_while_serving(impl, name, wrapper)
    _wrap_while_serving(entrypoint, "_sanity_checks", lambda _: None)  # of expandable segments
    preloading = getattr(getattr(package, "hooks", None), "mode_preload", None)
    _wrap_while_serving(getattr(preloading, "HookUtilModePreload", None), "get_path_binary", _path)
    if margin := vars(package.TorchMemorySaver).get("memory_margin_bytes"):
        package.TorchMemorySaver.memory_margin_bytes = margin.setter(
            lambda saver, size: _set_margin(margin.fset, saver, size)
        )


def _wrap_while_serving(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    def either(original: Callable[..., Any], *given: Any, **named: Any) -> Any:
        return wrapper(original, *given, **named) if serves_torch() else original(*given, **named)

    wrap(owner, name, either)


def _path(original: Callable[[Any], str], hook: Any) -> str:
    """The pool needs nothing preloaded. Without that, the other library keeps the settings."""
    if "torch_memory_saver" in os.environ.get("LD_PRELOAD", ""):
        return original(hook)
    from torch_memory_saver.utils import get_binary_path_from_package

    return str(get_binary_path_from_package("torch_memory_saver_hook_mode_torch"))


def _set_margin(original: Callable[[Any, int], None], saver: Any, size: int) -> None:
    global _margin_bytes
    if size < 0:
        raise ValueError(f"memory_margin_bytes is {size}. Set it to 0 or more.")
    original(saver, size)
    _margin_bytes = size
    for part in _parts:
        _regions.set_margin(part.region, size)


def _region(original: Callable[..., Any], impl: Any, **config: Any) -> Any:
    """The original also enters a MemPool, whose memory could not be shared by sizes or streams."""
    if not config.get("enable_disk_backup"):
        return impl._with_region_config(**config)
    if impl._hook_mode != "torch":
        raise NotImplementedError(_NO_DISK)
    return original(impl, **config)


@contextlib.contextmanager
def _configured(original: Callable[..., Any], impl: Any, **config: Any) -> Iterator[None]:
    with original(impl, **config):
        part = _part(config["tag"], config["enable_cpu_backup"], config.get("cpu_backup_backend"))
        with _regions.Entrance(part.region, legacy_ipc=False):
            yield


@contextlib.contextmanager
def _disable(original: Callable[..., Any], impl: Any) -> Iterator[None]:
    settings = impl._binary_wrapper.cdll
    if not settings.tms_get_interesting_region():
        raise AssertionError(
            "disable() needs a region of torch_memory_saver, or TMS_INIT_ENABLE=1."
        )
    _regions.keep_to_its_thread(_NEVER_PAUSED)
    settings.tms_set_interesting_region(False)
    try:
        with _regions.Entrance(_NEVER_PAUSED, legacy_ipc=False):
            yield
    finally:
        settings.tms_set_interesting_region(True)
    torch.cuda.empty_cache()  # the original drops its MemPool


def _places(tag: str | None, *, running: bool) -> Iterator[tuple[_Part, int, int]]:
    """Each part of the tag, or of all tags, with a GPU that it has used and the bytes it holds."""
    # What has a backup comes first, so that a pause for which the host has no room can be undone.
    for part in sorted(_parts, key=lambda part: not part.backup):
        if not tag or part.tag == tag:
            for device, held in _regions.held_bytes(part.region, running=running).items():
                yield part, device, held


def _pause(original: Callable[..., None], impl: Any, tag: str | None) -> None:
    for device in range(_cuda.device_count()):
        if _cuda.has_context(device) and torch_bytes(device):
            require_pausable(device)
    places = list(_places(tag, running=True))
    # A pause without a backup cannot be undone, so none starts while a later one would be refused.
    for part, device, _ in [place for place in places if not place[0].backup][1:]:
        _regions.check_pause(device, part.region, nccl.registers_graphs())
    with contextlib.ExitStack() as undo:
        for part, device, held in places:
            _regions.pause(device, part.region, bool(part.backup), nccl.registers_graphs())
            caches.after_pause(device, of_region=True, keep=bool(part.backup))
            if part.backup:
                undo.callback(_regions.resume, device, part.region, "freed")
            if part == _default:
                _held_by_default[device] = held
        undo.pop_all()
    original(impl, tag=tag)


def _resume(original: Callable[..., None], impl: Any, tag: str | None) -> None:
    retains = getattr(impl._binary_wrapper.cdll, "tms_get_retain_cpu_backup", bool)()
    places = list(_places(tag, running=False))
    for part, device, _ in places:
        # Programs choose mmap in order to have the host's memory back.
        copy = "retained" if retains else "freed" if part.backup == "mmap" else "reused"
        _regions.resume(device, part.region, copy)
    original(impl, tag=tag)
    # As under that library, a trainer has its cache back. Other regions would leave theirs unused.
    for part, device, _ in places:
        if part == _default:
            _regions.grow(device, part.region, _held_by_default.pop(device, 0))


def _get_cpu_backup(
    original: Callable[..., Any], impl: Any, x: torch.Tensor, zero_copy: bool = False
) -> Any:
    if not x.is_cuda or not x.is_contiguous():
        return original(impl, x, zero_copy=zero_copy)  # which refuses it
    if not x.nbytes:
        return None
    saved = _regions.Saved(x.device.index, x.data_ptr(), x.nbytes)
    if not saved.is_ours:
        return original(impl, x, zero_copy=zero_copy)
    if saved.exists:
        backup = torch.from_numpy(np.asarray(saved)).view(x.dtype).view(x.shape)
        return backup if zero_copy else backup.clone()
    if saved.is_paused:
        raise RuntimeError(
            "This tensor was paused without a backup. Pass enable_cpu_backup=True to its region."
        )
    return None
