"""Writes and reads trace files. docs/trace-format.md describes them."""

import enum
from dataclasses import dataclass, field

SUFFIX = ".rmmtrace"
MAGIC = b"\x89RMMTRACE\r\n\n"
VERSION = 3

# Values of `Gpu.allocator`; any other value is the class name of an RMM resource.
OUR_POOL = "VirtualPoolMemoryResource"
TORCH_ALLOCATOR = "PyTorch's allocator"

NOT_IN_TRACES = ("name",)  # fields of `Process`


class Kind(enum.IntEnum):
    ALLOCATE = 1
    FREE = 2
    OUT_OF_MEMORY = 3
    HELD = 4
    LIVE = 5  # allocated before the events begin
    STEP = 6  # an optimizer has finished a step


@dataclass(frozen=True)
class Gpu:
    """A device of one process. `number` is nvidia-smi's. The totals are set when it ends."""

    uuid: str = ""
    number: int | None = None
    allocator: str = ""
    driver_calls: int | None = None
    allocations: int | None = None  # only in a sampled trace, whose events are not allocations
    capacity: int | None = None  # the card's bytes, or the pool's maximum if that is less


@dataclass(frozen=True)
class Process:
    """Who wrote a trace. `device` is the rank's own GPU. What is not known is None or empty."""

    rank: int | None = None
    world_size: int | None = None
    local_rank: int | None = None
    device: int | None = None
    pid: int | None = None
    launcher: str = ""
    host: str = ""
    command: str = ""
    gpu: str = ""
    started: str = ""
    gpus: dict[int, Gpu] = field(default_factory=dict)
    wall_ms: int | None = None
    sample_ms: int | None = None  # set if the events are samples of the totals, and not blocks
    name: str = ""  # a snapshot's file name, which stands in for its rank

    def gpu_name(self, device: int) -> str:
        """What follows "GPU": the physical one's number, else the start of its UUID."""
        gpu = self.gpus.get(device, Gpu())
        if gpu.number is not None:
            return str(gpu.number)
        return gpu.uuid.removeprefix("GPU-")[:8] or str(device)

    def has_strayed_to_default(self, device: int) -> bool:
        """Whether this is device 0, where memory lands if no device is named, and not our own."""
        return device == 0 and self.device not in (None, 0) and self.local_rank != 0
