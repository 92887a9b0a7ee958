"""Estimates the smallest cap with the pool's dry run, which needs no process for each try."""

from pathlib import Path

from benchmarks.allocators import Allocator
from benchmarks.measure import caps
from benchmarks.workloads.sequence import Action, Sequence
from rmm_ext._native._dry_run import DryRun


def smallest_cap(_: Allocator, path: Path, ladder: list[int]) -> int | None:
    events = Sequence.load(path).events.tolist()

    def attempt(cap: int) -> int | None:
        pool = DryRun(cap)
        try:
            for action, stream, block, size in events:
                if action in (Action.ALLOCATE, Action.ALLOCATE_BUFFER):
                    pool.allocate(block, size, stream)
                elif action in (Action.FREE, Action.FREE_BUFFER):
                    pool.deallocate(block)
        except MemoryError:
            return None
        return cap

    return caps.smallest(ladder, attempt)
