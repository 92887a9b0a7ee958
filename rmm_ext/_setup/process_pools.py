"""The pools that `setup()` looks after: its own GPU's, and one for each other GPU at first use."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from rmm_ext._base.options import Options, parse_options
from rmm_ext._native import _cuda
from rmm_ext._native._resource import (
    DeferredResource,
    VirtualPoolMemoryResource,
    has_resource,
    layers,
)
from rmm_ext._setup import reinitialize, replacement, sampling

# isort: split
# After our extension modules, whose import explains a missing or mismatched RMM.
import rmm

_own_devices: set[int] = set()


def apply(given: Mapping[str, Any], own: int) -> bool:
    """Changes the given options and keeps the rest. Returns whether `own` is new to `setup()`.

    A pool of ours changes in place, so that its tensors stay in its account and under its cap.
    """
    with reinitialize.installing, contextlib.ExitStack() as undo:
        others = [device for device in range(_cuda.device_count()) if _follows(device, own)]
        options = {device: _updated(device, given) for device in (own, *others)}
        sampling.check_frames(options[own])
        outdated = [
            device for device in options if not _adapt(device, options[device], given, undo)
        ]
        is_new = own not in _own_devices
        if own in outdated or _is_waiting(own):
            reinitialize.install(options[own], [own])
        undo.pop_all()
        reinitialize.installed.update(options)
        for device in options:
            sampling.apply(options[device], device)
        _own_devices.add(own)
        for device in set(outdated) - {own}:
            waiting = DeferredResource(functools.partial(_build, device), device)
            replacement.install(device, waiting)
        return is_new


def _build(device: int) -> rmm.mr.DeviceMemoryResource:
    options = reinitialize.installed[device]
    return reinitialize.build_resources(options, [device], run_hooks=False)[device]


def _is_deferred(device: int) -> bool:
    return any(isinstance(layer, DeferredResource) for layer in layers(device))


def _is_waiting(device: int) -> bool:
    return isinstance(layers(device)[-1], DeferredResource)


def _follows(device: int, own: int) -> bool:
    """False for a GPU whose resource the user has chosen, with another `setup()` or otherwise."""
    if device == own or device in _own_devices:
        return False
    return not has_resource(device) or _is_deferred(device)


def _options_in_force(device: int) -> Options | None:
    """None if the resource is none of our making, or one that a first `setup()` replaces."""
    is_ours = isinstance(layers(device)[-1], VirtualPoolMemoryResource)
    if is_ours or device in _own_devices or _is_deferred(device):
        return reinitialize.installed.get(device, parse_options() if is_ours else None)
    return None


def _updated(device: int, given: Mapping[str, Any]) -> Options:
    return (_options_in_force(device) or parse_options()).updated(given)


def _adapt(
    device: int, options: Options, given: Mapping[str, Any], undo: contextlib.ExitStack
) -> bool:
    """Makes the device's resource suit the options. False if that takes a new one."""
    before, resource = _options_in_force(device), layers(device)[-1]
    if before is None:
        return False
    if isinstance(resource, VirtualPoolMemoryResource) and options.is_same_kind_as(before):
        if given and not options.resource_factory:
            keywords = resource._keywords
            resource._configure(given)
            undo.callback(resource._configure, keywords)
        return True
    if given and options.pool and isinstance(resource, rmm.mr.CudaMemoryResource):
        return False  # `rmm.reinitialize()` has dropped the pool that these options are for
    return options == before or isinstance(resource, DeferredResource)
