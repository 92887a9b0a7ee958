"""Adds the kinds to PyTorch's out-of-memory error, and the cure that fits them."""

import time
from itertools import takewhile

import torch

from rmm_ext._base.explanation import Failure, Table, tables_text
from rmm_ext._base.sites import Block, package_of
from rmm_ext._base.sizes import format_bytes
from rmm_ext._kinds import _heap
from rmm_ext._kinds._tensors import backward_is_running
from rmm_ext._kinds.models import Models, is_module_call
from rmm_ext._kinds.surveying import Survey, survey

_MODULES_SHOWN = 5
_SURVEY_SECONDS = 1  # for which one may serve again
_NOTABLE = 0.1  # of the memory: every job has this much of something, so less is not the cause
_CROWDING = 0.8  # of the memory: a model that takes this much leaves too little for a batch

_FOR_PARAMETERS = (
    "Store the parameters in a smaller type, such as bfloat16 or 4-bit integers, or spread them "
    "over more GPUs."
)
_FOR_GRADIENTS = "Shard them over more GPUs with FSDP or ZeRO, or train fewer parameters with LoRA."
_FOR_OPTIMIZER = (
    "Shard the optimizer state over more GPUs with FSDP or ZeRO, use an optimizer that keeps less, "
    "such as 8-bit Adam or Adafactor, or train fewer parameters with LoRA."
)


def tables_of(found: Survey, modules_shown: int = _MODULES_SHOWN) -> tuple[Table, ...]:
    if not any(size for kind, size in found.kinds.items() if kind != "other"):
        return ()
    labels = {"optimizer": "optimizer state"}
    kinds = [(labels.get(kind, kind), size) for kind, size in found.kinds.items() if size]
    modules = [
        (f"{name}, mostly in {found.parents[name]}" if found.parents[name] else name, size)
        for name, size in list(found.modules.items())[:modules_shown]
    ]
    return (
        Table("What the live memory is", "Kind", tuple(kinds)),
        Table("The modules that own or made the most", "Module", tuple(modules)),
    )


_last_survey: tuple[tuple[int, list[Block]], float, Survey] | None = None


def _survey_of(failure: Failure) -> Survey:
    """A survey walks Python's heap, so a loop that retries with the same live blocks shares one."""
    global _last_survey
    live, last = (failure.live_bytes, failure.blocks), _last_survey
    if not last or last[0] != live or time.monotonic() > last[1]:
        found = survey(*live)
        last = _last_survey = live, time.monotonic() + _SURVEY_SECONDS, found
    return last[2]


def advise(message: str, failure: Failure) -> str:
    """The core's message ends with a line that gives a cure, which knows nothing of kinds."""
    account, _, cure = message.rpartition("\n")
    if not account:  # the core could not explain it
        return message
    found = _survey_of(failure)
    if failure.is_too_much_live:
        cure = _cure_for(failure, found) or cure
    return f"{account}{tables_text(tables_of(found), failure.total_bytes)}\n{cure}"


def _cure_for(failure: Failure, found: Survey) -> str | None:
    """None if the memory is of no known kind, so that only its line can be blamed."""
    room = failure.live_bytes + failure.available_bytes
    parameters, activations, other = (
        found.kinds[k] for k in ("parameters", "activations", "other")
    )
    fixed = parameters + sum(found.needed.values())
    # Lightning runs the whole of a step inside the optimizer's, so only the innermost frames count.
    inner = takewhile(lambda frame: package_of(frame.file) in ("torch", "rmm_ext"), failure.frames)
    stepping = {frame.function for frame in inner if "/torch/optim/" in frame.file}
    in_step = stepping and "_init_group" not in stepping  # which makes the state, and no temporary
    in_pass = backward_is_running() or any(map(is_module_call, failure.frames))
    is_loading = not in_pass and any(
        frame.function in ("__init__", "_apply") and "/torch/nn/modules/" in frame.file
        for frame in failure.frames
    )
    size = format_bytes

    to_load = Models(*_heap.instances(torch.nn.Module)).bytes_still_on_host() if is_loading else 0
    if is_loading and (need := parameters + max(to_load, failure.request_bytes)) > room:
        return (
            f"The parameters need at least {size(need)}, which is {size(need - room)} more than "
            f"the {size(room)} that this process can have. {_FOR_PARAMETERS}"
        )
    state, cure = _fixed_state(found)
    if fixed > room:
        return (
            f"{state}. That is {size(fixed - room)} more than the {size(room)} that this process "
            f"can have, so no batch size will fit. {cure}"
        )
    crowded = f"{state}, and leave {size(room - fixed)} for everything else."
    # The default step of most optimizers makes a temporary copy of all that it updates.
    if in_step and activations + other < found.needed["gradients"] + _NOTABLE * room:
        return (
            f"{crowded} The optimizer's step needs more than that for its temporary tensors. Pass "
            f"fused=True or foreach=False to the optimizer.\n{cure}"
        )
    activations += failure.request_bytes * in_pass
    is_crowded = fixed >= _CROWDING * room
    if activations >= other and (in_pass or activations >= _NOTABLE * room):
        advice = _cure_for_activations(activations, room - other, found)
        return f"{advice}\n{state}, whatever the batch size. {cure}" if is_crowded else advice
    is_to_blame = other < _NOTABLE * room or (stepping and other < fixed)
    return f"{crowded} {cure}" if is_crowded and is_to_blame else None


def _fixed_state(found: Survey) -> tuple[str, str]:
    """The start of a sentence about what the batch size does not change, and the cure for that."""
    parameters = found.kinds["parameters"]
    gradients, optimizer = found.needed["gradients"], found.needed["optimizer"]
    sizes = {"parameters": parameters, "gradients": gradients, "optimizer state": optimizer}
    *first, last = [f"{name} ({format_bytes(size)})" for name, size in sizes.items() if size] or [
        ""
    ]
    state = f"The {', '.join(first)} and {last}" if first else f"The {last}"
    state += f" need {format_bytes(sum(sizes.values()))} in all" if first else " stay on the GPU"
    if parameters > gradients + optimizer:
        return state, _FOR_PARAMETERS
    return state, _FOR_OPTIMIZER if optimizer else _FOR_GRADIENTS


def _cure_for_activations(need: int, room: int, found: Survey) -> str:
    # Later steps have all the optimizer state, even if this one does not yet.
    taken = found.kinds["parameters"] + found.kinds["gradients"] + found.needed["optimizer"]
    room = max(0, room - taken)
    checkpointing = ", or turn on activation checkpointing" if found.has_graph else ""
    shortfall = f", and there is room for {format_bytes(room)}" if need > room else ""
    return (
        f"The activations need at least {format_bytes(need)}{shortfall}. Use a smaller batch or "
        f"shorter inputs{checkpointing}.\nIf they grow from step to step, something keeps them, "
        "such as a list of losses or outputs: rmm_ext.explain(holders=True) names the variable."
    )
