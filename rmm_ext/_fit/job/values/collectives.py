"""What the fake backend leaves out of a collective: its values, NCCL's buffers and its future.

Ranks that run together pass small integer tensors through files. That is how a pipeline's stages
tell each other their shapes, and how objects are sent.
"""

import functools
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._C._distributed_c10d import _create_work_from_future

from rmm_ext._fit.job.reporting import reporter
from rmm_ext._fit.job.values import guessing, reading
from rmm_ext._fit.job.values.store import Value, is_float, is_small, store
from rmm_ext._simulator.operators import Operator, as_a_kernel, overriding, tensors_in

_SUMMED = {"allreduce_", "allreduce_coalesced_", "reduce_", "reduce_scatter_"}
_SUMMED |= {"_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"}
_FROM_OTHERS = {"scatter_", "recv_any_source_"}
# Given a list of tensors, NCCL works through one flat buffer of their size.
_FLATTENED = {"allgather_": "output_tensors", "reduce_scatter_": "input_tensors"}
_POLL_SECONDS = 0.02

_library: Any = torch._C._dispatch_library(
    "IMPL", "c10d", ""
)  # the kernels last as long as this does
_messages: Counter[str] = Counter()


@functools.cache
def install() -> None:
    with overriding():
        for name in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            if name.startswith("c10d::") and "process_group" in (op := Operator(name)).positions:
                _library.impl(op.name, "BackendSelect", functools.partial(_run, op), True)


def _run(operator: Operator, keys: DispatchKeySet, /, *args: Any, **kwargs: Any) -> Any:
    named = dict(zip(operator.positions, args, strict=False)) | kwargs
    group = torch.distributed.ProcessGroup.unbox(named["process_group"])
    family, tensors = operator.family, tensors_in(args[0])
    if family in _FLATTENED and tensors and tensors[0].is_cuda:
        flat = sum(tensor.numel() for tensor in tensors_in(named[_FLATTENED[family]]))
        tensors[0].new_empty(flat)
    result = operator.overload.redispatch(keys.remove(DispatchKey.BackendSelect), *args, **kwargs)
    if group.size() > 1:
        with as_a_kernel():
            _give_values(family, tensors, group, named)
    if family not in ("allreduce_", "allreduce_coalesced_", "broadcast_", "_allgather_base_"):
        return result
    # DDP and its hooks take their tensors from the future, where the fake backend puts None.
    future: Any = torch.futures.Future()
    future.set_result(tensors)
    work = _create_work_from_future(future).boxed()
    return (*result[:-1], work) if isinstance(result, tuple) else work


def _give_values(family: str, tensors: list[Tensor], group: Any, named: dict[str, Any]) -> None:
    rank = group.rank()
    if family in ("send", "recv_", "recv_any_source_") and reporter.plan.may_add_ranks:
        reporter.report.needs_all_ranks = True
        reporter.stop("stopped", "its ranks send to each other, so one cannot stand for all")
    for tensor in tensors:
        if family == "send":
            _post(tensor, group, rank, named["dst"])
        elif family == "recv_":
            _expect(tensor, group, named["src"], rank)
        elif family == "broadcast_" and named["root_rank"] == rank:
            _post(tensor, group, rank, None)
        elif family == "broadcast_":
            _expect(tensor, group, named["root_rank"], None)
        elif family in _FROM_OTHERS and named.get("root_rank") != rank:
            store.forget(tensor)
        elif family != "barrier" and (value := store.read(tensor)) and is_small(tensor):
            is_sum = family in _SUMMED and named["reduce_op"].op() == 0
            total = value.tensor * group.size() if is_sum and tensor.dtype != torch.bool else None
            if tensor.is_cuda or total is not None:
                guess = value.guess or guessing.SAME_RANKS
                store.write(tensor, Value(value.tensor.clone() if total is None else total, guess))


def _letter(tensor: Tensor, group: Any, sender: int, receiver: int | None) -> Path | None:
    """The file of the next message between these ranks, if this tensor travels at all."""
    if is_float(tensor) or not is_small(tensor) or len(reporter.plan.ranks or "all") == 1:
        return None
    members = torch.distributed.get_process_group_ranks(group)
    route = f"{group.group_name}-{members[sender]}-{receiver}"
    _messages[route] += 1
    is_running = (
        reporter.plan.runs(members[sender]) and members[sender] < reporter.report.ranks_here
    )
    return Path(reporter.plan.folder, f"{route}-{_messages[route]}.pt") if is_running else None


def _post(tensor: Tensor, group: Any, sender: int, receiver: int | None) -> None:
    if path := _letter(tensor, group, sender, receiver):
        value = store.read(tensor)
        torch.save(value and (value.tensor.clone(), value.guess), partial := f"{path}.partial")
        Path(partial).replace(path)


def _expect(tensor: Tensor, group: Any, sender: int, receiver: int | None) -> None:
    path = _letter(tensor, group, sender, receiver)
    if path is None:
        if not is_float(tensor) and is_small(tensor):
            reading.cannot_size("integers from a rank that is not run (add it to --ranks)")
        return store.forget(tensor)
    # The value is fetched when it is first needed, since the sender may itself be waiting for us.
    if tensor.is_cuda:
        store.defer(tensor, functools.partial(_receive, path))
    elif value := _receive(path):
        store.write(tensor, value)


def _receive(path: Path) -> Value | None:
    while not path.exists():
        time.sleep(_POLL_SECONDS)
    message = torch.load(path)
    return message and Value(*message)
