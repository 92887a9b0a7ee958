"""Gives every process group torch's fake backend, on which one rank can stand for all."""

import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import parse_qsl, urlparse

import torch
from torch._C._distributed_c10d import FakeProcessGroup

from rmm_ext._compat.patching import wrap
from rmm_ext._fit.job.launching import ranks_here
from rmm_ext._fit.job.measuring import set_aside
from rmm_ext._fit.job.reporting import reporter

_BACKEND = "rmm_ext_fit"
_c10d: Any = torch.distributed.distributed_c10d


def install() -> None:
    wrap(_c10d, "rendezvous", _rendezvous)
    wrap(_c10d, "_new_process_group_helper", _new_group)


def _rendezvous(_: object, url: str, rank: int = -1, size: int = -1, **__: Any) -> Iterator[Any]:
    """The other ranks may not be running, so it waits for none of them."""
    given = dict(parse_qsl(urlparse(url).query))
    if rank < 0:
        rank = int(given.get("rank") or os.environ["RANK"])
    if size < 0:
        size = int(given.get("world_size") or os.environ["WORLD_SIZE"])
    yield torch.distributed.HashStore(), rank, size


def _new_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from rmm_ext._fit.job.values import collectives

    call = inspect.signature(original).bind(*args, **kwargs)
    backend = call.arguments["backend"]
    config = _c10d.BackendConfig(backend)
    if not _c10d.is_initialized():
        _join(call.arguments["group_rank"], call.arguments["group_size"], backend)
    if "nccl" in str(config):
        torch.cuda._lazy_call(lambda: set_aside(reporter.plan.nccl_allowance))
    collectives.install()
    devices = config.get_device_backend_map()
    call.arguments["backend"] = ",".join(f"{device}:{_BACKEND}" for device in devices)
    group, store = original(*call.args, **call.kwargs)
    if group in _c10d._world.pg_map:  # frameworks choose their devices by the backend's name
        _c10d._world.pg_map[group] = backend, store
        _c10d._world.pg_backend_config[group] = str(config)
    return group, store


def _join(rank: int, size: int, backend: str) -> None:
    if backend != "fake" and not reporter.plan.runs(rank):
        reporter.report.rank = rank
        reporter.finish("skipped")
        os._exit(0)
    reporter.report.rank, reporter.report.world_size = rank, size
    reporter.report.ranks_here = ranks_here(size)
    if _BACKEND.upper() not in _c10d.Backend._plugins:
        _c10d.Backend.register_backend(
            _BACKEND, _create, extended_api=True, devices=["cpu", "cuda"]
        )


def _create(common: Any, _options: object) -> Any:
    return FakeProcessGroup._create_internal(common.group_rank, common.group_size)
