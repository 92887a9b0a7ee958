"""Splits live bytes by kind and by module.

`explain()` asks the process's objects. Those are gone when a report is made, so this goes by the
stack that made each block.
"""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np
import numpy.typing as npt

from rmm_ext._trace.analysis import source
from rmm_ext._trace.analysis.phases import Phase, phase_of
from rmm_ext._trace.format.events import Origin

LISTED_MODULES = 5
BLOCK = np.dtype([("origin", "u4"), ("bytes", "u8"), ("weight", "f4")])

_KINDS = "parameters", "gradients", "optimizer", "activations", "other"
_COMMUNICATION = re.compile(r"/torch/(distributed|nn/parallel)/|/deepspeed/runtime/")
_LOADERS = re.compile(r"/(torch/nn|torch/serialization|transformers|safetensors|accelerate)\b")
_LOSS = re.compile(r"loss|entropy|criterion", re.IGNORECASE)
_NOT_LAYERS = "/nn/modules/container.py", "/nn/parallel/distributed.py"


def split(
    blocks: npt.NDArray[np.void], live_bytes: int, origins: Sequence[Origin]
) -> tuple[dict[str, int], dict[str, int]]:
    """`blocks` are PyTorch's sampled ones. The kinds add up to `live_bytes`, or are empty."""
    sizes = blocks["bytes"] * blocks["weight"].astype(float)
    by_origin = np.bincount(blocks["origin"], sizes)
    numbers = np.flatnonzero(by_origin).tolist()
    kinds: Counter[str] = Counter()
    modules: Counter[str] = Counter()
    in_backward, weights = [], [0]  # blocks older than a snapshot's history may be weights too
    for number in numbers:
        origin, size = origins[number], round(by_origin[number])
        kinds[kind := _kind_of(origin)] += size
        if kind == "parameters":
            weights.append(number)
        if kind == "activations" and phase_of(origin) is Phase.BACKWARD:
            in_backward.append(number)
        if kind != "other" and (module := _module_of(origin)):
            modules[module] += size

    # A backward pass also makes the gradients of activations. A parameter's has its size.
    made, fitting = (_bytes_by_size(blocks, sizes, found) for found in (in_backward, weights))
    kinds["gradients"] = round((made & fitting).total())
    kinds["activations"] = max(kinds["activations"] - kinds["gradients"], 0)

    if not (known := kinds.total() - kinds["other"]):
        return {}, {}
    scale = min(1, live_bytes / known)  # samples can add up to more than there is
    shares = {kind: int(kinds[kind] * scale) for kind in _KINDS[:-1]}
    shares["other"] = live_bytes - sum(shares.values())
    return shares, dict(modules.most_common(LISTED_MODULES))


def _bytes_by_size(
    blocks: npt.NDArray[np.void], sizes: npt.NDArray[np.float64], origins: list[int]
) -> Counter[int]:
    chosen = np.isin(blocks["origin"], origins)
    found, groups = np.unique(blocks["bytes"][chosen], return_inverse=True)
    return Counter(dict(zip(found.tolist(), np.bincount(groups, sizes[chosen]), strict=True)))


def _kind_of(origin: Origin) -> str:
    phase, frames = phase_of(origin), origin.frames
    if phase is Phase.OPTIMIZER:
        return "optimizer"
    if frames and _COMMUNICATION.search(frames[0].file):
        is_shard = phase is Phase.LOADING and "/fsdp/" in frames[0].file
        return "parameters" if is_shard else "other"
    if phase is Phase.LOADING:
        by_library = any(_LOADERS.search(frame.file) for frame in frames)
        return "parameters" if by_library or frames[0].function == "__init__" else "other"
    if phase in (Phase.FORWARD, Phase.BACKWARD) or any(_LOSS.search(f.function) for f in frames):
        return "activations"
    return "other"


def _module_of(origin: Origin) -> str:
    """The class of the innermost `forward`, or its file's name if the source is not at hand."""
    for frame in origin.frames:
        if frame.function == "forward" and not frame.file.endswith(_NOT_LAYERS):
            line = source.line_of(frame)
            return line.class_name if line else PurePath(frame.file).name
    return ""
