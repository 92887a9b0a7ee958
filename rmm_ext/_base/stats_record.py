"""What `stats()` returns."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Stats:
    """One device's resource, for all libraries together. None is what the resource cannot tell."""

    __module__ = "rmm_ext"

    device: int
    resource: str
    """The class of the resource that provides the memory, under any adaptors."""
    live_bytes: int | None = None
    """In blocks that are in use, each rounded up to 512 bytes."""
    peak_live_bytes: int | None = None
    held_bytes: int | None = None
    """Taken from the driver, live or idle."""
    peak_held_bytes: int | None = None
    maximum_bytes: int | None = None
    driver_calls: int | None = None
    """Pages created, mapped, unmapped and released."""
    page_moves: int | None = None
    stream_waits: int | None = None
    """Times a stream was made to wait, on the GPU, for memory that another had freed."""
    host_waits: int | None = None
    """Times the pool waited for the device, to trim or to avoid running out of memory."""
    torch_live_bytes: int | None = None
    """PyTorch's part of the live bytes, with the whole segments of graph pools and MemPools."""
    failed_requests: int | None = None
    """Requests that ran out of memory, even if the program caught the error."""
    paused_bytes: int | None = None
    """Given back to the driver until a resume."""
    overflow_bytes: int | None = None
    """In pages that the host's memory backs."""
    host_copy_bytes: int | None = None
    """Pinned on the host for what is paused, or kept for the next pause until `trim()`."""
