"""Gives PyTorch's ops real results, computed on the CPU in the simulated GPUs' own memory."""

from .preparing import prepare
from .routing import run

__all__ = ["prepare", "run"]
