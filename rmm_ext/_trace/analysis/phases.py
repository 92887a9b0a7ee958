"""What a stack was doing when it allocated: loading a model, or one of the parts of a step."""

import enum
import re

from rmm_ext._base.sites import Frame, package_of
from rmm_ext._trace.analysis import source
from rmm_ext._trace.format.events import Origin

_BACKWARD = ("backward", "_make_grads", "_engine_run_backward", "unpack_hook")
_LOADING = re.compile(r"_*load.*|__init__|_apply|from_pretrained|__deepcopy__")


class Phase(enum.IntEnum):
    UNKNOWN = 0  # no stack
    LOADING = 1
    FORWARD = 2
    BACKWARD = 3
    OPTIMIZER = 4
    OTHER = 5


def phase_of(origin: Origin) -> Phase:
    frames = origin.frames
    if origin.node or any(f.function in _BACKWARD and _is_torch(f) for f in frames):
        return Phase.BACKWARD
    if model_call(origin):  # before the optimizer, whose step may run it as a closure
        return Phase.FORWARD
    if any(f.function == "wrapper" and "/torch/optim/" in f.file for f in frames):
        return Phase.OPTIMIZER
    if any(_LOADING.fullmatch(f.function) for f in frames):
        return Phase.LOADING
    return Phase.OTHER if frames else Phase.UNKNOWN


def model_call(origin: Origin) -> tuple[Frame, ...]:
    """The frames of the outermost call of a model, innermost first. Empty outside one."""
    depths = (
        depth
        for depth, frame in enumerate(origin.frames, start=1)
        if frame.function in ("forward", "_call_impl")
        or (frame.function == "generate" and package_of(frame.file) == "transformers")
    )
    return origin.frames[: max(depths, default=0)]


def caller_of(origin: Origin) -> object:
    """Equal for all allocations of one call of a model, one backward pass or one optimizer step."""
    phase = phase_of(origin)
    if phase in (Phase.BACKWARD, Phase.OPTIMIZER):
        return phase
    return origin.frames[len(model_call(origin)) :]


def line_in_model(origin: Origin) -> Frame | None:
    """Where the outermost `forward` stands."""
    return next((f for f in model_call(origin)[::-1] if f.function == "forward"), None)


def is_in_layer_loop(origin: Origin) -> bool:
    """Whether one of torch's containers runs it, once for each layer."""
    files = ("/nn/modules/container.py", "/nn/modules/transformer.py")
    return any(frame.file.endswith(files) for frame in model_call(origin))


def may_loop_in_model(origin: Origin) -> bool:
    """Whether one call of the model could run this stack any number of times.

    Many calls of a model allocate just as one call with a loop inside does. Only the source tells
    them apart, so this is true wherever the source is not at hand.
    """
    own = (source.line_of(frame) for frame in model_call(origin) if not _is_torch(frame))
    return any(line is None or line.is_in_loop for line in own)


def _is_torch(frame: Frame) -> bool:
    return package_of(frame.file) == "torch"
