"""What the figures were measured on."""

import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import rmm
import torch

from benchmarks import allocators, machine
from benchmarks.allocators import Allocator


def describe(allocator: Allocator) -> dict[str, Any]:
    """Also has the torch adaptor compiled, before anything is timed."""
    allocators.install(allocator)
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "simulated": machine.simulated(),
        "gpu": torch.cuda.get_device_name(0),
        "devices": torch.cuda.device_count(),
        "processor": processor[1] if processor else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "torch": importlib.metadata.version("torch"),
        "rmm": vars(rmm)["__version__"],
        "transformers": importlib.metadata.version("transformers"),
    }
